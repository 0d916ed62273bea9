"""The settings of graph_prune. Nothing heavy is imported."""

from dataclasses import dataclass
from enum import StrEnum

from np_cli.data.descriptions import ALL_SAMPLES
from np_cli.measure.metrics import Requirement
from np_cli.quantize.graph.settings import QuantizeSettings


class Method(StrEnum):
    NEURONS = "neurons"
    HEADS = "heads"
    CHANNELS = "channels"
    LOW_RANK = "low_rank"
    TOKENS = "tokens"


@dataclass(frozen=True)
class Quantizing:
    """The step that follows, as far as timing and a budget must know it."""

    settings: QuantizeSettings
    num_samples: int = ALL_SAMPLES


@dataclass(frozen=True)
class PruneSettings:
    keep: float | None = None  # the share of the multiply-adds
    budget: tuple[Requirement, ...] = ()
    methods: tuple[Method, ...] = tuple(Method)
    quantizing: Quantizing | None = None
