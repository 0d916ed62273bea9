"""`--set KEY=VALUE`: changes to the files as they were read, for one run."""

import re
from collections.abc import Sequence

from np_cli.config.declaration import DEFAULT
from np_cli.config.document import Document, Place, parse_document
from np_cli.config.measures import EvaluateDetail, EvaluateEntry
from np_cli.config.problems import Problems
from np_cli.config.project import ProjectFile
from np_cli.config.run_files import INDEXED, RunFile, outline_steps
from np_cli.config.steps import STEP_KINDS
from np_cli.errors import InputError

_PART = r"""(?:"[^"]*"|'[^']*'|[^.="']+)"""
_ASSIGNMENT = re.compile(rf"({_PART}(?:\.{_PART})*)=(.*)", re.DOTALL)


def apply_assignments(
    assignments: Sequence[str], project: Document, run: Document, detail: Document, problems: Problems
) -> None:
    for assignment in assignments:
        with problems.collecting():
            where = f"--set {assignment}"
            if not (match := _ASSIGNMENT.fullmatch(assignment)):
                fix = "Write it like `--set 'graph_quantize[0].scheme=W8-A8'`."
                raise InputError("This is not KEY=VALUE.", fix, where)
            key = [part.strip().strip("\"'") for part in re.findall(_PART, match[1].removeprefix("detail."))]
            try:
                value = parse_document(match[2], where, problems).root
            except InputError as error:
                raise InputError(error.problem, error.fix, where) from error
            place = _find(key, project, run, detail)
            _mark(place, where)
            place.replace(value)


def _find(key: list[str], project: Document, run: Document, detail: Document) -> Place:
    head, *rest = key
    if head in ProjectFile.model_fields and head != "gpu_device":
        return _inside(project.at(head), rest, shorthand="path")
    if not rest:
        return run.at(head) if head in (*RunFile.model_fields, *RunFile.later) else detail.at("detail", head)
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


def _inside(place: Place, key: list[str], shorthand: str) -> Place:
    if key and isinstance(place.value, str):
        place.replace({shorthand: place.value})
    return place.at(*key)


def _mark(place: Place, where: str) -> None:
    """Errors in the new value, and in keys made for it, point at the flag and not at the file."""
    places = place.document.places
    for key in [key for key in places if key[: len(place.key)] == place.key]:
        del places[key]
    for length in range(1, len(place.key) + 1):
        places.setdefault(place.key[:length], where)
