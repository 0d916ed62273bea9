"""`sweep:` in run.yaml: a grid of settings, each point of which is a trial."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

from np_cli.config.assignments import Files, assign, find_place, split_path
from np_cli.config.document import MAX_DEPTH, Place, Value
from np_cli.config.problems import Problems
from np_cli.config.run_files import merge_items
from np_cli.errors import InputError

MAX_TRIALS = 256
MAX_AXES = 32
CASES = "cases"  # the axis whose values are mappings of settings that go together

_EXAMPLE = "graph_quantize[0].scheme: [W8-A8, W8-A8_dynamic]"
_INPUTS = ("model", "calibration", "evaluation")
_LITERAL = re.compile(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")


@dataclass(frozen=True)
class SweepAxis:
    path: str  # as it is written
    key: list[str]
    values: list[Value]
    where: str
    cases: Sequence[Sequence["SweepAxis"]] = ()  # for each value, its settings


@dataclass(frozen=True)
class SweepGrid:
    axes: tuple[SweepAxis, ...]
    where: str

    def points(self) -> list[tuple[Value, ...]]:
        """The last axis changes fastest. With no axes there is one point, the files as they are."""
        return list(itertools.product(*(axis.values for axis in self.axes)))

    def settings(self, point: Sequence[Value]) -> dict[str, object]:
        return {axis.path: _typed(value) for axis, value in self.assignments(point)}

    def assignments(self, point: Sequence[Value]) -> Iterator[tuple[SweepAxis, Value]]:
        """Each setting of a case counts as an axis of its own."""
        for axis, value in zip(self.axes, point, strict=True):
            if axis.cases:
                yield from ((own, own.values[0]) for own in axis.cases[axis.values.index(value)])
            else:
                yield axis, value


def take_grid(files: Files, assigned: Sequence[Place], problems: Problems) -> SweepGrid:
    """Takes the sweep out of run.yaml. An axis that `--set` has `assigned` keeps that value alone."""
    sweep, axes = files.run.at("sweep"), []
    if sweep.items() and all(item.names() for item in sweep.items()):
        with problems.collecting():
            merge_items(sweep)
    if not isinstance(sweep.value, dict):
        return SweepGrid((), sweep.where)
    paths = sweep.names()
    if len(paths) > MAX_AXES:
        problem = f"The sweep has {len(paths):,} keys, which is more than the limit of {MAX_AXES}."
        problems.add(sweep.error(problem, "Write the settings that do not vary in their own places."))
        paths = []
    scratch = deepcopy(files)  # finding a place may rewrite a shorthand
    for path in paths:
        with problems.collecting():
            axis = _axis(path, sweep.at(path))
            if path != CASES:
                axes.append(_pinned(axis, scratch, assigned))
                continue
            cases: dict[str, tuple[Value, list[SweepAxis]]] = {}  # pinning may make two the same
            for item in sweep.at(path).items():
                own = [_pinned(each, scratch, assigned) for each in _case(item)]
                cases.setdefault(repr([(each.path, each.values) for each in own]), (item.value, own))
            axes.append(
                replace(axis, values=[value for value, _ in cases.values()], cases=[own for _, own in cases.values()])
            )
    if (count := math.prod(len(axis.values) for axis in axes)) > MAX_TRIALS:
        counted = f"{count:,}" if count < 10**9 else "over a billion"
        problem = f"The grid has {counted} trials, which is more than the limit of {MAX_TRIALS}."
        problems.add(sweep.error(problem, "List fewer values, or divide them among experiments."))
        axes = []
    sweep.replace(None)
    return SweepGrid(tuple(axes), sweep.where)


def apply_point(
    grid: SweepGrid, point: Sequence[Value], files: Files, assigned: Sequence[Place], folder: Path, problems: Problems
) -> None:
    """Writes one point's values into the files. `folder` is the experiment's."""
    written: list[tuple[Place, SweepAxis]] = []
    for axis, value in grid.assignments(point):
        try:
            place = find_place(axis.key, files, axis.where)
        except InputError as error:
            problems.add(error)
            continue
        if undone := next((other for other_place, other in written if _is_inside(other_place, place)), None):
            problem = f"`{axis.path}` would undo `{undone.path}`."
            problems.add(InputError(problem, "Keep one of the two, or put the wider one first.", axis.where))
        elif pin := next((pin for pin in assigned if _is_inside(pin, place) and pin.key != place.key), None):
            problem = f"`{axis.path}` would undo `{pin.where}`."
            problems.add(InputError(problem, f"Set the whole of `{axis.path}`, or change the sweep.", axis.where))
        elif not any(_is_inside(pin, place) for pin in assigned):
            assign(place, _from_project(axis.key, deepcopy(value), folder), axis.where, files)
        written.append((place, axis))


def add_trial_errors(grid: SweepGrid, errors: Sequence[Problems], problems: Problems) -> None:
    """Adds each point's errors. One that only some points have goes to the line of the values that they share."""
    points = grid.points()
    failing: dict[str, tuple[InputError, list[tuple[Value, ...]]]] = {}
    for point, own in zip(points, errors, strict=True):
        for error in own.errors():
            failing.setdefault(str(error), (error, []))[1].append(point)
    for error, (first, *others) in failing.values():
        shared = [
            (axis, first[at])
            for at, axis in enumerate(grid.axes)
            if len(axis.values) > 1 and all(other[at] == first[at] for other in others)
        ]
        if len(others) + 1 == len(points) or [axis.where for axis, _ in shared] == [error.where]:
            problems.add(error)
            continue
        cause = describe_settings({axis.path: _typed(value) for axis, value in shared}) or "some of these values"
        where = shared[0][0].where if shared else grid.where
        origin = "" if error.where == where else f", at {error.where}"
        problems.add(InputError(f"With {cause}{origin}: {error.problem}", error.fix, where))


def describe_settings(settings: Mapping[str, object]) -> str:
    return " and ".join(f"{path}={spell_setting(value)}" for path, value in settings.items())


def spell_setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _axis(path: str, place: Place) -> SweepAxis:
    key, values = _key(path, place), place.value
    if isinstance(values, dict):
        fix = f"Join the keys with dots, like `{_EXAMPLE}`."
        raise place.error(f"`{path}` must be a list of values, not a mapping.", fix)
    if not isinstance(values, list) or not values:
        raise place.error(f"`{path}` must be a list of one value or more.", f"Write it like `{_EXAMPLE}`.")
    is_choice = key[0] not in _INPUTS and all(isinstance(value, str) for value in values)  # choices ignore letter case
    spelt = [str(value).casefold() if is_choice else json.dumps(value, sort_keys=True) for value in values]
    if len(set(spelt)) < len(spelt):
        raise place.error(f"`{path}` lists a value twice.", "Keep one of the two.")
    return SweepAxis(path, key, values, place.where)


def _pinned(axis: SweepAxis, files: Files, assigned: Sequence[Place]) -> SweepAxis:
    place = find_place(axis.key, files, axis.where)
    pins = [pin for pin in assigned if _is_inside(pin, place) and _is_inside(place, pin)]
    return replace(axis, values=[pins[-1].value]) if pins else axis


def _case(place: Place) -> list[SweepAxis]:
    if not 0 < len(paths := place.names()) <= MAX_AXES:
        fix = 'Write it like `{target: openvino, "graph_quantize[0].scheme": W8-A8}`.'
        raise place.error(f"Each of `{CASES}` is a mapping of 1 to {MAX_AXES} settings.", fix)
    return [SweepAxis(path, _key(path, own := place.at(path)), [own.value], own.where) for path in paths]


def _key(path: str, place: Place) -> list[str]:
    if not 0 < len(key := split_path(path)) <= MAX_DEPTH or key[0] in ("sweep", "version", "winner"):
        raise place.error(f"`{path}` is not the path of a setting that can be swept.", f"Write it like `{_EXAMPLE}`.")
    return key


def _is_inside(inner: Place, outer: Place) -> bool:
    return inner.document.name == outer.document.name and inner.key[: len(outer.key)] == outer.key


def _from_project(key: Sequence[str], value: Value, folder: Path) -> Value:
    """A path in run.yaml starts at run.yaml, and it is about to be read as if it stood in project.yaml."""
    if key[0] not in _INPUTS:
        return value
    if isinstance(value, dict):
        return {name: _from_project([*key, name], item, folder) for name, item in value.items()}
    is_path = len(key) == 1 or key[-1] in ("path", "tokenizer") or key[1] == "components"
    if not (is_path and isinstance(value, str)) or Path(value).is_absolute():
        return value
    is_missing = value.startswith(".") and not (folder.parent / value).exists()  # so that its error shows it as typed
    return f"{folder.name}/{value}" if is_missing or (folder / value).exists() else value


def _typed(value: Value) -> object:
    """Documents keep scalars as text. A report gives numbers and truth values as such."""
    if isinstance(value, dict):
        return {name: _typed(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    return json.loads(value) if value and _LITERAL.fullmatch(value) else value
