"""The small floating-point elements of the Open Compute Project, and the FP8 formats. Nothing heavy is imported.

The arithmetic gives the same bits on every device.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from np_cli.formats.element import Element, divided
from np_cli.formats.format import Format, Granularity

if TYPE_CHECKING:
    from torch import Tensor

FLOAT32_MANTISSA = 23
FP8_BLOCK = 128


@dataclass(frozen=True)
class SmallFloat(Element):
    mantissa_bits: int

    smallest_scale = 2.0**-126

    def spacing(self, values: "Tensor") -> "Tensor":
        """One unit in the last place: the power of two below each value, divided by 2 ** mantissa_bits."""
        import torch

        exponent_bits = self.bits - 1 - self.mantissa_bits
        smallest_normal = 2.0 ** (2 - 2 ** (exponent_bits - 1))
        powers = (values.view(torch.int32) & 0xFF << FLOAT32_MANTISSA).view(torch.float32)
        return powers.clamp_(min=smallest_normal).mul_(2.0**-self.mantissa_bits)

    def round_(self, values: "Tensor") -> "Tensor":
        """Ties go to the even code."""
        spacing = self.spacing(values.clamp_(self.lowest, self.highest))
        return values.div_(spacing).round_().mul_(spacing)

    def covering_scale(self, above: "Tensor", below: "Tensor") -> "Tensor":
        return divided(above.maximum(below).abs_(), self.highest)

    def compact(self, levels: "Tensor") -> "Tensor":
        return levels.bfloat16()

    def encode(self, levels: "Tensor") -> "Tensor":
        import torch

        if self == E4M3:
            return levels.to(torch.float8_e4m3fn).view(torch.uint8)
        # With two exponent bits, codes count evenly up to 2, half as fast up to 4, and half as fast again beyond.
        magnitude = levels.abs()
        steps = magnitude.minimum(magnitude / 2 + 1).minimum(magnitude / 4 + 2)
        return steps.mul_(1 << self.mantissa_bits).byte() | levels.signbit().byte() << self.bits - 1

    def decode(self, codes: "Tensor") -> "Tensor":
        import torch

        if self == E4M3:
            return codes.view(torch.float8_e4m3fn).float()
        sign = 1 << self.bits - 1
        steps = (codes & sign - 1).float() / (1 << self.mantissa_bits)
        magnitude = steps.maximum((steps - 1) * 2).maximum((steps - 2) * 4)
        return magnitude.where(codes < sign, -magnitude)


E4M3 = SmallFloat(8, -448.0, 448.0, mantissa_bits=3)
E2M3 = SmallFloat(6, -7.5, 7.5, mantissa_bits=3)
E2M1 = SmallFloat(4, -6.0, 6.0, mantissa_bits=1)

FP8_TENSOR = Format(E4M3, Granularity.TENSOR)
FP8_CHANNEL = Format(E4M3, Granularity.CHANNEL)
FP8_TOKEN = Format(E4M3, Granularity.TOKEN)
FP8_BLOCKS = Format(E4M3, Granularity.BLOCK, FP8_BLOCK)  # for activations, 128 values of one token
