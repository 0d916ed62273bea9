"""The outline of run.yaml and run.detail.yaml: which steps and blocks they hold, and where."""

import re
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from np_cli.config.declaration import FORMAT_VERSION, OneOf, Section, Settings, Version
from np_cli.config.document import Document, Place
from np_cli.config.problems import Problems, suggest
from np_cli.config.steps import STEP_KINDS
from np_cli.config.values import Bytes, Device, Seconds

RUN_FILE = "run.yaml"
DETAIL_FILE = "run.detail.yaml"
PROJECT_FILE = "project.yaml"
INDEXED = re.compile(r"(\w+)\[([0-9]{1,9})\]")


class Cost(StrEnum):
    LATENCY = "latency"
    SIZE = "size"


class Winner(Settings):
    shorthand = "by"

    by: Annotated[Cost, OneOf(Cost, "cost")] = Field(
        default=Cost.LATENCY, description="Of the trials that meet their requirements, the one with the least wins."
    )
    max_size: Bytes | None = Field(default=None, description="A larger trial cannot win. Write it like 90 MB.")
    time_limit: Seconds | None = Field(
        default=None, description="After this long, such as 15m, the winner is chosen among the trials so far."
    )
    samples: PositiveInt = Field(
        default=256, description="At most so many samples choose the winner, and as many others confirm it."
    )


class RunFile(Section):
    hints = dict.fromkeys(("model", "calibration", "evaluation", "target"), f"It belongs in {PROJECT_FILE}.") | {
        "detail": f"It belongs in {DETAIL_FILE}.",
        "batch_size": f"It belongs in {DETAIL_FILE}, under `detail`.",
        "gpu_device": f"It belongs in {PROJECT_FILE}, or in {DETAIL_FILE} under `detail`.",
        "require": "Indent it into an `evaluate` entry.",
    }

    version: Version = Field(default=FORMAT_VERSION, description="The format of this file.")
    steps: list[Any] = Field(description="The steps, in order, such as `- graph_optimize:`; `[]` for none.")
    profile: list[Any] = Field(default=[], description="The models whose latency, size and memory are measured.")
    evaluate: list[Any] = Field(default=[], description="The comparisons between models.")
    sweep: dict[str, list[Any]] = Field(
        default={}, description="Settings, by their `--set` paths, with the values to try. Each combination is a trial."
    )
    winner: Winner | None = Field(
        default=None, description="Has the sweep name its best trial, and pass over those that cannot win."
    )


class DetailFile(Section):
    version: Version = Field(default=FORMAT_VERSION, description="The format of this file.")
    detail: dict[str, Any] = Field(default={}, description="Every setting goes under this key.")


class GlobalDetail(Settings):
    hints = dict.fromkeys(("shape", "shapes"), f"Shapes belong to the model, in {PROJECT_FILE}.")

    batch_size: PositiveInt = Field(
        default=1,
        description="Samples run together when quantizing and evaluating. With 1, a fixed batch axis keeps its size.",
    )
    gpu_device: Device | None = Field(
        default=None, description="Where models run; it overrides the project's.", examples=["auto", "cpu", "cuda:0"]
    )


@dataclass(frozen=True)
class StepEntry:
    name: str
    id: str
    body: Place


def outline_steps(run: Document, problems: Problems) -> list[StepEntry]:
    """The steps that are known by name. Each body is left in the document as one mapping."""
    entries, uses = [], Counter[str]()
    for item in run.at("steps").items():
        with problems.collecting():
            name = _step_name(item)
            entries.append(StepEntry(name, f"{name}[{uses[name]}]", item.at(name)))
            uses[name] += 1
            merge_items(item.at(name))
    return entries


def _step_name(item: Place) -> str:
    entry = {item.value: None} if isinstance(item.value, str) else item.value
    if not isinstance(entry, dict) or len(entry) != 1:
        fix = "Start each step with its own `-`, and indent its settings further than its name."
        raise item.error("Each item of `steps` names one step.", fix)
    [(written, body)] = entry.items()
    if (name := written.lower()) not in STEP_KINDS:
        long_names = {kind.short_name: kind.name for kind in STEP_KINDS.values()}
        raise item.error(f"There is no step `{written}`.", suggest(long_names.get(name, name), STEP_KINDS))
    item.replace({name: body})
    item.document.move_places(item.at(written).key, item.at(name).key)
    return name


def merge_items(body: Place) -> None:
    """Makes one mapping of a list of `- key: value`."""
    merged = {}
    for part in body.items():
        if not isinstance(part.value, dict):
            raise part.error("A step's setting is `key: value`.", "Add the key, with a space after its colon.")
        for key, value in part.value.items():
            if key in merged:
                raise part.error(f"The key `{key}` is repeated.", "Keep one of the two.")
            merged[key] = value
        body.document.move_places(part.key, body.key)
    if isinstance(body.value, list):
        body.replace(merged)
