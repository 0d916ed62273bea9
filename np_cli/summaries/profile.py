"""The parts of a profile, which measuring fills and the report reads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Latency:
    median: float
    mean: float
    p90: float


@dataclass(frozen=True)
class ComponentProfile:
    latency_ms: Latency  # of all its runs in one execution of the pipeline
    size_bytes: int
    runs: int
