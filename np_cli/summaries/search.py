"""The summary of mixed_precision_search, which is also in search.json."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from np_cli.summaries.roofline import Costs, Serving
from np_cli.summaries.stored import optional


@dataclass(frozen=True)
class Baseline(Costs):
    value: float
    samples: int


@dataclass(frozen=True)
class SearchCandidate(Costs):
    modes: Mapping[str, str]  # by partition


@dataclass(frozen=True)
class EvaluatedMix(SearchCandidate):
    stage: str
    label: str
    value: float
    baseline_value: float  # on the same samples
    drop: float
    drop_interval: tuple[float, float]  # 95%
    samples: int
    passed: bool
    is_certain: bool
    stopped_early: bool
    overrides: Mapping[str, str] | None = optional()  # by group; only the best mix has them


@dataclass(frozen=True)
class Deployment:
    """What the search assumed of the server, which the command that serves an export must repeat."""

    architecture: str | None = None  # the GPU's
    vllm_version: str | None = None
    tensor_parallel_size: int = 1
    batch: int = 1
    gpu_memory_utilization: float | None = None  # if it was stated
    limits_length: bool = False  # the cache cannot hold one request of the model's full length
    trust_code: bool = False
    arguments: Sequence[str] = ()  # the user's own flags


@dataclass(frozen=True)
class Speed:
    batch: int
    decode_tokens_per_second: float
    time_to_first_token_ms: float


@dataclass(frozen=True)
class MeasuredSpeed(Speed):
    estimate: Speed  # the Roofline's, for the same batch and lengths


@dataclass(frozen=True)
class Measurement:
    """In a fresh engine, which was started as the export is served."""

    device: str
    prompt_tokens: int  # before the first token
    context_tokens: int  # while decoding
    baseline: MeasuredSpeed | None  # None if it does not start there
    best: MeasuredSpeed


@dataclass(frozen=True)
class SearchSummary:
    engine: str
    hardware: str
    roofline: Serving
    metric: str
    max_drop: float
    drop_is_relative: bool
    baseline: Baseline
    candidates: Sequence[SearchCandidate]  # fastest first
    evaluations: Sequence[EvaluatedMix]  # in the order in which they were made
    best: EvaluatedMix | None
    algorithm: str | None = optional()  # that rounded the weights
    deployment: Deployment | None = optional()
    measured: Measurement | None = optional()


def stage_label(stage: str) -> str:
    """An evaluation's `stage`, in the words that users read."""
    return "partitions" if stage == "walk" else stage
