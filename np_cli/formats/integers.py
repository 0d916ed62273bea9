"""The integer elements. Nothing heavy is imported."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from np_cli.formats.element import Element, divided
from np_cli.formats.format import Format, Granularity, ScaleType

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Integer(Element):
    lowest: int
    highest: int

    def round_(self, values: "Tensor") -> "Tensor":
        return values.round_().clamp_(self.lowest, self.highest)

    def encode(self, levels: "Tensor") -> "Tensor":
        return (levels.short() + self._offset).byte()

    def decode(self, codes: "Tensor") -> "Tensor":
        return self.compact(codes.short() - self._offset)

    def covering_scale(self, above: "Tensor", below: "Tensor") -> "Tensor":
        """The smallest scale that clips nothing. A value may lie half a step above the highest level."""
        return divided(below, -self.lowest).maximum(divided(above, min(self.highest + 0.5, -self.lowest)))

    def is_in_range(self, values: "Tensor") -> "Tensor":
        return super().is_in_range(values.round())

    def spacing(self, values: "Tensor") -> float:
        return 1

    def compact(self, levels: "Tensor") -> "Tensor":
        return levels.char() if self.lowest < 0 else levels.byte()

    @property
    def _offset(self) -> int:
        """Signed levels are coded as unsigned ones, with zero in the middle."""
        return 1 << self.bits - 1 if self.lowest < 0 else 0


INT4 = Integer(4, -8, 7)
INT8 = Integer(8, -127, 127)  # symmetric, so -128 is not used
UINT8 = Integer(8, 0, 255)
WEIGHT_INTEGERS = {4: INT4, 8: INT8}


def int8_activations(granularity: Granularity, *, is_static: bool) -> Format:
    """Symmetric INT8 inputs, as a checkpoint has them. A static scale is saved in the model's own type."""
    return Format(Integer(8, -128, 127), granularity, scale_type=ScaleType.MODEL if is_static else ScaleType.FLOAT32)


@dataclass(frozen=True)
class BoundedPairs(Integer):
    """INT8 in which no two neighbours sum to more than 128.

    x86 kernels without VNNI add `a0*w0 + a1*w1` in 16 bits, and 255 * 128 just fits. The usual cure, 7-bit weights,
    gives up twice as much or more.
    """

    bits: int = INT8.bits
    lowest: int = INT8.lowest
    highest: int = INT8.highest
    run: int | None = None  # pairs start anew after this many columns, where the kernel sees padding
