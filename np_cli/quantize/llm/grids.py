"""The integers that weights and activations are rounded to, and how their scales are chosen."""

from dataclasses import dataclass

import torch

from np_cli.formats.integers import WEIGHT_INTEGERS
from np_cli.formats.schemes import CalibrationMethod
from np_cli.quantize.llm.settings import WeightSpec

_PIECE = 1 << 17  # weights searched at a time on a CPU, so that they stay in its cache


@dataclass(frozen=True)
class Grid:
    """Weights are [outputs, inputs], and their scales are [outputs, groups], in float32."""

    spec: WeightSpec
    dtype: torch.dtype  # of the stored scales

    @property
    def levels(self) -> tuple[int, int]:
        element = WEIGHT_INTEGERS[self.spec.bits]
        return element.lowest, element.highest

    def grouped(self, weight: torch.Tensor) -> torch.Tensor:
        """[..., groups, group size]; a whole row is one group where scales are by channel."""
        return weight.unflatten(-1, (-1, self.spec.group_size or weight.shape[-1]))

    def integers(self, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """The nearest levels, as floats."""
        return (self.grouped(weight) / scales[..., None]).round_().clamp_(*self.levels).flatten(-2)

    def dequantized(self, integers: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return (self.grouped(integers) * scales[..., None]).flatten(-2)

    def rounded(self, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return self.dequantized(self.integers(weight, scales), scales)

    def storable(self, scales: torch.Tensor) -> torch.Tensor:
        return storable(scales, self.dtype)

    def scales(self, weight: torch.Tensor, importance: torch.Tensor | None = None) -> torch.Tensor:
        """By the calibration method. A search weighs each input's squared error by its `importance`."""
        method = self.spec.range.method
        if method is CalibrationMethod.HISTOGRAM:
            rows = max(1, _PIECE // weight.shape[1] * (1 if weight.is_cpu else 256))
            return torch.cat([self._searched(piece.contiguous(), importance) for piece in weight.split(rows)])
        if method is CalibrationMethod.PERCENTILE:
            weight = self._clipped(weight)
        # A weight is seen once, so the moving average of its extremes is its extremes.
        return self.storable(self.widest(weight))

    def widest(self, weight: torch.Tensor) -> torch.Tensor:
        """The scales that leave no weight more than half a step from a level."""
        groups = self.grouped(weight)
        above, below = groups.amax(dim=-1), -groups.amin(dim=-1)
        lowest, highest = self.levels
        flipped = (above > below) & self.spec.signed_scales
        above, below = torch.where(flipped, below, above), torch.where(flipped, above, below)
        scales = torch.maximum(below / -lowest, above / min(highest + 0.5, -lowest))
        return torch.where(flipped, -scales, scales)

    def _clipped(self, weight: torch.Tensor) -> torch.Tensor:
        groups = self.grouped(weight)
        rank = (groups.shape[-1] - 1) * (1 - self.spec.range.percentile / 100)  # counted from the largest
        largest = groups.abs().topk(min(int(rank) + 2, groups.shape[-1]), dim=-1).values
        reach = torch.lerp(largest[..., int(rank)], largest[..., -1], rank % 1)
        reach = torch.where(reach > 0, reach, largest[..., 0])[..., None]  # a pruned group would lose all that it has
        return groups.clamp(-reach, reach).flatten(-2)

    def _searched(self, weight: torch.Tensor, importance: torch.Tensor | None) -> torch.Tensor:
        # A small group has no long tail to clip, and may do better with a step a little wider than its largest needs.
        widest_factor, narrowest_factor = (1.12, 0.82) if self.spec.group_size else (1.0, 0.4)
        if self.spec.bits == 8:
            widest_factor, narrowest_factor = 1.02, 0.96
        groups, widest = self.grouped(weight), self.widest(weight)
        best, least = self.storable(widest), torch.full_like(widest, torch.inf)
        for factor in torch.linspace(widest_factor, narrowest_factor, 16).tolist():
            scales = self.storable(widest * factor)
            exact = groups / scales[..., None]
            errors = exact.round().clamp_(*self.levels).sub_(exact).square_()
            if importance is not None:
                errors *= self.grouped(importance)
            error = errors.sum(dim=-1) * scales.square()
            best, least = torch.where(error < least, scales, best), torch.minimum(error, least)
        return best


def storable(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The nearest scales that `dtype` holds exactly, none of them zero."""
    limits = torch.finfo(dtype)
    smallest = max(limits.tiny * limits.eps, 2.0**-60)
    return scales.abs().clamp_(smallest, limits.max).to(dtype).float().copysign_(scales)


def activation_scale(reach: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return storable(reach / 127.5, dtype)


def rounded_activations(inputs: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Gradients pass straight through."""
    rounded = (inputs.detach() / scale).round_().clamp_(-128, 127).mul_(scale)
    return inputs + (rounded - inputs.detach()) if inputs.requires_grad else rounded
