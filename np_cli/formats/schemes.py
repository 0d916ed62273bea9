"""The vocabulary of quantization. It imports nothing heavy, so that validating a file stays instant."""

from dataclasses import dataclass
from enum import StrEnum


class WeightType(StrEnum):
    INT4 = "INT4"
    INT8 = "INT8"
    FLOAT = "FLOAT"


class ActivationMode(StrEnum):
    STATIC = "A8"  # ranges fixed at calibration
    DYNAMIC = "A8_dynamic"  # ranges found at run time
    FLOAT = "A16"


class Scheme(StrEnum):
    W8_A8 = "W8-A8"
    W8_A8_DYNAMIC = "W8-A8_dynamic"
    W4_A8_DYNAMIC = "W4-A8_dynamic"
    W8_A16 = "W8-A16"
    W4_A16 = "W4-A16"

    @property
    def bits(self) -> int:
        return int(self.value[1])

    @property
    def activations(self) -> ActivationMode:
        return ActivationMode(self.value[3:])

    def with_weights(self, dtype: WeightType) -> "Scheme":
        """The nearest scheme with these integer weights."""
        if dtype is WeightType.INT4:  # there is no static INT4 kernel
            return Scheme.W4_A16 if self.activations is ActivationMode.FLOAT else Scheme.W4_A8_DYNAMIC
        return Scheme(f"W8-{self.activations}")


class CalibrationMethod(StrEnum):
    MINMAX = "MINMAX"
    HISTOGRAM = "HISTOGRAM"
    MOVING_AVERAGE_MINMAX = "MOVING_AVERAGE_MINMAX"
    PERCENTILE = "PERCENTILE"


GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class RangeMethod:
    """How the range of some values is chosen."""

    method: CalibrationMethod
    percentile: float = 99.99  # read by PERCENTILE alone

    def __str__(self) -> str:
        return f"{self.method} {self.percentile:g}" if self.method is CalibrationMethod.PERCENTILE else self.method


MINMAX = RangeMethod(CalibrationMethod.MINMAX)
