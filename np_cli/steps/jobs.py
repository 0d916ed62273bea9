"""What an adapter is given and gives back. A job's fields are all that its result may depend on: they are its key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Generic, TypeVar

from np_cli.data.descriptions import DataSource
from np_cli.engines.graph.handlers.catalog import PROGRAM_HANDLERS
from np_cli.engines.graph.quantize.settings import DamageMetric, QuantizeSettings
from np_cli.engines.measure.metrics import Metric
from np_cli.engines.models.source import ModelSource
from np_cli.progress import Progress

SEED = 0

Settings = TypeVar("Settings")


class Part(StrEnum):
    WHOLE = "whole"
    CALIBRATION = "calibration"  # of a set that is split in two
    EVALUATION = "evaluation"


class Labels(StrEnum):
    UNUSED = "unused"
    WELCOME = "welcome"  # the default metrics use them if they suit the model
    NEEDED = "needed"


@dataclass(frozen=True)
class Data:
    source: DataSource
    part: Part = Part.WHOLE
    batch_size: int = 1


@dataclass(frozen=True)
class CheckJob:
    model: ModelSource
    calibration: Data | None
    evaluation: Data | None
    labels: Labels  # of the evaluation set
    calibration_labels: Labels = Labels.UNUSED


@dataclass(frozen=True)
class PrepareJob:
    model: ModelSource
    device: str
    program_handlers: tuple[str, ...] = PROGRAM_HANDLERS  # they act during a PyTorch model's export


@dataclass(frozen=True)
class StepJob(Generic[Settings]):
    input_model: Path  # a model folder
    settings: Settings
    data: Data | None
    num_samples: int
    device: str
    machine: str | None = None  # for a step whose result depends on timing


@dataclass(frozen=True)
class ModulesJob:
    input_model: Path
    settings: QuantizeSettings
    search_result: Mapping[str, str] | None  # each module's precision, once automatic mixed precision has run


@dataclass(frozen=True)
class SensitivityJob:
    step: StepJob[QuantizeSettings]
    metric: DamageMetric
    samples: int


@dataclass(frozen=True)
class Timing:
    model: Path
    num_executions: int
    timeout: float


@dataclass(frozen=True)
class ProfileJob:
    entries: tuple[Timing, ...]
    data: Data | None
    device: str
    machine: str  # timings hold for one machine and thread count alone


@dataclass(frozen=True)
class Pair:
    source: Path
    target: Path
    metrics: tuple[Metric, ...]
    with_defaults: bool  # also those that suit the task and the labels


@dataclass(frozen=True)
class EvaluateJob:
    entries: tuple[Pair, ...]
    data: Data | None
    labels: Labels
    device: str


@dataclass(frozen=True)
class Context:
    output: Path  # an empty folder; what is left in it is stored
    progress: Progress
    trust_code: bool


@dataclass(frozen=True)
class Outcome:
    summary: Mapping[str, Any] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    highlights: Sequence[str] = ()  # the summary's main points, for the terminal
    unmet: Sequence[str] = ()  # how the result misses the step's budget
