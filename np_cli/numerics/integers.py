"""Rounding weights and activations to integers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from np_cli.numerics.ranges import STEPS, Range
from np_cli.numerics.schemes import CalibrationMethod, RangeMethod, WeightGranularity

SMALLEST_SCALE = np.float32(2.0**-60)  # the product of two such scales is still a normal float32


class Grid(NamedTuple):
    """Unsigned 8-bit levels: a value is `(level - zero_point) * scale`."""

    scale: np.float32
    zero_point: np.uint8

    @classmethod
    def covering(cls, values: Range) -> "Grid":
        span = values.with_zero()
        scale = max(np.float32(span.width / STEPS), SMALLEST_SCALE) if span.width else np.float32(1 / STEPS)
        return cls(scale, np.uint8(round(-span.low / float(scale))))


@dataclass(frozen=True)
class WeightFormat:
    """Symmetric integers, with one scale for the tensor, for each row, or for each group in a row."""

    bits: int
    granularity: WeightGranularity
    group_size: int | None
    range: RangeMethod
    bounded_pairs: bool = False
    """Keeps each pair of neighbours' sum within 128. x86 kernels without VNNI add `a0*w0 + a1*w1` in 16 bits,
    and 255 * 128 just fits. The usual cure, 7-bit weights, gives up twice as much or more."""
    positive_scales: bool = False  # for kernels that refuse the others
    pairs_within: int | None = None  # pairs start anew after this many columns, where the kernel sees padding


@dataclass(frozen=True)
class IntegerWeight:
    values: np.ndarray  # int8 [rows, columns]
    scales: np.ndarray  # float32 [1, 1], [rows, 1] or [rows, groups]
    format: WeightFormat

    def element_scales(self) -> np.ndarray:
        """Scales that broadcast against `values`."""
        if self.format.group_size is None:
            return self.scales
        return self.scales.repeat(self.format.group_size, axis=1)[:, : self.values.shape[1]]

    def dequantized(self) -> np.ndarray:
        return self.values * self.element_scales()

    def shortfall(self, rows: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """By how much each output falls short of the float `rows`' for one vector of inputs."""
        return np.einsum("oc,c->o", rows - self.dequantized(), inputs)


def quantize_weight(rows: np.ndarray, format: WeightFormat, smallest_scales: np.ndarray | None = None) -> IntegerWeight:
    """Rounds [output channels, inputs]. `smallest_scales` is a floor for each row, for a bias that must fit."""
    rows = rows.astype(np.float32, copy=False)
    blocks = in_groups(rows, format.group_size) if format.group_size else rows[:, None, :]
    axes = (0, 2) if format.granularity is WeightGranularity.TENSOR else (2,)
    scales = _scales(blocks, axes, format)
    if format.range.method in (CalibrationMethod.PERCENTILE, CalibrationMethod.HISTOGRAM):
        lowest, highest = level_range(format.bits)
        blocks = (blocks / scales).clip(lowest, highest) * scales
    if format.bounded_pairs:
        runs = blocks.reshape(*blocks.shape[:2], -1, format.pairs_within or blocks.shape[2])
        sums = np.abs(runs[..., :-1:2] + runs[..., 1::2]).reshape(*blocks.shape[:2], -1)
        sums = sums.max(axis=axes, keepdims=True, initial=0)
        scales = np.maximum(scales, sums / np.float32(127))  # 127, as each of the two may round up by a half
    if smallest_scales is not None:
        floor = smallest_scales.astype(np.float32).reshape(-1, 1, 1)
        scales = np.maximum(scales, floor.max(axis=axes, keepdims=True))
    values = _rounded(blocks, scales, format.bits).astype(np.int8)
    return IntegerWeight(values.reshape(len(rows), -1)[:, : rows.shape[1]], scales[..., 0], format)


def in_groups(rows: np.ndarray, size: int) -> np.ndarray:
    """[rows, groups, size], the last group filled with zeros."""
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % size))).reshape(len(rows), -1, size)


def pack_unsigned(values: np.ndarray, bits: int) -> np.ndarray:
    """Offsets signed values to unsigned ones; two 4-bit values share a byte, the first in its low half."""
    unsigned = (values.astype(np.int16) + (1 << bits - 1)).astype(np.uint8)
    return unsigned if bits == 8 else unsigned[..., 0::2] | unsigned[..., 1::2] << 4


def level_range(bits: int) -> tuple[int, int]:
    return (-8, 7) if bits == 4 else (-127, 127)


def _rounded(blocks: np.ndarray, scales: np.ndarray, bits: int) -> np.ndarray:
    levels = blocks / scales
    return np.clip(np.rint(levels, out=levels), *level_range(bits), out=levels)


def _scales(blocks: np.ndarray, axes: tuple[int, ...], format: WeightFormat) -> np.ndarray:
    low, high = blocks.min(axis=axes, keepdims=True), blocks.max(axis=axes, keepdims=True)
    if format.range.method is CalibrationMethod.PERCENTILE:
        reach = np.percentile(np.abs(blocks), format.range.percentile, axis=axes, keepdims=True).astype(np.float32)
        reach = np.where(reach > 0, reach, np.maximum(high, -low))  # a pruned block would lose all that it has left
    else:  # a weight is seen once, so the moving average of its extremes is its extremes
        reach = np.maximum(high, -low)
    scales = np.maximum(reach / np.float32(-level_range(format.bits)[0]), SMALLEST_SCALE)
    if format.bits == 4 and format.positive_scales:
        scales = np.where(high > -low * np.float32(7 / 8), np.maximum(scales, np.minimum(high, reach) / 7), scales)
    elif format.bits == 4:  # the sign that puts the largest weight at -8, so that all 16 levels are used
        scales = np.where(high > -low, -scales, scales)
    if format.range.method is CalibrationMethod.HISTOGRAM:
        return _least_squares_scales(blocks, scales, axes, format)
    return scales


def _least_squares_scales(
    blocks: np.ndarray, widest: np.ndarray, axes: tuple[int, ...], format: WeightFormat
) -> np.ndarray:
    # A small group has no long tail to clip, and may do better with a step a little wider than its largest needs.
    factors = np.linspace(1.09, 0.82, 10) if format.group_size else np.geomspace(1, 0.1, 24)
    best, least = widest, np.full(widest.shape, np.inf, np.float32)
    for factor in factors.astype(np.float32):
        scales = widest * factor
        error = np.square(_rounded(blocks, scales, format.bits) * scales - blocks).sum(axis=axes, keepdims=True)
        best, least = np.where(error < least, scales, best), np.minimum(error, least)
    return best
