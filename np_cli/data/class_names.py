"""The names of a model's classes, and how a data set's own list of names lines up with them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from unicodedata import normalize

from np_cli.data.card import ModelCard
from np_cli.data.delimited import fold, open_text
from np_cli.data.descriptions import Task
from np_cli.data.side_files import read_settings
from np_cli.errors import InputError

_MOST_CLASSES = 2**20
_SHORTEST_ABBREVIATION = 3
_STRAY_MATCHES = 0.02  # in a long list, a few names are also another class's synonym


@dataclass(frozen=True)
class Names:
    """Names for class numbers. A name that several classes share stands for none of them."""

    exact: Mapping[str, set[int]]
    folded: Mapping[str, set[int]]

    @staticmethod
    def of(names: Iterable[tuple[str, int]], aliases: Iterable[tuple[str, int]] = ()) -> "Names":
        exact, folded = defaultdict(set), defaultdict(set)
        for name, number in names:
            exact[normalize("NFC", name)].add(number)
            folded[fold(name)].add(number)
        whole_names = set(folded)
        for alias, number in aliases:
            if fold(alias) not in whole_names:
                folded[fold(alias)].add(number)
        return Names(dict(exact), dict(folded))

    def find(self, name: str) -> int | None:
        numbers = self.exact.get(normalize("NFC", name)) or self.folded.get(fold(name), set())
        return next(iter(numbers)) if len(numbers) == 1 else None


@dataclass(frozen=True)
class ModelClasses:
    """What a model says about its classes."""

    labels: Sequence[str] = ()
    count: int | None = None
    ids: Mapping[int, int] = field(default_factory=dict)  # the class of each id in `id2label`, if any differs
    is_multi_label: bool = False
    score_axes: int | None = None  # of one sample's scores: 1 for [classes], 2 for [tokens, classes]

    @cached_property
    def names(self) -> Names:
        """ImageNet's models list synonyms, as in "tench, Tinca tinca"; each of them names the class."""
        synonyms = ((synonym, number) for number, name in enumerate(self.labels) for synonym in name.split(","))
        return Names.of(((name, number) for number, name in enumerate(self.labels)), synonyms)

    @property
    def has_real_names(self) -> bool:
        return any(not re.fullmatch(r"LABEL_\d+", name) for name in self.labels)


@dataclass(frozen=True)
class ClassList:
    """A data set's own classes in its own order, each with its name and then its aliases."""

    origin: str
    entries: Sequence[Sequence[str]]

    @cached_property
    def names(self) -> Names:
        places = list(enumerate(self.entries))
        aliases = ((alias, place) for place, entry in places for alias in (*entry[1:], *entry[0].split()[:1]))
        return Names.of(((entry[0], place) for place, entry in places), aliases)

    def align(self, model: ModelClasses) -> list[int | None]:
        """The model's class for each entry. Names decide; an entry's place counts only if they do not contradict it."""
        if not model.has_real_names:
            return list(range(len(self.entries)))
        found = [_match(entry, place, model) for place, entry in enumerate(self.entries)]
        if abbreviated := _with_abbreviations(self.entries, found, model):
            return abbreviated
        in_place = {place for place, number in enumerate(found) if number == place}
        moved = [number for place, number in enumerate(found) if number not in (None, place)]
        if len(moved) > _STRAY_MATCHES * len(in_place) or len(found) < len(model.labels):
            return found
        return [place if number is None or number in in_place else number for place, number in enumerate(found)]


def model_classes(card: ModelCard, folder: Path) -> ModelClasses:
    config = read_settings(folder / "config.json")
    ids = class_numbers(sorted(_by_id(config.get("id2label") or {})), len(card.labels))
    return ModelClasses(
        card.labels,
        card.class_count,
        ids if card.labels and any(key != number for key, number in ids.items()) else {},
        config.get("problem_type") == "multi_label_classification",
        _score_axes(card),
    )


def label_names(id2label: Mapping[str, object], class_count: int | None) -> tuple[str, ...]:
    """The name of each of the model's scores, in their order. `class_count` is their number, where it is known."""
    names = _by_id(id2label)
    by_class = {number: names[key] for key, number in class_numbers(sorted(names), class_count).items()}
    count = max(max(by_class) + 1, class_count or 0) if by_class else 0
    return tuple(by_class.get(number, f"LABEL_{number}") for number in range(count))


def class_numbers(ids: list[int], class_count: int | None) -> dict[int, int]:
    """Which score each of the rising ids of `id2label` names. They may count from 1, or have gaps."""
    if not ids:
        return {}
    if len(ids) == class_count or ids[-1] > _MOST_CLASSES:
        return {key: number for number, key in enumerate(ids)}
    counts_from_one = ids[0] > 0 and ids[-1] == (class_count or max(len(ids), 2))
    return {key: key - counts_from_one for key in ids}


def read_classes(path: Path, count: int | None) -> ClassList:
    """A classes.txt: one class a line, empty lines aside."""
    with open_text(path) as file:
        lines = [line.strip() for line in file if re.search(r"[^\s,;|\"]", line)]
    fix = "Write one line for each of the model's classes, in the model's order, with no header."
    if count is not None and len(lines) > count:
        raise InputError(f"The file lists {len(lines)} classes, and the model has {count}.", fix, str(path))
    rows = [_cells(line) for line in lines]
    stated = [int(row[-1]) for row in rows if len(row) > 1 and row[-1].isdecimal()]
    if sorted(stated) in (list(range(len(rows))), list(range(1, len(rows) + 1))) and stated != sorted(stated):
        raise InputError("The last column numbers the classes in another order than the lines.", fix, str(path))
    entries = [(*row, line, *_after_id(row[0])) for row, line in zip(rows, lines, strict=True)]
    return ClassList(str(path), entries)


def _cells(line: str) -> list[str]:
    return [name for cell in re.split(r"[\t,;|]", line) if (name := cell.strip().strip("\"'"))] or [line]


def _after_id(name: str) -> list[str]:
    """The id and the name in "n01440764 tench" or "3: cat". A name such as "red fox" is not split."""
    parts = re.fullmatch(r"(\S*\d[^\s:.]*)[:.]?\s+(.+)", name)
    return [parts[1], parts[2].strip("\"'")] if parts else []


def _by_id(id2label: Mapping[str, object]) -> dict[int, str]:
    return {int(key): str(name) for key, name in id2label.items() if key.isdecimal()}


def _match(entry: Sequence[str], place: int, model: ModelClasses) -> int | None:
    found = [number for name in entry if (number := model.names.find(name)) is not None]
    return place if place in found else next(iter(found), None)


def _with_abbreviations(
    entries: Sequence[Sequence[str]], found: Sequence[int | None], model: ModelClasses
) -> list[int | None] | None:
    """Matches such as `neg` and `NEGATIVE`, but only if they give every remaining entry a class of its own."""
    free = {number: fold(name) for number, name in enumerate(model.labels) if number not in found}
    completed = list(found)
    for place in (place for place, number in enumerate(found) if number is None):
        name = fold(entries[place][0])
        fitting = [number for number, other in free.items() if _abbreviates(name, other) or _abbreviates(other, name)]
        if len(fitting) != 1 or fitting[0] in completed:
            return None
        completed[place] = fitting[0]
    return completed if len(set(completed)) == len(completed) else None


def _abbreviates(short: str, long: str) -> bool:
    return len(short) >= _SHORTEST_ABBREVIATION and long.startswith(short) and not long[len(short) :].isdecimal()


def _score_axes(card: ModelCard) -> int | None:
    output = card.scores
    if output is None or output.shape is None:
        axes = 2 if card.task is Task.TOKEN_CLASSIFICATION else 1
        return None if card.class_count is None else axes
    axes = sum(size != 1 for size in output.shape[1:])
    return axes + 1 if "int" in output.dtype else max(axes, 1)  # integers are the classes themselves
