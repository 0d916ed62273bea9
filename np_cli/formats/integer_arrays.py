"""Rounding NumPy arrays to integer formats. A run on ONNX files never imports torch."""

from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from np_cli.formats.format import Format, Granularity, ScaleType
from np_cli.formats.integers import BoundedPairs
from np_cli.formats.ranges import Range
from np_cli.formats.schemes import MINMAX, CalibrationMethod, RangeMethod

SMALLEST_SCALE = np.float32(2.0**-60)  # the product of two such scales is still a normal float32


class QuantParams(NamedTuple):
    """An activation's scale and zero point: a value is `(level - zero_point) * scale`."""

    scale: np.float32
    zero_point: np.integer  # of the levels' own type

    @classmethod
    def covering(cls, values: Range, dtype: str = "uint8") -> "QuantParams":
        levels, span = np.iinfo(dtype), values.with_zero()
        scale = max(np.float32((span.width or 1) / (levels.max - levels.min)), SMALLEST_SCALE)
        return cls(scale, np.dtype(dtype).type(levels.min + round(-span.low / float(scale))))


@dataclass(frozen=True)
class IntegerWeight:
    values: np.ndarray  # int8 [rows, columns]
    scales: np.ndarray  # float32 [1, 1], [rows, 1] or [rows, groups]
    format: Format

    def element_scales(self) -> np.ndarray:
        """Scales that broadcast against `values`."""
        if self.format.group_size is None:
            return self.scales
        return self.scales.repeat(self.format.group_size, axis=1)[:, : self.values.shape[1]]

    def dequantized(self) -> np.ndarray:
        return self.values * self.element_scales()

    def mean_error(self, rows: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """The bias correction: the float `rows`' outputs minus this weight's, at the mean `inputs`."""
        return np.einsum("oc,c->o", rows - self.dequantized(), inputs)


def quantize_weight(
    rows: np.ndarray, format: Format, method: RangeMethod = MINMAX, smallest_scales: np.ndarray | None = None
) -> IntegerWeight:
    """Rounds [output channels, inputs] to nearest. `smallest_scales` is a floor for each row, for a bias to fit."""
    rows = rows.astype(np.float32, copy=False)
    blocks = in_groups(rows, format.group_size) if format.group_size else rows[:, None, :]
    axes = (0, 2) if format.granularity is Granularity.TENSOR else (2,)
    scales, clipped = _scales(blocks, axes, format, method), blocks
    if method.method in (CalibrationMethod.PERCENTILE, CalibrationMethod.HISTOGRAM):
        clipped = (blocks / scales).clip(format.element.lowest, format.element.highest) * scales
    if isinstance(format.element, BoundedPairs):
        scales = np.maximum(scales, _pair_scales(clipped, axes, format.element))
    if smallest_scales is not None:
        floor = smallest_scales.astype(np.float32).reshape(-1, 1, 1)
        scales = np.maximum(scales, floor.max(axis=axes, keepdims=True))
    if format.scale_type is ScaleType.BFLOAT16:
        scales, clipped = scales.astype(ml_dtypes.bfloat16).astype(np.float32), blocks
    values = _rounded(clipped, scales, format).astype(np.int8)
    return IntegerWeight(values.reshape(len(rows), -1)[:, : rows.shape[1]], scales[..., 0], format)


def in_groups(rows: np.ndarray, size: int) -> np.ndarray:
    """The weights as [rows, groups, size], with the last group padded with zeros."""
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % size))).reshape(len(rows), -1, size)


def pack_unsigned(values: np.ndarray, bits: int) -> np.ndarray:
    """Offsets signed values to unsigned ones; two 4-bit values share a byte, the first in its low half."""
    unsigned = (values.astype(np.int16) + (1 << bits - 1)).astype(np.uint8)
    return unsigned if bits == 8 else unsigned[..., 0::2] | unsigned[..., 1::2] << 4


def _rounded(blocks: np.ndarray, scales: np.ndarray, format: Format) -> np.ndarray:
    levels = blocks / scales
    return np.clip(np.rint(levels, out=levels), format.element.lowest, format.element.highest, out=levels)


def _pair_scales(blocks: np.ndarray, axes: tuple[int, ...], element: BoundedPairs) -> np.ndarray:
    """The smallest scales at which no pair's sum is too large."""
    runs = blocks.reshape(*blocks.shape[:2], -1, element.run or blocks.shape[2])
    sums = np.abs(runs[..., :-1:2] + runs[..., 1::2]).reshape(*blocks.shape[:2], -1)
    return sums.max(axis=axes, keepdims=True, initial=0) / np.float32(127)  # each of the two may round up by a half


def _scales(blocks: np.ndarray, axes: tuple[int, ...], format: Format, method: RangeMethod) -> np.ndarray:
    low, high = blocks.min(axis=axes, keepdims=True), blocks.max(axis=axes, keepdims=True)
    if method.method is CalibrationMethod.PERCENTILE:
        amax = np.percentile(np.abs(blocks), method.percentile, axis=axes, keepdims=True).astype(np.float32)
        amax = np.where(amax > 0, amax, np.maximum(high, -low))  # a pruned block would lose all that it has left
    else:  # a weight is seen once, so the moving average of its extremes is its extremes
        amax = np.maximum(high, -low)
    scales = np.maximum(amax / np.float32(-format.element.lowest), SMALLEST_SCALE)
    if format.signed_scales:
        scales = np.where(high > -low, -scales, scales)
    elif format.bits == 4:  # the positive side has one level fewer
        scales = np.where(high > -low * np.float32(7 / 8), np.maximum(scales, np.minimum(high, amax) / 7), scales)
    if method.method is CalibrationMethod.HISTOGRAM:
        return _least_squares_scales(blocks, scales, axes, format)
    return scales


def _least_squares_scales(blocks: np.ndarray, widest: np.ndarray, axes: tuple[int, ...], format: Format) -> np.ndarray:
    # A small group has no long tail to clip, and may do better with a step a little wider than its largest needs.
    factors = np.linspace(1.09, 0.82, 10) if format.group_size else np.geomspace(1, 0.1, 24)
    best, least = widest, np.full(widest.shape, np.inf, np.float32)
    for factor in factors.astype(np.float32):
        scales = widest * factor
        error = np.square(_rounded(blocks, scales, format) * scales - blocks).sum(axis=axes, keepdims=True)
        best, least = np.where(error < least, scales, best), np.minimum(error, least)
    return best
