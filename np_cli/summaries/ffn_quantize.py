"""The summaries of ffn_quantize: of a conversion, and of `list_only`."""

from collections.abc import Sequence
from dataclasses import dataclass

from np_cli.summaries.graph_quantize import LayerRow, OutputCheck
from np_cli.summaries.stored import optional


@dataclass(frozen=True)
class ResidualRow:
    name: str
    largest: float | None  # magnitude, measured or recorded
    carry: str | None  # the precision of each branch that it has
    norm: str | None


@dataclass(frozen=True)
class FfnSummary:
    ffns: dict[str, int]  # how many of those chosen have each precision
    converted: int  # the others had it already
    inputs: dict[str, int]  # the same for the activations that enter them
    residual_adds: list[ResidualRow]
    without_bias: int
    excluded_products: int  # matmuls of two activations
    rules: dict[str, list[str]]  # the FFNs that each rule matched
    calibration_samples: int
    instruction_set: str
    external_data: bool
    check: OutputCheck | None
    layers: Sequence[LayerRow] | None = optional()  # the step measures them, and `np ffn quantize` does not


@dataclass(frozen=True)
class FfnRow:
    name: str
    node: str | None
    module_id: int | None
    weight: str | None
    bias: str | None
    shape: tuple[int, int]  # inputs, outputs
    activation: str | None
    precision: str
    block: str


@dataclass(frozen=True)
class FfnBlockRow:
    name: str
    type: str
    ffns: list[str]


@dataclass(frozen=True)
class FfnListing:
    ffns: list[FfnRow]
    blocks: list[FfnBlockRow]
    without_bias: list[str]
    excluded_products: int  # matmuls of two activations
    other_products: int  # matmuls whose constant is not a 2-D weight
    residual_adds: list[str]
