"""Writing run.detail.yaml, and bringing one up to date as text, so that the user's own lines stay as they are."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from ruamel.yaml import YAML

from np_cli.config.declaration import DEFAULT, Section, choices_of, section_type, spell
from np_cli.config.document import Document, Key, parse_document
from np_cli.config.measures import ProfileDetail
from np_cli.config.problems import Problems
from np_cli.config.recipe import Evaluation, Recipe
from np_cli.config.run_files import INDEXED, GlobalDetail
from np_cli.config.steps.kind import Defaults
from np_cli.errors import InputError

_HEADER = """\
# yaml-language-server: $schema=../../../.np/schemas/run.detail.schema.json
# Every setting of run.yaml's steps. Change what you need; any line may be deleted.
# `default` follows the project and run.yaml, and its comment says what it was when this file was last generated.
detail:
"""
_PRESENT_VALUE = re.compile(rf"(:\s+{DEFAULT}\s+#.*?\(now )[^)]*(\))")


@dataclass(frozen=True)
class Update:
    text: str
    added: Sequence[str]
    retired: Sequence[str]  # blocks whose entry has left run.yaml; they are commented out


def detail_blocks(recipe: Recipe, target: str, project_device: str) -> dict[str, list[str]]:
    """The lines of each key under `detail`, for a recipe that was resolved without a detail file."""
    defaults: Defaults = {("gpu_device",): f"{project_device}, the project's"}
    blocks = {name: list(_field_lines(GlobalDetail, name, defaults, ())) for name in GlobalDetail.model_fields}
    for step in recipe.steps:
        lines = _section_lines(step.kind.detail, step.kind.defaults(step.choices, target), ())
        example = [f"# {line}" for line in step.kind.detail_example.splitlines()]
        blocks[step.id] = ["", f"{step.id}:", *_indented([*lines, *example])]
    for profile in recipe.profiles:
        blocks[profile.id] = ["", f"{profile.id}:", *_indented(_section_lines(ProfileDetail, {}, ()))]
    for evaluation in recipe.evaluations:
        blocks[evaluation.id] = ["", f"{evaluation.id}:", *_indented(_evaluation_lines(evaluation))]
    return blocks


def fresh_detail(blocks: Mapping[str, Sequence[str]]) -> str:
    return _HEADER + "".join(f"{line}\n" for block in blocks.values() for line in _indented(block))


def update_detail(text: str, name: str, blocks: Mapping[str, Sequence[str]]) -> Update:
    document = _read(text, name)
    if document.root is None:
        return Update(text + "\n" * bool(text.strip()) + fresh_detail(blocks), list(blocks), [])
    present = document.at("detail").value
    if not isinstance(document.root, dict) or "detail" not in document.root or isinstance(present, str | list):
        fix = "Put every setting under the key `detail:`, or start afresh with `--force`."
        raise document.at().error("The file has no `detail` mapping.", fix)
    if not re.match(r"""["']?detail["']?\s*:\s*(#|$)""", text.split("\n")[_line(document, "detail")].strip()):
        text = _in_block_style(text)
        document = _read(text, name)
    lines = text.rstrip("\n").split("\n")
    _refresh_present_values(lines, document, blocks)
    starts = {key: _line(document, "detail", key) for key in document.at("detail").names()}
    below = [line for key in document.at().names() if (line := _line(document, key)) > _line(document, "detail")]
    end = min(below, default=len(lines))
    first = lines[min(starts.values())] if starts else "  "
    indent = " " * (len(first) - len(first.lstrip()))
    retired = [key for key in starts if key not in blocks and INDEXED.fullmatch(key)]
    for key in retired:
        stop = min((line for line in starts.values() if line > starts[key]), default=end)
        lines[starts[key] : stop] = [_commented(line, indent) for line in lines[starts[key] : stop]]
    added = [key for key in blocks if key not in starts]
    lines[end:end] = [line and indent + line for key in added for line in blocks[key]]
    updated = "\n".join(lines) + "\n"
    _check_nothing_lost(document, updated, retired)
    return Update(updated, added, retired)


def _section_lines(section: type[Section], defaults: Defaults, key: tuple[str, ...]) -> list[str]:
    return [line for name in section.model_fields for line in _field_lines(section, name, defaults, key)]


def _field_lines(section: type[Section], name: str, defaults: Defaults, parent: tuple[str, ...]) -> Iterator[str]:
    field, key = section.model_fields[name], (*parent, name)
    choices, present = choices_of(section, name), defaults.get(key)
    comment = f"Available: {', '.join(choices)}" if choices else (field.description or "").partition(". ")[0]
    if inner := section_type(field.annotation):
        if lines := _section_lines(inner, defaults, key):
            yield from (f"{name}:", *_indented(lines))
    elif present is not None and not isinstance(present, str):
        yield f"{name}:  # {field.description}"
        yield from (f"  - {choice}" if choice in present else f"  # - {choice}" for choice in choices)
    elif present is not None or field.default is None:
        yield f"{name}: {DEFAULT}  # {comment.rstrip('.')}" + (f" (now {present})" if present else "")
    elif not isinstance(field.default, dict):
        yield f"{name}: {spell(field.default)}  # {comment.rstrip('.')}"


def _evaluation_lines(evaluation: Evaluation) -> list[str]:
    names = [name for name, _ in groupby(request.metric for request in evaluation.metrics or ())]
    return [
        f"metrics: {DEFAULT}  # As in run.yaml (now {', '.join(names) or 'those that suit the task'})",
        "# To compare other checkpoints, replace `default` with a list:",
        f"#   - {names[0] if names else 'SNR'}:",
        f"#       source_model: {evaluation.source.name}",
        f"#       target_model: {evaluation.target.name}",
    ]


def _indented(lines: Sequence[str]) -> list[str]:
    return [line and f"  {line}" for line in lines]


def _commented(line: str, indent: str) -> str:
    return f"{indent}# {line.removeprefix(indent)}" if line.strip() else line


def _read(text: str, name: str) -> Document:
    problems = Problems()
    document = parse_document(text, name, problems)
    problems.raise_any()
    return document


def _line(document: Document, *key: str | int) -> int:
    return int(document.at(*key).where.rpartition(":")[2]) - 1


def _refresh_present_values(lines: list[str], document: Document, blocks: Mapping[str, Sequence[str]]) -> None:
    fresh = fresh_detail(blocks)
    fresh_lines, fresh_document = fresh.split("\n"), _read(fresh, "")
    shared: set[Key] = document.places.keys() & fresh_document.places.keys()
    for key in shared:
        at = _line(document, *key)
        old, new = _PRESENT_VALUE.search(lines[at]), _PRESENT_VALUE.search(fresh_lines[_line(fresh_document, *key)])
        if old and new:
            lines[at] = old.string[: old.end(1)] + new.string[new.end(1) : new.start(2)] + old.string[old.start(2) :]


def _in_block_style(text: str) -> str:
    """`detail: {...}` written as a block, to which lines can be added."""
    round_trip, output = YAML(), io.StringIO()
    round_trip.preserve_quotes = True
    root = round_trip.load(text)
    root.fa.set_block_style()
    if root["detail"]:
        root["detail"].fa.set_block_style()
    else:
        root["detail"] = None
    round_trip.dump(root, output)
    return output.getvalue()


def _check_nothing_lost(before: Document, text: str, retired: Sequence[str]) -> None:
    kept = before.at("detail").value
    try:
        after = _read(text, before.name).at("detail")
        if not isinstance(kept, dict) or all(after.at(key).value == kept[key] for key in kept if key not in retired):
            return
    except InputError:
        pass
    fix = "Add the new blocks by hand, or start afresh with `--force`."
    raise InputError("np cannot add to this file's layout, and has left it as it is.", fix, before.name)
