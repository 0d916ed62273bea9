"""The text of a new run.detail.yaml."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby

from np_cli.config.declaration import DEFAULT, Section, choices_of, section_type, spell
from np_cli.config.measures import LANGUAGE_KEYS, ProfileDetail, Windowing
from np_cli.config.recipe import Evaluation, Recipe, Step
from np_cli.config.run_files import GlobalDetail
from np_cli.config.steps.kind import Defaults, Form
from np_cli.data.descriptions import Task

_HEADER = """\
# yaml-language-server: $schema=../../../.np/schemas/run.detail.schema.json
# Every setting of run.yaml's steps. Change what you need; any line may be deleted.
# `default` follows the project and run.yaml, and its comment says what it was when this file was last generated.
detail:
"""
_COMPONENTS = "components"
_TEXT_WINDOWS = ("parameters", "calibration", "sequence_length")

Hidden = Collection[tuple[str, ...]]
"""The keys that do not apply to this model, or under run.yaml's choices."""


def detail_blocks(
    recipe: Recipe, target: str, project_device: str, task: Task | None = None, components: Sequence[str] = ()
) -> dict[str, list[str]]:
    """The lines of each key under `detail`, for a recipe that was resolved without a detail file."""
    defaults: Defaults = {("gpu_device",): f"{project_device}, the project's"}
    blocks = {name: list(_field_lines(GlobalDetail, name, defaults, (), ())) for name in GlobalDetail.model_fields}
    takes_checkpoints = any(step.kind.takes is Form.CHECKPOINT for step in recipe.steps)
    is_language_model = task is Task.TEXT_GENERATION or (task is None and takes_checkpoints)
    for step in recipe.steps:
        lines = _step_lines(step, target, components, () if is_language_model else [_TEXT_WINDOWS])
        blocks[step.id] = ["", f"{step.id}:", *_indented(lines)]
    hidden = [] if is_language_model else [(name,) for name in LANGUAGE_KEYS]
    for profile in recipe.profiles:
        blocks[profile.id] = ["", f"{profile.id}:", *_indented(_section_lines(ProfileDetail, {}, hidden, ()))]
    for evaluation in recipe.evaluations:
        lines = _section_lines(Windowing, {}, hidden, ()) + _evaluation_lines(evaluation)
        blocks[evaluation.id] = ["", f"{evaluation.id}:", *_indented(lines)]
    return blocks


def shared_blocks(by_trial: Sequence[Mapping[str, Sequence[str]]]) -> dict[str, list[str]]:
    """One file serves all the trials of a sweep, so it holds the keys that all of them have."""
    blocks = {}
    for name, lines in by_trial[0].items():
        if all(name in trial for trial in by_trial):
            shared = set.intersection(*(set(_line_keys(trial[name])) for trial in by_trial))
            blocks[name] = [line for line, key in zip(lines, _line_keys(lines), strict=True) if key in shared]
    return blocks


def _line_keys(lines: Sequence[str]) -> Iterator[tuple[str, ...]]:
    key: tuple[str, ...] = ()
    for line in lines:
        depth = (len(line) - len(line.lstrip())) // 2
        key = (*key[:depth], line.strip().partition(":")[0])
        yield key


def fresh_detail(blocks: Mapping[str, Sequence[str]]) -> str:
    return _HEADER + "".join(f"{line}\n" for block in blocks.values() for line in _indented(block))


def _step_lines(step: Step, target: str, components: Sequence[str], hidden: Hidden) -> list[str]:
    kind = step.kind
    off = [key for key, exists in kind.conditional.items() if not exists(step.choices)]
    off += kind.foreign(target)
    lines = _section_lines(kind.detail, kind.defaults(step.choices, target), [*hidden, *off], ())
    if components and _COMPONENTS in kind.detail.model_fields:
        lines.append(f"{_COMPONENTS}:  # What is written under one overrides the above, as in `scheme: FLOAT`")
        lines += (f"  {name if name.isidentifier() else json.dumps(name)}:" for name in components)
    return lines + [f"# {line}" for line in kind.detail_example.splitlines()]


def _section_lines(section: type[Section], defaults: Defaults, hidden: Hidden, key: tuple[str, ...]) -> list[str]:
    names = (name for name in section.model_fields if (*key, name) not in hidden)
    return [line for name in names for line in _field_lines(section, name, defaults, hidden, key)]


def _field_lines(
    section: type[Section], name: str, defaults: Defaults, hidden: Hidden, parent: tuple[str, ...]
) -> Iterator[str]:
    field, key = section.model_fields[name], (*parent, name)
    choices, present = choices_of(section, name), defaults.get(key)
    comment = generated_comment(section, (name,))
    if inner := section_type(field.annotation):
        if lines := _section_lines(inner, defaults, hidden, key):
            yield from (f"{name}:", *_indented(lines))
    elif present is not None and not isinstance(present, str):
        yield f"{name}:  # {field.description}"
        listed = (choice for choice in choices if (*key, choice) not in hidden)
        yield from (f"  - {choice}" if choice in present else f"  # - {choice}" for choice in listed)
    elif present is not None or field.default is None:
        yield f"{name}: {DEFAULT}  # {comment}" + (f" (now {present})" if present else "")
    elif not isinstance(field.default, dict):
        yield f"{name}: {spell(field.default)}  # {comment}"


def generated_comment(section: type[Section], key: tuple[str, ...]) -> str:
    """The comment that np writes beside a key, without its "(now ...)" part."""
    if key[1:] and (inner := section_type(section.model_fields[key[0]].annotation)):
        return generated_comment(inner, key[1:])
    if choices := choices_of(section, key[0]):
        return f"Available: {', '.join(choices)}"
    return (section.model_fields[key[0]].description or "").partition(". ")[0].rstrip(".")


def _evaluation_lines(evaluation: Evaluation) -> list[str]:
    names = [name for name, _ in groupby(request.metric for request in evaluation.metrics or ())]
    return [
        f"metrics: {DEFAULT}  # As in run.yaml (now {', '.join(names) or 'those that suit the task'})",
        "# To compare other models, replace `default` with a list:",
        f"#   - {names[0] if names else 'SNR'}:",
        f"#       source_model: {evaluation.source.name}",
        f"#       target_model: {evaluation.target.name}",
    ]


def _indented(lines: Sequence[str]) -> list[str]:
    return [line and f"  {line}" for line in lines]
