"""What an adapter is given and gives back. A job's fields are all that its result may depend on: they are its key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Generic, TypeVar

from np_cli.data.descriptions import DataSource
from np_cli.measure.harness.files import LmTask
from np_cli.measure.metrics import Metric
from np_cli.models.source import ModelSource
from np_cli.optimize.handlers.catalog import PROGRAM_HANDLERS
from np_cli.progress import Progress
from np_cli.prune.settings import PruneSettings
from np_cli.quantize.graph.settings import ErrorMetric, QuantizeSettings
from np_cli.targets.table import DEFAULT_TARGET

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
class Fold:
    """One half of the evaluation samples. The first chooses a sweep's winner, and the second confirms it."""

    index: int | None  # None is both
    most_samples: int


@dataclass(frozen=True)
class Data:
    source: DataSource
    part: Part = Part.WHOLE
    batch_size: int = 1
    is_halved: bool = False  # a set of samples that is split gives calibration a half, and not a quarter
    fold: Fold | None = None


@dataclass(frozen=True)
class Mixed:
    """What a search made of a checkpoint: its folder holds the chosen mix, and perhaps an export."""

    model: Path | ModelSource
    folder: Path


ModelInput = Path | ModelSource | Mixed
"""An earlier task's folder, or the user's own checkpoint, which is too large to copy into the store."""


@dataclass(frozen=True)
class CheckJob:
    model: ModelSource
    calibration: Data | None
    evaluation: Data | None
    labels: Labels  # of the evaluation set
    calibration_labels: Labels = Labels.UNUSED
    tasks: tuple[LmTask, ...] = ()
    tokens_needed: int = 0  # the most that a measurement asks a language model to read at once


@dataclass(frozen=True)
class PrepareJob:
    model: ModelSource
    device: str
    program_handlers: tuple[str, ...] = PROGRAM_HANDLERS  # they act during a PyTorch model's export
    target: str = DEFAULT_TARGET


@dataclass(frozen=True)
class CaptureJob:
    """From a PyTorch model to a program, for a target that lowers programs."""

    model: ModelSource
    program_handlers: tuple[str, ...]
    batch_size: int  # the program must take it
    target: str = DEFAULT_TARGET


@dataclass(frozen=True)
class LowerJob:
    program: Path  # a CaptureJob's folder
    target: str = DEFAULT_TARGET


@dataclass(frozen=True)
class ConvertJob:
    """From a folder of ONNX graphs to the runtime's own files."""

    model: Path
    data: Data | None
    target: str


@dataclass(frozen=True)
class ExportJob:
    """From a checkpoint, float or quantized, to the graphs that hold the same numbers."""

    model: Path | ModelSource
    source: ModelSource  # what the user says of the model: its task, shapes and preprocessing
    device: str
    program_handlers: tuple[str, ...] = PROGRAM_HANDLERS
    target: str = DEFAULT_TARGET


@dataclass(frozen=True)
class CheckpointJob(Generic[Settings]):
    model: Path | ModelSource
    settings: Settings
    data: Data | None
    num_samples: int
    device: str
    devices: tuple[str, ...] = ()  # all of them, if `gpu_device` is a list
    datasets: Mapping[str, DataSource] = field(default_factory=dict)  # those that the step's own keys name


@dataclass(frozen=True)
class StepJob(Generic[Settings]):
    input_model: Path  # a model folder
    settings: Settings
    data: Data | None
    num_samples: int
    device: str
    machine: str | None = None  # for a step whose result depends on timing
    target: str = DEFAULT_TARGET


@dataclass(frozen=True)
class LadderJob:
    """Pruning to several shares, from one fit."""

    step: StepJob[PruneSettings]
    shares: tuple[float, ...]


@dataclass(frozen=True)
class RungJob:
    step: StepJob[PruneSettings]
    ladder: Path  # a LadderJob's folder
    share: float


@dataclass(frozen=True)
class NoJob:
    """Of a step that is left out."""


@dataclass(frozen=True)
class ModulesJob:
    input_model: Path
    settings: QuantizeSettings
    search_result: Mapping[str, str] | None  # each module's precision, once automatic mixed precision has run
    target: str = DEFAULT_TARGET


@dataclass(frozen=True)
class SensitivityJob:
    step: StepJob[QuantizeSettings]
    metric: ErrorMetric
    samples: int


@dataclass(frozen=True)
class Timing:
    model: ModelInput
    num_executions: int
    timeout: float
    prompt_tokens: int | None = None
    new_tokens: int | None = None


@dataclass(frozen=True)
class ProfileJob:
    entries: tuple[Timing, ...]
    data: Data | None
    device: str
    machine: str  # timings hold for one machine and thread count alone


@dataclass(frozen=True)
class Pair:
    source: ModelInput
    target: ModelInput
    metrics: tuple[Metric, ...]
    with_defaults: bool  # also those that suit the task and the labels
    tasks: tuple[LmTask, ...] = ()
    sequence_length: int | None = None
    num_samples: int | None = None

    def metrics_with(self, defaults: Sequence[Metric]) -> tuple[Metric, ...]:
        return tuple(dict.fromkeys((*(defaults if self.with_defaults else ()), *self.metrics)))


@dataclass(frozen=True)
class EvaluateJob:
    entries: tuple[Pair, ...]
    data: Data | None
    labels: Labels
    device: str
    batch_size: int = 1  # the data's too, but an lm-eval task needs no data
    calibration: Data | None = None  # what the steps saw, which may explain a ruined result


@dataclass(frozen=True)
class GenerateJob:
    models: tuple[ModelInput, ...]
    prompt: str
    max_tokens: int
    chat: bool
    device: str


@dataclass(frozen=True)
class Context:
    output: Path  # an empty folder; what is left in it is stored
    progress: Progress
    trust_code: bool
    resume: Path  # outlives a crash or a failure, so that the next attempt can go on from there


@dataclass(frozen=True)
class Outcome:
    summary: Mapping[str, Any] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    highlights: Sequence[str] = ()  # the summary's main points, for the terminal
    unmet: Sequence[str] = ()  # how the result misses the step's budget
    ruined: Sequence[str] = ()  # how the output check, on real samples, misses the default requirement
