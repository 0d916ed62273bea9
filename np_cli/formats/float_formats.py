"""The small floating-point formats of the Open Compute Project. Nothing heavy is imported."""

import math
from dataclasses import dataclass

MX_BLOCK = 32  # the values that share one E8M0 scale
E8M0_BIAS = 127


@dataclass(frozen=True)
class FloatFormat:
    exponent_bits: int
    mantissa_bits: int
    largest: float

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def largest_exponent(self) -> int:
        return math.floor(math.log2(self.largest))


E4M3 = FloatFormat(4, 3, 448.0)
E2M1 = FloatFormat(2, 1, 6.0)
E2M3 = FloatFormat(2, 3, 7.5)
