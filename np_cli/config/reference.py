"""The settings reference and the JSON Schemas. `python -m np_cli.config.reference` writes them, in a checkout."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic.json_schema import models_json_schema

from np_cli.config.declaration import Section, bare_type, choices_of, section_type, spell
from np_cli.config.measures import INPUT_MODEL, OUTPUT_MODEL, EvaluateDetail, EvaluateEntry, ProfileDetail, ProfileEntry
from np_cli.config.project import DatasetEntry, DatasetRegistration, ModelEntry, ModelRegistration, ProjectFile
from np_cli.config.resources import SCHEMAS
from np_cli.config.run_files import DetailFile, GlobalDetail, RunFile
from np_cli.config.steps import STEP_KINDS

_MOST_CHOICES = 15
_INTRODUCTION = """\
# Settings

<!-- Generated from the declarations in np_cli/config/ by `python -m np_cli.config.reference`. Do not edit. -->

This page lists every key of np's YAML files. [Experiments](experiments.md) says how the files work together.

Enumerated values ignore letter case. Where no default is given, it depends on the model, the scheme or the machine, and
`np experiments detail` shows it.
"""


Schema = dict[str, Any]

BLOCKS: Mapping[str, type[Section]] = {
    **{name: kind.detail for name, kind in STEP_KINDS.items()},
    "profile": ProfileDetail,
    "evaluate": EvaluateDetail,
}


def json_schemas() -> dict[str, Schema]:
    """Each schema, by its file's name."""
    return {
        "project.schema.json": _schema(ProjectFile),
        "model.schema.json": _schema(ModelRegistration),
        "dataset.schema.json": _schema(DatasetRegistration),
        "run.schema.json": _run_schema(),
        "run.detail.schema.json": _detail_schema(),
    }


def _schema(root: type[Section], *parts: type[Section]) -> Schema:
    _, schema = models_json_schema([(section, "validation") for section in (root, *parts)])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema["$defs"].pop(root.__name__), **schema}


def _reference(section: type[Section]) -> Schema:
    return {"$ref": f"#/$defs/{section.__name__}"}


def _run_schema() -> Schema:
    schema = _schema(RunFile, ProfileEntry, EvaluateEntry, *(kind.choices for kind in STEP_KINDS.values()))
    bodies = {
        name: {
            "description": kind.about,
            "anyOf": [_reference(kind.choices), {"type": "array", "items": _reference(kind.choices)}],
        }
        for name, kind in STEP_KINDS.items()
    }
    step = {"type": "object", "properties": bodies, "additionalProperties": False, "maxProperties": 1}
    schema["properties"]["steps"]["items"] = {"anyOf": [{"enum": list(STEP_KINDS)}, step]}
    checkpoints = {"enum": [INPUT_MODEL, *map(str.upper, STEP_KINDS), OUTPUT_MODEL]}  # for editors to offer
    for key, entry in (("profile", ProfileEntry), ("evaluate", EvaluateEntry)):
        schema["properties"][key]["anyOf"][0]["items"] = {"anyOf": [checkpoints, _reference(entry)]}
    return schema


def _detail_schema() -> Schema:
    schema = _schema(DetailFile, GlobalDetail, *BLOCKS.values())
    detail = schema["$defs"].pop(GlobalDetail.__name__)
    detail["properties"] |= {f"{name}[0]": _reference(block) for name, block in BLOCKS.items()}
    detail["patternProperties"] = {rf"^{name}\[\d+\]$": _reference(block) for name, block in BLOCKS.items()}
    schema["properties"]["detail"] = detail
    return schema


def generated_files() -> dict[Path, str]:
    schemas = {SCHEMAS / name: json.dumps(schema, indent=2) + "\n" for name, schema in json_schemas().items()}
    return schemas | {SCHEMAS.parent / "docs/reference/settings.md": _page()}


def _page() -> str:
    parts = [
        _INTRODUCTION,
        _table("## project.yaml", ProjectFile),
        _table("### A model\n\nUnder `model`, or as a file for `np models register`.", ModelEntry),
        _table("### A data set\n\nUnder `calibration` or `evaluation`, or for `np datasets register`.", DatasetEntry),
        _table("## run.yaml", RunFile),
        *(_table(f"### {name}\n\n{kind.about}", kind.choices) for name, kind in STEP_KINDS.items()),
        _table("### A profile entry", ProfileEntry),
        _table("### An evaluate entry", EvaluateEntry),
        _table("## run.detail.yaml\n\nEvery key goes under `detail`. Any value may be `default`.", GlobalDetail),
        *(_detail_table(name, block) for name, block in BLOCKS.items()),
    ]
    return "\n".join(parts)


def _detail_table(name: str, block: type[Section]) -> str:
    """A step's keys that may stand in either file are listed once, under run.yaml."""
    heading = f"### {name}[N]"
    repeated = _shared_keys(block, STEP_KINDS[name].choices) if name in STEP_KINDS else []
    if repeated:
        heading += f"\n\nThis block also takes [the step's keys in run.yaml](#{name})."
    return _table(heading, block, repeated)


def _shared_keys(section: type[Section], other: type[Section]) -> list[str]:
    """The keys that mean the same in both sections."""
    theirs = {(name, field.description) for name, field in other.model_fields.items()}
    return [name for name, field in section.model_fields.items() if (name, field.description) in theirs]


def _table(heading: str, section: type[Section], omitted: Collection[str] = ()) -> str:
    rows = list(_rows(section, "", {}, omitted))
    header = ["", "| Key | Default | Choices | Meaning |", "|---|---|---|---|"] if rows else []
    return "\n".join([heading, *header, *rows, ""])


def _rows(
    section: type[Section], prefix: str, seen: dict[type[Section], str], omitted: Collection[str]
) -> Iterator[str]:
    for name, field in section.model_fields.items():
        if name in omitted:
            continue
        key, annotation = prefix + name, field.annotation
        while get_origin(bare := bare_type(annotation)) in (list, dict):
            annotation, key = get_args(bare)[-1], key + (".*" if get_origin(bare) is dict else "")
        inner = section_type(annotation)
        is_repeat = inner in seen and key.endswith("*")
        inherited = _shared_keys(inner, section) if inner and name == "components" else []
        if field.description or inner is None:
            choices = choices_of(section, name)
            listed = ", ".join(choices) if len(choices) <= _MOST_CHOICES else "see the generated detail file"
            plain = isinstance(field.default, str | int | float)
            default = "required" if field.is_required() else f"`{spell(field.default)}`" if plain else ""
            like = f" Each takes the keys of `{seen[inner]}`." if inner and is_repeat else ""
            if inherited:
                like = f" Each takes {', '.join(f'`{each}`' for each in inherited)}, as above."
            yield f"| `{prefix}{name}` | {default} | {listed} | {field.description}{like} |"
        if inner and inner not in (ModelEntry, DatasetEntry) and not is_repeat:
            seen[inner] = key
            yield from _rows(inner, f"{key}.", seen, inherited)


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")
