"""The JSON Schemas of the YAML files, made from their declarations."""

from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import models_json_schema

from np_cli.config.declaration import Section
from np_cli.config.measures import INPUT_MODEL, OUTPUT_MODEL, EvaluateDetail, EvaluateEntry, ProfileDetail, ProfileEntry
from np_cli.config.project import DatasetRegistration, ModelRegistration, ProjectFile
from np_cli.config.run_files import DetailFile, GlobalDetail, RunFile
from np_cli.config.steps import STEP_KINDS

Schema = dict[str, Any]

BLOCKS: Mapping[str, type[Section]] = {
    **{name: kind.detail for name, kind in STEP_KINDS.items()},
    "profile": ProfileDetail,
    "evaluate": EvaluateDetail,
}


def json_schemas() -> dict[str, Schema]:
    """By file name."""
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
