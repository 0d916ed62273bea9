"""Asymmetric integers: a weight is its level less its group's zero point, times a step. Nothing heavy is imported.

The scales are [..., outputs, groups, 2]: a step, and a zero point, which is a level.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from np_cli.formats.format import Format, evenly_spaced, times_each

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ZeroPointFormat(Format):
    has_zero_point: bool = True

    def centres(self, scales: "Tensor") -> "Tensor":
        return scales[..., 1]

    def steps(self, scales: "Tensor") -> "Tensor":
        return scales[..., 0]

    def offsets(self, scales: "Tensor") -> "Tensor":
        return scales[..., 0] * -scales[..., 1]

    def rescaled(self, scales: "Tensor", factors: "Tensor | float") -> "Tensor":
        return self._scales(scales[..., 0] * factors, scales[..., 1])

    def storable(self, scales: "Tensor") -> "Tensor":
        return self._scales(*scales.unbind(-1))

    def _scales(self, steps: "Tensor", zero_points: "Tensor") -> "Tensor":
        import torch

        return torch.stack([super().storable(steps), self.element.round_(zero_points.nan_to_num())], dim=-1)

    def tried_scales(self, weight: "Tensor", present: "Tensor | None" = None) -> "Tensor":
        import torch

        factors = evenly_spaced(1.03, 0.75 if self.group_size else 0.4, 12)
        return torch.cat([self._centred(weight, factors, shift) for shift in (-0.5, 0.5)])

    def _widest_scales(self, weight: "Tensor") -> "Tensor":
        return self._centred(weight, [1], 0)[0]

    def _centred(self, weight: "Tensor", factors: list[float], shift: float) -> "Tensor":
        """For each factor, scales whose middle level lies at the middle of each group's range, which must hold zero."""
        lowest, highest = self.element.lowest, self.element.highest
        above, below = (each.relu() for each in self._extremes(weight))
        steps = times_each(above + below, [factor / (highest - lowest) for factor in factors])
        return self._scales(steps, (lowest + highest) / 2 + shift - (above - below) / 2 / steps)
