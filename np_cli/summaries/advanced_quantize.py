"""The summary of advanced_quantize."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from np_cli.summaries.stored import optional


@dataclass(frozen=True)
class LinearRow:
    name: str
    component: str | None
    shape: tuple[int, int]  # outputs and inputs
    precision: str
    reason: str | None  # why it can only stay in float
    weight_snr_db: float | None


@dataclass(frozen=True)
class BlockError:
    name: str
    output_snr_db: float


@dataclass(frozen=True)
class RuleMatch:
    pattern: str
    component: str | None  # where the rule was written; None is the step itself
    matched: Sequence[str]  # a later rule may have taken some of them


@dataclass(frozen=True)
class Note:
    text: str
    layers: Sequence[str]


@dataclass(frozen=True)
class CheckpointCheck:
    """The output check: the result's next-token predictions against the input's."""

    kind: str  # "run" in the target's runtime, "loaded" if transformers also loaded it whole, or else "blockwise"
    inputs: str
    tokens: int
    kld: float
    agreement: float


@dataclass(frozen=True)
class SizeTrial:
    """A file that was made for a budget, and its KLD on the windows that were held back."""

    size_bytes: int
    kld: float
    kld_at_most: float  # the upper end of its 95% interval


@dataclass(frozen=True)
class AdvancedQuantizeSummary:
    algorithm: str
    device: str
    calibration_samples: int
    source_size_bytes: int
    size_bytes: int
    precisions: Mapping[str, int]  # how many layers have each
    modules: Sequence[LinearRow]
    blocks: Sequence[BlockError]
    rules: Sequence[RuleMatch]
    notes: Sequence[Note]
    unused_tensors: Sequence[str]
    proof: CheckpointCheck
    trials: Sequence[SizeTrial] | None = optional()
