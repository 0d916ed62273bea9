"""The one description of a number format: it chooses scales, rounds, packs and counts its bits.

The methods take float32 torch tensors, but importing this module imports nothing heavy. Weights are [..., outputs,
inputs], and their scales are [..., outputs, groups], with a further axis in a format that stores several numbers for
a group. A scale that several rows share is repeated for each. `integer_arrays.py` has the arithmetic for NumPy.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Self

from np_cli.formats.element import Element
from np_cli.formats.schemes import MINMAX, CalibrationMethod, RangeMethod

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_SEARCHED_AT_ONCE = 1 << 17  # weights, on a CPU, so that they stay in its cache


class Granularity(StrEnum):
    """Which values share a scale."""

    TENSOR = "TENSOR"
    CHANNEL = "CHANNEL"  # the weights of one output channel
    GROUP = "GROUP"  # `group_size` neighbours in a row
    TOKEN = "TOKEN"  # the activations of one token
    BLOCK = "BLOCK"  # a square of `group_size` rows and columns


WEIGHT_GRANULARITIES = (Granularity.TENSOR, Granularity.CHANNEL, Granularity.GROUP)
ACTIVATION_GRANULARITIES = (Granularity.TENSOR, Granularity.TOKEN)


class ScaleType(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    E4M3 = "float8_e4m3fn"
    E8M0 = "float8_e8m0fnu"  # a power of two
    MODEL = "model"  # the type of the layer's float weights; `Format.for_dtype` fills it in

    @property
    def bytes(self) -> int:
        return {ScaleType.FLOAT32: 4, ScaleType.E4M3: 1, ScaleType.E8M0: 1}.get(self, 2)


@dataclass(frozen=True)
class Format:
    element: Element
    granularity: Granularity
    group_size: int | None = None  # with GROUP and BLOCK
    scale_type: ScaleType = ScaleType.FLOAT32
    signed_scales: bool = False  # a scale may be negative, so that the largest weight gets the extra negative level
    has_zero_point: bool = False

    @property
    def bits(self) -> int:
        return self.element.bits

    @property
    def row_multiple(self) -> int:
        """What a row's length must be a multiple of."""
        return self.group_size or 1

    @property
    def rows_share_scales(self) -> bool:
        """If so, a scale stays as it was chosen, since algorithms tune each row by itself."""
        return self.granularity in (Granularity.TENSOR, Granularity.BLOCK)

    @property
    def has_tensor_scale(self) -> bool:
        """If so, `scales` needs the `peak` of all the layers that a runtime joins."""
        return self.granularity is Granularity.TENSOR

    def centres(self, scales: "Tensor") -> "Tensor":
        """The level that keeps its value when a group is `rescaled`."""
        return scales.new_zeros(()).expand_as(self.steps(scales))

    def size_bytes(self, rows: float, columns: float) -> float:
        """The size of a matrix, with its scales."""
        scales = rows * columns / self.group_size if self.group_size else rows
        if self.granularity is Granularity.BLOCK and self.group_size:
            scales /= self.group_size
        if self.granularity is Granularity.TENSOR:
            scales = 1
        return rows * columns * self.bits / 8 + scales * self.scale_type.bytes

    def for_dtype(self, dtype: "torch.dtype") -> Self:
        """The format of a layer whose float weights have this type."""
        if self.scale_type is not ScaleType.MODEL:
            return self
        name = str(dtype).removeprefix("torch.")
        return replace(self, scale_type=ScaleType(name) if dtype.itemsize == 2 else ScaleType.FLOAT32)

    def grouped(self, values: "Tensor") -> "Tensor":
        """A view as [..., groups, group size]. In a format without groups, each row is one group."""
        return values.unflatten(-1, (-1, self.group_size or values.shape[-1]))

    def steps(self, scales: "Tensor") -> "Tensor":
        """What each group's levels are multiplied by."""
        return scales

    def offsets(self, scales: "Tensor") -> "Tensor | None":
        """What is then added to them, in a format that has offsets."""
        return None

    def rescaled(self, scales: "Tensor", factors: "Tensor | float") -> "Tensor":
        """The storable scales whose steps are nearest to these, times the factors."""
        return scales if self.rows_share_scales else self.storable(scales * factors)

    def shifted(self, scales: "Tensor", changes: "Tensor") -> "Tensor":
        """The storable scales whose offsets are nearest to these, plus the changes."""
        return scales

    def unscaled(self, values: "Tensor", scales: "Tensor") -> "Tensor":
        """The values in levels, before they are rounded."""
        groups, offsets = self.grouped(values), self.offsets(scales)
        return ((groups if offsets is None else groups - offsets[..., None]) / self.steps(scales)[..., None]).flatten(
            -2
        )

    def levels(self, values: "Tensor", scales: "Tensor") -> "Tensor":
        return self.element.round_(self.unscaled(values, scales))

    def dequantized(self, levels: "Tensor", scales: "Tensor") -> "Tensor":
        if self.granularity is Granularity.BLOCK and (size := self.group_size):
            return levels * scales.repeat_interleave(size, -1)[..., : levels.shape[-1]]  # the last may be short
        return self._offset_(self.grouped(levels) * self.steps(scales)[..., None], scales)

    def rounded(self, values: "Tensor", scales: "Tensor") -> "Tensor":
        return self._offset_(self.grouped(self.levels(values, scales)).mul_(self.steps(scales)[..., None]), scales)

    def rounded_inputs(self, inputs: "Tensor", scale: "Tensor | None" = None) -> "Tensor":
        """Fake-quantized activations, in their own type. Without a static `scale`, the scales are dynamic."""
        tokens = inputs.reshape(-1, inputs.shape[-1]).float()
        scales = self.scale_for(self.amax(tokens)) if scale is None else scale
        return self.rounded(tokens, scales).reshape(inputs.shape).to(inputs.dtype)

    def amax(self, values: "Tensor") -> "Tensor":
        """The largest magnitude among the values that share each scale."""
        above, below = self._extremes(values)
        return above.maximum(below).float()

    def shared_peak(self, weights: Iterable["Tensor"]) -> "Tensor | None":
        """The `peak` of weights that a runtime joins. They are not read if the format has no use for it."""
        import torch

        if not self.has_tensor_scale:
            return None
        return torch.stack([end for each in weights for end in each.aminmax()]).abs().max().float()

    def scale_for(self, amax: "Tensor") -> "Tensor":
        """The storable scales for values of either sign up to these magnitudes."""
        return self.storable(self._covering(amax, amax))

    def storable(self, scales: "Tensor") -> "Tensor":
        """The nearest scales that the scale type holds exactly, none of them zero."""
        import torch

        dtype = getattr(torch, self.scale_type)
        limits = torch.finfo(dtype)
        smallest = max(limits.tiny * limits.eps, self.element.smallest_scale)
        return scales.abs().clamp_(smallest, limits.max).to(dtype).float().copysign_(scales)

    def pack_scales(self, scales: "Tensor") -> "Tensor":
        """Converts storable scales to the type that files hold them in."""
        import torch

        return scales.to(getattr(torch, self.scale_type))

    def unpack_scales(self, packed: "Tensor") -> "Tensor":
        return packed.float()

    def scales(
        self,
        weight: "Tensor",
        method: RangeMethod = MINMAX,
        importance: "Tensor | None" = None,
        peak: "Tensor | None" = None,
    ) -> "Tensor":
        """The weight's scales. HISTOGRAM minimizes the squared error, weighted by each input's `importance`.

        `peak` is the largest magnitude among the weights that share a scale for the whole tensor with this one.
        """
        import torch

        if self.rows_share_scales:
            return self._shared_scales(weight, peak)
        if method.method is CalibrationMethod.HISTOGRAM:
            rows = max(1, _SEARCHED_AT_ONCE // weight.shape[1] * (1 if weight.is_cpu else 256))
            return torch.cat([self._searched_scales(piece.contiguous(), importance) for piece in weight.split(rows)])
        if method.method is CalibrationMethod.PERCENTILE:
            weight = self._clipped(weight, method.percentile)
        # A weight is seen once, so the moving average of its extremes is its extremes.
        return self.storable(self._widest_scales(weight))

    def tried_scales(self, weight: "Tensor", present: "Tensor | None" = None) -> "Tensor":
        """The storable scales that a search chooses among, along a new first axis.

        `present` are the scales that they may replace. What those share with other groups stays as it is.
        """
        # A small group has no long tail to clip, and may do better with a step a little wider than its largest needs.
        first, last = (1.02, 0.96) if self.bits == 8 else (1.12, 0.82) if self.group_size else (1.0, 0.4)
        return self.storable(times_each(self._widest_scales(weight), evenly_spaced(first, last, 16)))

    def _shared_scales(self, weight: "Tensor", peak: "Tensor | None") -> "Tensor":
        import torch

        amax = self.amax(weight)
        if self.granularity is Granularity.TENSOR:
            return self.scale_for(amax if peak is None else peak).expand(*weight.shape[:-1], 1)
        blocks = amax.split(self.group_size, dim=-2)
        return self.scale_for(torch.cat([each.amax(dim=-2, keepdim=True).expand_as(each) for each in blocks], dim=-2))

    def _offset_(self, groups: "Tensor", scales: "Tensor") -> "Tensor":
        offsets = self.offsets(scales)
        return (groups if offsets is None else groups.add_(offsets[..., None])).flatten(-2)

    def _covering(self, above: "Tensor", below: "Tensor") -> "Tensor":
        return self.element.covering_scale(above, below)

    def _extremes(self, values: "Tensor") -> tuple["Tensor", "Tensor"]:
        """For each scale, how far its values reach above and below zero."""
        groups = self.grouped(values)
        above, below = groups.amax(dim=-1), -groups.amin(dim=-1)
        if self.granularity is Granularity.TENSOR:
            return above.amax(dim=-2, keepdim=True), below.amax(dim=-2, keepdim=True)
        return above, below

    def _widest_scales(self, weight: "Tensor") -> "Tensor":
        above, below = self._extremes(weight)
        is_flipped = (above > below) & self.signed_scales
        scales = self._covering(below.where(is_flipped, above), above.where(is_flipped, below))
        return (-scales).where(is_flipped, scales)

    def _clipped(self, weight: "Tensor", percentile: float) -> "Tensor":
        groups = self.grouped(weight)
        rank = (groups.shape[-1] - 1) * (1 - percentile / 100)  # counted from the largest
        largest = groups.abs().topk(min(int(rank) + 2, groups.shape[-1]), dim=-1).values
        limit = largest[..., int(rank)].lerp(largest[..., -1], rank % 1)
        limit = limit.where(limit > 0, largest[..., 0])[..., None]  # a pruned group would lose all that it has
        return groups.clamp(-limit, limit).flatten(-2)

    def _searched_scales(self, weight: "Tensor", importance: "Tensor | None") -> "Tensor":
        def error(scales: "Tensor") -> "Tensor":
            exact = self.unscaled(weight, scales)
            errors = self.element.round_(exact.clone()).sub_(exact).square_()
            if importance is not None:
                errors *= importance
            return self.grouped(errors).sum(dim=-1) * self.steps(scales).square()

        return least((scales, error(scales)) for scales in self.tried_scales(weight))


def evenly_spaced(first: float, last: float, count: int) -> list[float]:
    return [first + (last - first) * number / (count - 1) for number in range(count)]


def times_each(values: "Tensor", factors: Sequence[float]) -> "Tensor":
    """The products, along a new first axis."""
    placed = values.new_tensor(factors, device="cpu").to(values.device, non_blocking=True)  # or it waits for a GPU
    return values * placed.view(-1, *[1] * values.ndim)


def least(tried: Iterable[tuple["Tensor", "Tensor"]]) -> "Tensor":
    """For each group, the scales with the least error."""
    best, smallest = next(others := iter(tried))
    for scales, error in others:
        is_better = error < smallest
        best = scales.where(is_better if best.ndim == error.ndim else is_better[..., None], best)
        smallest = error.minimum(smallest)
    return best
