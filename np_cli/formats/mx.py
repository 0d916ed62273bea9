"""Microscaling (Rouhani et al., 2023): 32 small floats share a power-of-two scale. Nothing heavy is imported."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from np_cli.formats.floats import E2M1, E2M3, FLOAT32_MANTISSA, SmallFloat
from np_cli.formats.format import Format, Granularity, ScaleType, times_each

if TYPE_CHECKING:
    from torch import Tensor

MX_BLOCK = 32
_LARGEST_BYTE = 254  # of E8M0; 255 is NaN


@dataclass(frozen=True)
class Microscaling(Format):
    element: SmallFloat
    granularity: Granularity = Granularity.GROUP
    group_size: int = MX_BLOCK
    scale_type: ScaleType = ScaleType.E8M0

    def storable(self, scales: "Tensor") -> "Tensor":
        # The smallest scale is a subnormal float32, which would round up to the next.
        return self.unpack_scales(_exponents(scales, mantissa_bits=0).clamp_(0, _LARGEST_BYTE) * (scales > 2.0**-127))

    def pack_scales(self, scales: "Tensor") -> "Tensor":
        return _exponents(scales, mantissa_bits=1).byte()

    def unpack_scales(self, packed: "Tensor") -> "Tensor":
        import torch

        return (packed.int() << FLOAT32_MANTISSA).clamp_(min=1 << FLOAT32_MANTISSA - 1).view(torch.float32)

    def tried_scales(self, weight: "Tensor", present: "Tensor | None" = None) -> "Tensor":
        return self.storable(times_each(self._widest_scales(weight), (1, 2, 0.5)))

    def _covering(self, above: "Tensor", below: "Tensor") -> "Tensor":
        """Gives the largest magnitude the element's highest exponent. That may clip it a little."""
        exponents = _exponents(above.maximum(below), self.element.mantissa_bits)
        return self.unpack_scales((exponents - math.floor(math.log2(self.element.highest))).clamp_(0, _LARGEST_BYTE))


def _exponents(values: "Tensor", mantissa_bits: int) -> "Tensor":
    """The biased exponents of float32 values, after rounding them to so many bits of mantissa."""
    import torch

    half_a_step = 1 << FLOAT32_MANTISSA - mantissa_bits - 1
    return (values.view(torch.int32) + half_a_step) >> FLOAT32_MANTISSA


MXFP4 = Microscaling(E2M1)
MXFP6 = Microscaling(E2M3)
