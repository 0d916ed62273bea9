"""The one description of a number format. Nothing heavy is imported."""

from dataclasses import dataclass
from enum import StrEnum


class Granularity(StrEnum):
    """Which values share a scale."""

    TENSOR = "TENSOR"
    CHANNEL = "CHANNEL"  # the weights of one output channel
    GROUP = "GROUP"  # `group_size` neighbours in a row
    TOKEN = "TOKEN"  # the activations of one token


WEIGHT_GRANULARITIES = (Granularity.TENSOR, Granularity.CHANNEL, Granularity.GROUP)
ACTIVATION_GRANULARITIES = (Granularity.TENSOR, Granularity.TOKEN)


class ScaleType(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


@dataclass(frozen=True)
class Element:
    """The values that one number can take, before its scale."""

    bits: int
    lowest: float
    highest: float


@dataclass(frozen=True)
class Format:
    element: Element
    granularity: Granularity
    group_size: int | None = None  # with GROUP alone
    scale_type: ScaleType = ScaleType.FLOAT32
    signed_scales: bool = False  # a scale may be negative, so that the largest weight gets the extra negative level
    has_zero_point: bool = False

    @property
    def bits(self) -> int:
        return self.element.bits
