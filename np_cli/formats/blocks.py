"""Formats whose groups may have offsets, and whose scales may be quantized themselves. Nothing heavy is imported.

A weight is its level times its group's step, plus its group's offset. With `multiples`, the steps of a block of 256
weights are small integers times one float16 unit, and so are its offsets.

The scales are [..., outputs, groups, 4]: a step, an offset, and the units of the two. A group keeps its units when it
is `rescaled` or `shifted`, so an algorithm can change one group at a time.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from np_cli.formats.element import divided
from np_cli.formats.format import Format, Granularity, ScaleType, least
from np_cli.formats.integers import Integer

if TYPE_CHECKING:
    from torch import Tensor

BLOCK = 256
_TRIED_STEPS = 12
_HALF_A_SUBNORMAL = 2.0**-25  # of float16


@dataclass(frozen=True)
class BlockFormat(Format):
    granularity: Granularity = Granularity.GROUP
    group_size: int = 32
    scale_type: ScaleType = ScaleType.FLOAT16
    has_offsets: bool = False
    multiples: Integer | None = None
    name: str = ""

    @property
    def row_multiple(self) -> int:
        return BLOCK if self.multiples else self.group_size

    @property
    def _centre(self) -> float:
        return self.element.highest / 2 if self.has_offsets else 0.0

    def centres(self, scales: "Tensor") -> "Tensor":
        return super().centres(scales) + self._centre

    def size_bytes(self, rows: float, columns: float) -> float:
        bits = 16 / self.row_multiple + (self.multiples.bits / self.group_size if self.multiples else 0)
        return rows * columns * (self.bits + bits * (1 + self.has_offsets)) / 8

    def steps(self, scales: "Tensor") -> "Tensor":
        return scales[..., 0]

    def offsets(self, scales: "Tensor") -> "Tensor | None":
        return scales[..., 1] if self.has_offsets else None

    def rescaled(self, scales: "Tensor", factors: "Tensor | float") -> "Tensor":
        step, offset, *units = scales.unbind(-1)
        new = self._step(step * factors, units[0])
        return _scales(new, self._offset(offset + (step - new) * self._centre, units[1]), *units)

    def shifted(self, scales: "Tensor", changes: "Tensor") -> "Tensor":
        step, offset, *units = scales.unbind(-1)
        return _scales(step, self._offset(offset + changes, units[1]), *units)

    def storable(self, scales: "Tensor") -> "Tensor":
        """Chooses each block's units anew, so that its largest step and its largest offset get the widest multiples."""
        step, offset, unit, offset_unit = scales.unbind(-1)
        if self.multiples:
            unit, offset_unit = self._units(step), self._units(offset)
        new = self._step(step, unit)
        return _scales(new, self._offset(offset + (step - new) * self._centre, offset_unit), unit, offset_unit)

    def pack_scales(self, scales: "Tensor") -> "Tensor":
        """They share their bytes with the levels, so they stay as they are until both are packed."""
        return scales

    def _units(self, values: "Tensor") -> "Tensor":
        assert self.multiples
        blocks = values.unflatten(-1, (-1, BLOCK // self.group_size))
        extreme = blocks.gather(-1, blocks.abs().argmax(dim=-1, keepdim=True))
        units = divided(extreme, self.multiples.lowest or self.multiples.highest)
        units += units.sign() * _HALF_A_SUBNORMAL  # a tiny unit that was rounded down would clip its block
        return super().storable(units).expand_as(blocks).flatten(-2)

    def _step(self, wanted: "Tensor", unit: "Tensor") -> "Tensor":
        if not self.multiples:
            return super().storable(wanted)
        multiple = self.multiples.round_(wanted / unit)
        return multiple.where(multiple != 0, 1) * unit

    def _offset(self, wanted: "Tensor", unit: "Tensor") -> "Tensor":
        if self.multiples and self.has_offsets:
            return self.multiples.round_(wanted / unit) * unit
        return super().storable(wanted) if self.has_offsets else wanted

    def _widest_scales(self, weight: "Tensor") -> "Tensor":
        if not self.has_offsets:
            return _scales(super()._widest_scales(weight))
        above, below = self._extremes(weight)
        if self.multiples:  # whose offsets all have one sign
            below = below.clamp(min=0)
        return _scales(divided(above + below, self.element.highest), -below)

    def _searched_scales(self, weight: "Tensor", importance: "Tensor | None") -> "Tensor":
        """Tries steps around the widest, each refitted to the levels that it gives, and then the multiples nearby."""
        import torch

        costs = weight.new_ones(weight.shape[-1]) if importance is None else importance / importance.mean()
        costs = self.grouped(costs.nan_to_num(1).clamp(min=1e-6))
        step, offset, *_ = self._widest_scales(weight).unbind(-1)
        # With more levels, a smaller change of the step already moves the outermost weights to others.
        reach = min(0.16, 2.5 / 2**self.bits)
        factors = torch.linspace(1 + reach, 1 - reach * (1 if self.bits > 3 else 2), _TRIED_STEPS).tolist()
        if self.signed_scales and not isinstance(self.element, Integer):  # uneven levels differ on the other side
            factors += [-factor * -self.element.lowest / self.element.highest for factor in factors[1::2]]
        step = super().storable(step)
        tried = (_scales(step * each, offset + step * (1 - each) * self._centre) for each in factors)
        best = self.storable(least([self._refitted(weight, costs, scales) for scales in tried]))
        if not self.multiples:
            return best
        for moves_offsets in (False, True)[: 1 + self.has_offsets]:
            step, _, unit, offset_unit = best.unbind(-1)
            nearby = [
                self.shifted(best, by * offset_unit) if moves_offsets else self.rescaled(best, 1 + by * unit / step)
                for by in (0, -1, 1)
            ]
            errors = (self.grouped(self.rounded(weight, each).sub_(weight)).square_().mul_(costs) for each in nearby)
            best = least([(each, error.sum(dim=-1)) for each, error in zip(nearby, errors, strict=True)])
        return best

    def _refitted(self, weight: "Tensor", costs: "Tensor", scales: "Tensor") -> tuple["Tensor", "Tensor"]:
        """The least-squares scales for the levels that these scales give, and their error less a constant."""
        groups, levels = self.grouped(weight), self.grouped(self.levels(weight, scales))
        weighted = levels * costs
        product, square = (weighted * groups).sum(dim=-1), (weighted * levels).sum(dim=-1).clamp_(min=1e-12)
        if not self.has_offsets:
            return _scales(product / square), -product.square() / square
        total, of_levels, of_weights = costs.sum(dim=-1), weighted.sum(dim=-1), (groups * costs).sum(dim=-1)
        spread = square - of_levels.square() / total
        step = ((product - of_levels * of_weights / total) / spread).where(spread > 1e-4 * square, scales[..., 0])
        offset = (of_weights - step * of_levels) / total
        if self.multiples:
            step, offset = step.where(offset < 0, product / square), offset.clamp(max=0)
        error = step * (step * square + 2 * (offset * of_levels - product)) + offset * (offset * total - 2 * of_weights)
        return _scales(step, offset), error


def _scales(step: "Tensor", *others: "Tensor") -> "Tensor":
    import torch

    return torch.stack([step, *others, *[torch.zeros_like(step)] * (3 - len(others))], dim=-1)
