"""From the labels that a data set writes to the model's class numbers."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from np_cli.data.delimited import fold, open_text
from np_cli.errors import InputError, nearest

_SHOWN = 12


@dataclass(frozen=True)
class Classes:
    """Names for class numbers. A name that several classes share stands for none of them."""

    origin: str
    exact: Mapping[str, set[int]]
    folded: Mapping[str, set[int]]

    @staticmethod
    def of(origin: str, names: Iterable[tuple[str, int]], aliases: Iterable[tuple[str, int]] = ()) -> "Classes":
        exact, folded = defaultdict(set), defaultdict(set)
        for name, number in names:
            exact[name].add(number)
            folded[fold(name)].add(number)
        whole_names = set(folded)
        for alias, number in aliases:
            if fold(alias) not in whole_names:
                folded[fold(alias)].add(number)
        return Classes(origin, dict(exact), dict(folded))

    def find(self, name: str) -> int | None:
        numbers = self.exact.get(name) or self.folded.get(fold(name), set())
        return next(iter(numbers)) if len(numbers) == 1 else None


class Labeller:
    """Tries `label_map`, then the model's names or classes.txt, then the label as a class number."""

    def __init__(self, label_map: Mapping[str, int] | None, classes: Classes, count: int | None) -> None:
        self._mapped = Classes.of("label_map", ((str(name), number) for name, number in (label_map or {}).items()))
        self._classes = classes
        self._count = count
        # Where class 0 is named "1", a number could mean either, so only names count. So too with a map of numbers.
        named = (*classes.exact.items(), *self._mapped.exact.items())
        self._takes_numbers = all(not name.isdecimal() or numbers == {int(name)} for name, numbers in named)

    def knows(self, label: object) -> bool:
        return self._find(_spelt(label)) is not None

    def number(self, label: object, where: str) -> int:
        name = _spelt(label)
        if not name:
            raise InputError("The sample has no label.", "Label it, or remove it.", where)
        number = self._find(name)
        if number is None:
            raise self.unknown([name], where)
        if number < 0 or (self._count is not None and number >= self._count):
            classes = "are counted from 0" if self._count is None else f"are 0 to {self._count - 1}"
            problem = f"The label '{name}' means class {number}, but the model's classes {classes}."
            raise InputError(problem, "Correct the label, or give the data set a `label_map`.", where)
        return number

    def unknown(self, labels: Iterable[object], where: str) -> InputError:
        """The error for the first of these labels that is unknown, with a block that maps them all."""
        names = list(dict.fromkeys(map(_spelt, labels)))
        first, known = next(name for name in names if self._find(name) is None), list(self._classes.exact)
        if fold(first) in self._classes.folded:
            problem = f"The label '{first}' fits several classes in {self._classes.origin}."
        elif known:
            shown = known if len(known) <= _SHOWN else nearest(first, known) or known[:3]
            listed = ", ".join(f"{name} ({min(self._classes.exact[name])})" for name in shown)
            such_as = ":" if len(known) <= _SHOWN else ", such as"
            problem = f"The label '{first}' is not among {self._classes.origin}{such_as} {listed}."
        else:
            problem = f"The model does not name its classes, so np cannot tell which is '{first}'."
        entries = [
            f"{json.dumps(name, ensure_ascii=False)}: {'<class>' if (found := self._find(name)) is None else found}"
            for name in names[:_SHOWN]
        ]
        block = f"label_map: {{{', '.join(entries)}{', ...' if len(names) > _SHOWN else ''}}}"
        return InputError(problem, f"Correct the label, or give the data set its class numbers:\n    {block}", where)

    def _find(self, name: str) -> int | None:
        for classes in (self._mapped, self._classes):
            if (number := classes.find(name)) is not None:
                return number
        return int(name) if self._takes_numbers and re.fullmatch(r"-?\d{1,18}", name) else None


def model_classes(names: Sequence[str]) -> Classes:
    """ImageNet's models list synonyms, as in "tench, Tinca tinca"; each of them names the class."""
    synonyms = ((synonym, number) for number, name in enumerate(names) for synonym in name.split(","))
    return Classes.of("the model's labels", ((name, number) for number, name in enumerate(names)), synonyms)


def read_classes(path: Path, count: int | None) -> Classes:
    """Line i, empty ones aside, is class i. It answers to its first column, or to the whole line."""
    with open_text(path) as file:
        lines = [line.strip() for line in file if line.strip(" \t\r\n,;|")]
    if count is not None and len(lines) > count:
        problem = f"The file lists {len(lines)} classes, and the model has {count}."
        raise InputError(problem, "Write one line for each class, in the model's order, with no header.", str(path))
    columns = [(re.split(r"[\t,;|]", line)[0].strip(" \"'"), number) for number, line in enumerate(lines)]
    aliases = [(alias, number) for number, line in enumerate(lines) for alias in (line, line.split()[0])]
    return Classes.of(f"the classes in {path}", columns, aliases)


def _spelt(label: object) -> str:
    """A label as text; 1.0 and 1.0e+00 are 1, since pandas and NumPy often save classes as floats."""
    return "" if label is None else re.sub(r"^(-?\d+)(\.0*)?([eE]\+0+)?$", r"\1", str(label).strip())
