"""Streaming statistics of activations, and the ranges chosen from them. Memory is flat in the number of samples."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from np_cli.formats.schemes import CalibrationMethod, RangeMethod

STEPS = 255  # between the 256 levels of an 8-bit activation
_MASSIVE = 16  # times the energy of its sample's median position


class Range(NamedTuple):
    low: float
    high: float

    def with_zero(self) -> "Range":
        """The range widened to hold zero, which must be exact because padding and ReLU produce it."""
        return Range(min(self.low, 0.0), max(self.high, 0.0))

    @property
    def width(self) -> float:
        return self.high - self.low


class RangeObserver(Protocol):
    def update(self, values: np.ndarray) -> None: ...

    def range(self) -> Range: ...


def range_observer(choice: RangeMethod) -> RangeObserver:
    match choice.method:
        case CalibrationMethod.MINMAX:
            return Extremes()
        case CalibrationMethod.MOVING_AVERAGE_MINMAX:
            return MovingExtremes()
        case CalibrationMethod.PERCENTILE:
            return Percentiles(choice.percentile)
        case CalibrationMethod.HISTOGRAM:
            return LeastSquaresRange()


class Extremes:
    def __init__(self) -> None:
        self._low, self._high = np.inf, -np.inf

    def update(self, values: np.ndarray) -> None:
        self._low, self._high = min(self._low, float(values.min())), max(self._high, float(values.max()))

    def range(self) -> Range:
        return Range(self._low, self._high)


class MovingExtremes:
    """The mean of each sample's extremes: a plain mean at first, so that the first sample does not dominate."""

    SMALLEST_WEIGHT = 0.01

    def __init__(self) -> None:
        self._low = self._high = 0.0
        self._samples = 0

    def update(self, values: np.ndarray) -> None:
        self._samples += 1
        weight = max(1 / self._samples, self.SMALLEST_WEIGHT)
        self._low += weight * (float(values.min()) - self._low)
        self._high += weight * (float(values.max()) - self._high)

    def range(self) -> Range:
        return Range(self._low, self._high)


class Histogram:
    """Counts values by the top 16 bits of their float32 form.

    Every bin is under 0.8% of its value wide, whatever the range turns out to be, so nothing is ever
    rebinned and the order of the samples cannot matter.
    """

    def __init__(self) -> None:
        self._counts = np.zeros(1 << 16, np.int64)
        self._extremes = Extremes()

    def update(self, values: np.ndarray) -> None:
        self._extremes.update(values)
        bits = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint32)
        for start in range(0, bits.size, 1 << 16):  # pieces that stay in the processor's cache
            self._counts += np.bincount(bits[start : start + (1 << 16)] >> 16, minlength=1 << 16)

    def bins(self) -> tuple[np.ndarray, np.ndarray]:
        """The centres of the bins in use, ascending, and their counts."""
        used = np.flatnonzero(self._counts).astype(np.uint32)
        centres = (used << 16 | 0x8000).view(np.float32).astype(np.float64)
        centres[used & 0x7FFF == 0] = 0
        order = np.argsort(centres)
        return centres[order].clip(*self._extremes.range()), self._counts[used][order]


class Percentiles(Histogram):
    """Clips the same share of the values at each end."""

    def __init__(self, percentile: float) -> None:
        super().__init__()
        self._percentile = percentile

    def range(self) -> Range:
        if self._percentile == 100:
            return self._extremes.range()
        centres, counts = self.bins()
        low, high = np.percentile(
            centres, [100 - self._percentile, self._percentile], weights=counts, method="inverted_cdf"
        )
        return Range(float(low), float(high))


class LeastSquaresRange(Histogram):
    """The range with the least squared error: what clipping loses against what finer steps gain."""

    SHRINK = np.geomspace(1, 1 / 64, 128)

    def range(self) -> Range:
        centres, counts = self.bins()
        extremes = self._extremes.range().with_zero()
        lows, highs = extremes.low * self.SHRINK, extremes.high * self.SHRINK
        below = np.maximum(lows[:, None] - centres, 0) ** 2 @ counts
        above = np.maximum(centres - highs[:, None], 0) ** 2 @ counts
        rounding = ((highs - lows[:, None]) / STEPS) ** 2 / 12 * counts[centres != 0].sum()
        errors = below[:, None] + above + rounding
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return Range(float(lows[low]), float(highs[high]))


class ChannelStatistics:
    """Each channel's minimum, maximum, mean and variance."""

    def __init__(self) -> None:
        self.count = 0
        self.low: np.ndarray = np.array(np.inf, np.float32)
        self.high: np.ndarray = np.array(-np.inf, np.float32)
        self.second_amax: np.ndarray = np.zeros((), np.float32)  # the second largest of the samples' magnitudes
        self._sum: np.ndarray = np.zeros(())
        self._sum_of_squares: np.ndarray = np.zeros(())
        self._ordinary: np.ndarray = np.zeros((3, 1))  # the count and those two sums, without the massive positions

    def update(self, rows: np.ndarray) -> None:
        """Takes one sample as [positions, channels]."""
        self.count += len(rows)
        low, high = rows.min(axis=0), rows.max(axis=0)
        runner_up = np.minimum(np.maximum(high, -low), np.maximum(self.high, -self.low))
        self.second_amax = np.maximum(self.second_amax, runner_up)
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        with np.errstate(over="ignore", invalid="ignore"):  # `is_usable` reports it
            sums, energies = _sums(rows), np.einsum("pc,pc->p", rows, rows)
            self._sum, self._sum_of_squares = self._sum + sums[1], self._sum_of_squares + sums[2]
            is_massive = energies > _MASSIVE * np.median(energies)
            self._ordinary = self._ordinary + (_sums(rows[~is_massive]) if is_massive.any() else sums)

    @classmethod
    def pooled(cls, parts: Sequence["ChannelStatistics"]) -> "ChannelStatistics":
        """Of several tensors of one width, taken as one."""
        whole = cls()
        whole.count = sum(each.count for each in parts)
        whole.low, whole.high = np.min([each.low for each in parts], 0), np.max([each.high for each in parts], 0)
        whole.second_amax = np.max([each.second_amax for each in parts], 0)
        whole._sum, whole._sum_of_squares = np.sum([(each._sum, each._sum_of_squares) for each in parts], 0)
        whole._ordinary = np.sum([each._ordinary for each in parts], 0)
        return whole

    @property
    def is_usable(self) -> bool:
        """False if nothing was seen, or values that no integer range can hold, such as a mask's -3.4e38."""
        return self.count > 0 and bool(np.isfinite(self._sum_of_squares).all())

    @property
    def mean(self) -> np.ndarray:
        return self._sum / self.count

    @property
    def mean_square(self) -> np.ndarray:
        return self._sum_of_squares / self.count

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self.mean_square - self.mean**2, 0)

    @property
    def ordinary_variance(self) -> np.ndarray:
        """Without the few tokens that have massive activations (Sun and others, 2024), which would dwarf the rest."""
        mean, mean_square = self._ordinary[1:] / self._ordinary[0]
        return np.asarray(np.maximum(mean_square - mean**2, 0))

    @property
    def extremes(self) -> Range:
        return Range(float(self.low.min()), float(self.high.max()))


def _sums(rows: np.ndarray) -> np.ndarray:
    """Each channel's count, sum and sum of squares."""
    return np.stack([np.full(rows.shape[1], len(rows)), rows.sum(axis=0), np.einsum("pc,pc->c", rows, rows)])
