"""`--set KEY=VALUE`: changes to the files as they were read, for one run."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import product

from np_cli.config.declaration import DEFAULT
from np_cli.config.document import Document, Place, Value, parse_document
from np_cli.config.measures import EvaluateDetail, EvaluateEntry
from np_cli.config.problems import Problems
from np_cli.config.project import ProjectFile
from np_cli.config.run_files import INDEXED, GlobalDetail, RunFile, StepEntry, outline_steps
from np_cli.config.steps import STEP_KINDS
from np_cli.errors import InputError

_PART = r"""(?:"[^"]*"|'[^']*'|[^.="']+)"""
_PATH = rf"{_PART}(?:\.{_PART})*"
_ASSIGNMENT = re.compile(rf"({_PATH})=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Files:
    project: Document
    run: Document
    detail: Document


def apply_assignments(assignments: Sequence[str], files: Files, problems: Problems) -> list[Place]:
    """Returns the places that were set."""
    assigned = []
    for assignment in assignments:
        with problems.collecting():
            where = f"--set {assignment}"
            if not (match := _ASSIGNMENT.fullmatch(assignment)):
                fix = "Write it like `--set 'graph_quantize[0].scheme=W8-A8'`."
                raise InputError("This is not KEY=VALUE.", fix, where)
            try:
                value = parse_document(match[2], where, problems).root
            except InputError as error:
                raise InputError(error.problem, error.fix, where) from error
            assigned.append(find_place(split_path(match[1]), files, where))
            assign(assigned[-1], value, where, files)
    return assigned


def split_path(path: str) -> list[str]:
    """The keys of a setting's path; none if it is not one."""
    parts = re.findall(_PART, path.removeprefix("detail.")) if re.fullmatch(_PATH, path) else []
    return [part.strip().strip("\"'") for part in parts]


def assign(place: Place, value: Value, where: str, files: Files) -> None:
    is_steps = place.document is files.run and place.key == ("steps",)
    before = outline_steps(deepcopy(files.run), Problems()) if is_steps else []
    place.override(value, where)
    if before:
        _carry_over(before, files)


def _carry_over(before: Sequence[StepEntry], files: Files) -> None:
    """After `steps` is replaced, a step given by name alone keeps its settings, and a removed one loses its block."""
    after = {step.id: step.body for step in outline_steps(files.run, Problems())}
    blocks = files.detail.at("detail").value
    for step in before:
        if step.id not in after and isinstance(blocks, dict):
            blocks.pop(step.id, None)
        elif step.id in after and after[step.id].value is None:
            after[step.id].take(step.body)


def find_place(key: Sequence[str], files: Files, where: str) -> Place:
    project, run, detail = files.project, files.run, files.detail
    head, *rest = key
    if head in ProjectFile.model_fields and head != "gpu_device":
        return _inside(project.at(head), rest, shorthand="path")
    if head == "winner" and rest:
        return _inside(run.at(head), rest, shorthand="by")
    if head == "sweep" and rest:
        return run.at(head, ".".join(rest))
    if meant := _meant_for_a_step(key, run):
        raise InputError(f"`{'.'.join(key)}` is not the path of a setting.", f"Did you mean `{meant}`?", where)
    if not rest:
        return run.at(head) if head in RunFile.model_fields else detail.at("detail", head)
    if not INDEXED.fullmatch(head) and head in (*STEP_KINDS, "profile", "evaluate"):
        head += "[0]"
    for step in outline_steps(run, Problems()):  # the outline's errors are reported when the file is resolved
        kind = STEP_KINDS.get(step.name)
        if step.id == head and kind and len(rest) == 1 and rest[0] in kind.choices.model_fields:
            written = detail.at("detail", head, *rest)  # some keys may stand in either file
            return written if isinstance(written.value, str) and written.value != DEFAULT else step.body.at(*rest)
    if rest[0] in EvaluateEntry.model_fields.keys() - EvaluateDetail.model_fields.keys():
        for index, entry in enumerate(run.at("evaluate").items()):
            if head == f"evaluate[{index}]":
                return _inside(entry, rest, shorthand="target_model")
    return detail.at("detail", head, *rest)


def _meant_for_a_step(key: Sequence[str], run: Document) -> str | None:
    """The path that the user probably meant by one such as `scheme`, `gq.scheme` or `steps[1].scheme`."""
    head = key[0].partition("[")[0]
    if head in (*STEP_KINDS, *GlobalDetail.model_fields, *RunFile.model_fields.keys() - {"steps"}):
        return None
    for step, (start, name) in product(outline_steps(run, Problems()), enumerate(key)):
        kind = STEP_KINDS[step.name]
        if name in kind.choices.model_fields or name in kind.detail.model_fields:
            return ".".join((step.id, *key[start:]))
    return None


def _inside(place: Place, key: list[str], shorthand: str) -> Place:
    if key and isinstance(place.value, str):
        place.replace({shorthand: place.value})
    return place.at(*key)
