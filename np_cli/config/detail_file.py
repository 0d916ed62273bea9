"""The text of a new run.detail.yaml."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from np_cli.config.declaration import DEFAULT, Section, choices_of, section_type, spell
from np_cli.config.measures import ProfileDetail
from np_cli.config.recipe import Evaluation, Recipe
from np_cli.config.run_files import GlobalDetail
from np_cli.config.steps.kind import Defaults

_HEADER = """\
# yaml-language-server: $schema=../../../.np/schemas/run.detail.schema.json
# Every setting of run.yaml's steps. Change what you need; any line may be deleted.
# `default` follows the project and run.yaml, and its comment says what it was when this file was last generated.
detail:
"""


def detail_blocks(recipe: Recipe, target: str, project_device: str) -> dict[str, list[str]]:
    """The lines of each key under `detail`, for a recipe that was resolved without a detail file."""
    defaults: Defaults = {("gpu_device",): f"{project_device}, the project's"}
    blocks = {name: list(_field_lines(GlobalDetail, name, defaults, ())) for name in GlobalDetail.model_fields}
    for step in recipe.steps:
        defaults = step.kind.defaults(step.choices, target)
        off = [name for name in step.kind.switched if not getattr(step.choices, name)]
        names = [name for name in step.kind.detail.model_fields if name not in off]
        lines = [line for name in names for line in _field_lines(step.kind.detail, name, defaults, ())]
        example = [f"# {line}" for line in step.kind.detail_example.splitlines()]
        blocks[step.id] = ["", f"{step.id}:", *_indented([*lines, *example])]
    for profile in recipe.profiles:
        blocks[profile.id] = ["", f"{profile.id}:", *_indented(_section_lines(ProfileDetail, {}, ()))]
    for evaluation in recipe.evaluations:
        blocks[evaluation.id] = ["", f"{evaluation.id}:", *_indented(_evaluation_lines(evaluation))]
    return blocks


def fresh_detail(blocks: Mapping[str, Sequence[str]]) -> str:
    return _HEADER + "".join(f"{line}\n" for block in blocks.values() for line in _indented(block))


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
