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


def stage_label(stage: str) -> str:
    """An evaluation's `stage`, in the words that users read."""
    return "partitions" if stage == "walk" else stage
