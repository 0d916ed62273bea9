"""What the FFN quantizer is asked to do. Nothing heavy is imported."""

from dataclasses import dataclass
from enum import StrEnum

from np_cli.machine.instruction_set import InstructionSet
from np_cli.quantize.graph.settings import RuleKind


class FfnPrecision(StrEnum):
    """In rising order of width."""

    INT8 = "int8"
    BF16 = "bf16"
    FP32 = "fp32"


class Residual(StrEnum):
    AUTO = "auto"
    BF16 = "bf16"
    INT16 = "int16"
    FP32 = "fp32"
    KEEP = "keep"


class ExternalData(StrEnum):
    AUTO = "auto"
    ON = "on"
    OFF = "off"


@dataclass(frozen=True)
class LayerRule:
    kind: RuleKind
    pattern: str
    precision: FfnPrecision


@dataclass(frozen=True)
class FfnSettings:
    precision: FfnPrecision = FfnPrecision.INT8
    layer_filter: str | None = None
    list_only: bool = False
    activations: bool | None = None  # None: if there are real samples
    residual: Residual = Residual.AUTO
    residual_filter: str | None = None
    external_data: ExternalData = ExternalData.AUTO
    instruction_set: InstructionSet | None = None  # of the machine that will run the model; by default any
    rules: tuple[LayerRule, ...] = ()  # the last match wins
