"""From the labels that a data set writes to the model's class numbers."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from unicodedata import normalize

import numpy as np

from np_cli.data.class_names import ClassList, ModelClasses, Names
from np_cli.data.delimited import fold
from np_cli.data.samples import IGNORED_LABEL
from np_cli.errors import InputError, nearest

_SHOWN = 12
_INTEGER = re.compile(r"-?\d{1,18}")
_UNLABELLED = "-1"  # as the datasets library writes it
_TRUTH_VALUES = {"false": 0, "true": 1}

Label = tuple[np.ndarray, dict[str, int]]
"""A sample's class or classes, and the class that each spelling in it was read as."""


class NoLabelsError(InputError):
    """The data set turns out to have no labels. A run that did not ask for them may go on."""


class Labeller:
    """Tries `label_map`, then the model's names, then the data set's own classes, then the label as a number.

    `labels` are all that the data set holds, since only together do they tell how its numbers count. With
    `numbered_by_list`, a number is a place in `own`, as in a ClassLabel column.
    """

    def __init__(
        self,
        model: ModelClasses,
        label_map: Mapping[str, int] | None,
        labels: Iterable[object] = (),
        own: ClassList | None = None,
        numbered_by_list: bool = False,
    ) -> None:
        self._model, self._own, self._numbered_by_list = model, own, numbered_by_list
        self._mapped = Names.of((spelt(name), number) for name, number in (label_map or {}).items())
        self._aligned = dict(enumerate(own.align(model))) if own else {}
        self._seen = Counter(name for name in map(spelt, labels) if name not in ("", str(IGNORED_LABEL)))
        self._found: dict[str, int | None] = {}
        self.warnings: list[str] = []
        self._numbering = self._choose_numbering()

    def require_labels(self, where: str) -> None:
        """Refuses a data set whose labels are withheld, as a published test set's often are."""
        if set(self._seen) == {_UNLABELLED} and self._find(_UNLABELLED) in (None, -1, IGNORED_LABEL):
            fix = "Give a labelled data set, or use metrics that need no labels, such as SNR."
            raise NoLabelsError("Every sample has class -1, which marks it as unlabelled.", fix, where)

    def knows(self, label: object) -> bool:
        return self._find(spelt(label)) is not None

    def read(self, labels: np.ndarray, where: str) -> Label:
        names = [spelt(label) for label in labels.ravel().tolist()]
        ignored = str(IGNORED_LABEL) if labels.ndim else None
        numbers = {
            name: IGNORED_LABEL if name == ignored else self.number(name, where) for name in dict.fromkeys(names)
        }
        classes = np.array([numbers[name] for name in names], np.int64).reshape(labels.shape)
        return classes, {self._key(name): number for name, number in numbers.items() if number != IGNORED_LABEL}

    def number(self, label: object, where: str) -> int:
        name, count = spelt(label), self._model.count
        if not name:
            raise InputError("The sample has no label.", "Label it, or remove it.", where)
        number = self._find(name)
        if number is None:
            raise InputError(self._why_unknown(name), self._fix(name), where)
        if not self._is_valid(name):
            classes = "are counted from 0" if count is None else f"are 0 to {count - 1}"
            problem = f"The label '{self._key(name)}' means class {number}, but the model's classes {classes}."
            unlabelled = "If it marks samples with no label, remove them. " * (name == _UNLABELLED)
            raise InputError(problem, unlabelled + self._fix(name), where)
        return number

    def _choose_numbering(self) -> Mapping[int, int] | None:
        """The class of each whole number among the labels, or None if each is its own class."""
        if self._numbered_by_list or _renumbering(self._mapped) or (self._own and _renumbering(self._own.names)):
            return {}
        unmapped = (name for name in self._seen.elements() if self._mapped.find(name) is None)
        numbers = Counter(int(name) for name in unmapped if _INTEGER.fullmatch(name))
        count, classes = self._model.count, set(range(self._model.count or 0))
        if named := _renumbering(self._model.names):  # where class 0 is named "1", a number could mean either
            return None if set(numbers) == classes != set(named) else named
        if ids := self._model.ids:
            return None if set(numbers) <= classes and not set(numbers) <= set(ids) else ids
        # One label past the last class may be a slip; several, and no 0, are a convention.
        if count and numbers[count] > 1 and min(numbers) > 0 and max(numbers) == count:
            self.warnings.append(f"The labels count from 1, so 1 to {count} are read as classes 0 to {count - 1}.")
            return {number + 1: number for number in classes}
        return None

    def _find(self, name: str) -> int | None:
        if name not in self._found:
            self._found[name] = self._look_up(name)
        return self._found[name]

    def _look_up(self, name: str) -> int | None:
        for key in (name, self._key(name)):
            if (number := self._mapped.find(key)) is not None:
                return number
        is_number = _INTEGER.fullmatch(name)
        if is_number and self._numbered_by_list:
            if name == _UNLABELLED:
                return IGNORED_LABEL
            return None if _renumbering(self._mapped) else self._aligned.get(int(name))
        if not is_number and (number := self._model.names.find(name)) is not None:
            return number
        if self._own and (place := self._own.names.find(name)) is not None:
            return self._aligned[place]
        if not is_number:
            return _TRUTH_VALUES.get(fold(name)) if self._model.count in (None, 2) else None
        number = int(name) if self._numbering is None else self._numbering.get(int(name))
        is_place_in_list = number in self._aligned and not (self._model.ids or _renumbering(self._model.names))
        return self._aligned[number] if number is not None and is_place_in_list else number

    def _is_valid(self, name: str) -> bool:
        number = self._find(name)
        if number is None or number < 0:
            return self._numbered_by_list and number == IGNORED_LABEL
        return self._model.count is None or number < self._model.count

    def _key(self, name: str) -> str:
        """What a `label_map` would call the label: a ClassLabel's name, if that cannot be taken for another."""
        if self._own and self._numbered_by_list and name.isdecimal() and int(name) < len(self._own.entries):
            own_name = spelt(self._own.entries[int(name)][0])
            if self._own.names.find(own_name) is not None and not _INTEGER.fullmatch(own_name):
                return own_name
        return name

    def _why_unknown(self, name: str) -> str:
        key, names = self._key(name), self._model.names
        if not names.exact:
            listed_in = f", and {self._own.origin} does not list the label" if self._own else ""
            return f"The model does not name its classes{listed_in}, so np cannot tell which is '{key}'."
        if len(names.folded.get(fold(key), ())) > 1:
            return f"The label '{key}' fits several classes in the model's labels."
        if _INTEGER.fullmatch(key) and _renumbering(self._mapped):
            return f"`label_map` gives other numbers a class, and not '{key}'."
        known = list(names.exact)
        shown = known if len(known) <= _SHOWN else nearest(key, known) or known[:3]
        listed = ", ".join(f"{each} ({min(names.exact[each])})" for each in shown)
        such_as = ":" if len(known) <= _SHOWN else ", such as"
        problem = f"The label '{key}' is not among the model's labels{such_as} {listed}."
        if self._own and self._own.names.find(key) is not None:
            problem += f" Its place in {self._own.origin} does not tell, since that list differs from the model's."
        return problem

    def _fix(self, first: str) -> str:
        """A `label_map` to paste. If one numeric label is invalid, all are left open, since all may be shifted."""
        names = [name for name in dict.fromkeys([first, *self._seen]) if self._find(name) != IGNORED_LABEL]
        numbers = [name for name in names if _INTEGER.fullmatch(self._key(name))]
        doubtful = set() if all(map(self._is_valid, numbers)) else set(numbers)
        classes = {name: self._find(name) for name in names if self._is_valid(name) and name not in doubtful}
        entries = [
            f"{json.dumps(self._key(name), ensure_ascii=False)}: {classes.get(name, '<class>')}"
            for name in names[:_SHOWN]
        ]
        block = f"label_map: {{{', '.join(entries)}{', ...' if len(names) > _SHOWN else ''}}}"
        return f"Correct the label, or give the data set the model's class for each label, from 0:\n    {block}"


def spelt(label: object) -> str:
    """A label as text; 1.0 and 1.0e+00 are 1, since pandas and NumPy often save classes as floats."""
    if isinstance(label, int):
        return str(label)
    text = label.decode(errors="replace") if isinstance(label, bytes) else "" if label is None else str(label)
    text = normalize("NFC", text.strip())
    if re.fullmatch(r"[-+]?\d{1,18}(\.\d*([eE]\+\d{1,2})?|[eE]\+0+)", text) and float(text).is_integer():
        return str(int(float(text)))
    return text


def _renumbering(names: Names) -> dict[int, int]:
    """The class of each name that is a number, or nothing if each is its own class."""
    numbered = {int(name): min(numbers) for name, numbers in names.exact.items() if _INTEGER.fullmatch(name)}
    return numbered if any(name != number for name, number in numbered.items()) else {}
