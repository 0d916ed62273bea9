"""NVFP4: 16 small floats share an E4M3 scale, and all of a tensor's scales share a unit. Nothing heavy is imported.

The scales are [..., outputs, groups, 2]: a step, and the unit that it is an E4M3 multiple of. np's units are powers of
two, so that a dequantized weight is exact in bfloat16, and a runtime may multiply by a unit or divide by its inverse.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from np_cli.formats.element import divided
from np_cli.formats.floats import E2M1, E4M3, SmallFloat
from np_cli.formats.format import Format, Granularity, ScaleType, times_each
from np_cli.formats.schemes import MINMAX, RangeMethod

if TYPE_CHECKING:
    from torch import Tensor

_SMALLEST_MULTIPLE = 2.0**-9
_WIDEST = 2.05  # of the steps that are tried, over the covering one; at 2 the largest weight has the level 3
_TRIED = 16


@dataclass(frozen=True)
class _Multiples(Format):
    """The scales of a tensor whose unit is 1."""

    def storable(self, scales: "Tensor") -> "Tensor":
        return E4M3.round_(scales.clone()).clamp_(min=_SMALLEST_MULTIPLE)

    def tried_scales(self, weight: "Tensor", present: "Tensor | None" = None) -> "Tensor":
        factors = [_WIDEST * 0.94**number for number in range(_TRIED)]
        return self.storable(times_each(self._widest_scales(weight), factors))


@dataclass(frozen=True)
class NvFp4(Format):
    element: SmallFloat = E2M1
    granularity: Granularity = Granularity.GROUP
    group_size: int = 16
    scale_type: ScaleType = ScaleType.E4M3

    @property
    def has_tensor_scale(self) -> bool:
        return True

    @property
    def _multiples(self) -> Format:
        return _Multiples(self.element, self.granularity, self.group_size)

    def steps(self, scales: "Tensor") -> "Tensor":
        return scales[..., 0]

    def rescaled(self, scales: "Tensor", factors: "Tensor | float") -> "Tensor":
        step, unit = scales.unbind(-1)
        return scales_of(self._multiples.storable(step * factors / unit), unit)

    def storable(self, scales: "Tensor") -> "Tensor":
        return self.rescaled(scales, 1)

    def pack_scales(self, scales: "Tensor") -> "Tensor":
        """Files hold the multiples and the unit apart, so the writer converts them."""
        return scales

    def scale_for(self, amax: "Tensor") -> "Tensor":
        """The unit of a tensor with magnitudes up to this."""
        needed = divided(amax, self.element.highest * E4M3.highest)
        return needed.clamp(min=2.0**-60).log2().ceil().exp2()

    def rounded_inputs(self, inputs: "Tensor", scale: "Tensor | None" = None) -> "Tensor":
        """`scale` is the unit. The groups' own scales are always found at run time."""
        unit = self.scale_for(inputs.abs().max().float()) if scale is None else scale
        return self._multiples.rounded_inputs(inputs.float() / unit).mul_(unit).to(inputs.dtype)

    def scales(
        self,
        weight: "Tensor",
        method: RangeMethod = MINMAX,
        importance: "Tensor | None" = None,
        peak: "Tensor | None" = None,
    ) -> "Tensor":
        unit = self.scale_for(_WIDEST * (weight.abs().max() if peak is None else peak))
        return scales_of(self._multiples.scales(weight / unit, method, importance), unit)

    def tried_scales(self, weight: "Tensor", present: "Tensor | None" = None) -> "Tensor":
        unit = (self.scales(weight) if present is None else present)[..., :1, 1]
        return scales_of(self._multiples.tried_scales(weight / unit), unit)


def scales_of(multiples: "Tensor", unit: "Tensor") -> "Tensor":
    import torch

    return torch.stack([multiples * unit, unit.expand_as(multiples)], dim=-1)


NVFP4 = NvFp4()
