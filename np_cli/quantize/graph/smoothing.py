"""Evening out a linear layer's input channels, so that one 8-bit range serves them all.

Two exact rewrites help. Smoothing divides each input channel by a factor and multiplies the weight's row by it.
Splitting sends the few widest channels through a small float product. Which to use, and how strongly, is chosen for
each layer by predicting its output noise from the channels' statistics, so no trial runs the model.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from np_cli.formats.ranges import STEPS, ChannelStatistics, Range, RangeObserver
from np_cli.quantize.graph.settings import Techniques

SAMPLED_OUTPUTS = 96  # of a layer's output channels: enough to predict its noise
STRENGTHS = (0.35, 0.5, 0.65)
OUTLIER_COUNTS = (8, 32)
CHANNELS_PER_OUTLIER = 24  # the float product stays a small share of the layer's work
# The noise that an extra node must remove to be worth its time, as a share of the output's variance.
WORTH_A_MULTIPLY = 4e-4
WORTH_A_FLOAT_PRODUCT = 1.5e-3
GENERATING_DISCOUNT = 1 / 8  # on both, in a model that generates


@dataclass(frozen=True)
class Balance:
    factors: np.ndarray | None  # the input is divided by these
    outliers: np.ndarray  # the channels that stay in float

    def integer_input(self, rows: np.ndarray) -> np.ndarray:
        """What the integer product must represent of [positions, channels]."""
        rows = rows if self.factors is None else rows / self.factors
        return np.delete(rows, self.outliers, axis=1) if self.outliers.size else rows

    def integer_rows(self, weight: np.ndarray) -> np.ndarray:
        """The integer product's share of [outputs, channels]."""
        factors = np.ones(weight.shape[1], np.float32) if self.factors is None else self.factors.copy()
        factors[self.outliers] = 0
        return weight * factors

    def integer_products(self, products: np.ndarray) -> np.ndarray:
        """The sums of products of every two inputs, as the integer product meets them."""
        factors = np.ones(len(products)) if self.factors is None else 1 / self.factors.astype(np.float64)
        factors[self.outliers] = 0
        return products * np.outer(factors, factors)

    def extremes(self, statistics: ChannelStatistics) -> Range:
        low, high = self.integer_input(np.stack([statistics.low, statistics.high]))
        return Range(float(low.min()), float(high.max()))


UNBALANCED = Balance(None, np.zeros(0, np.int64))


@dataclass(frozen=True)
class BalancedObserver:
    balance: Balance
    observer: RangeObserver

    def update(self, rows: np.ndarray) -> None:
        self.observer.update(self.balance.integer_input(rows))


def sample_outputs(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows[:: max(1, len(rows) // SAMPLED_OUTPUTS)])


def choose_balance(
    statistics: ChannelStatistics,
    weight: np.ndarray,
    techniques: Techniques,
    *,
    smoothing_is_free: bool,
    generates: bool = False,
) -> Balance:
    """`weight` is [outputs, channels], from `sample_outputs` of every layer that reads the input."""
    signal = float(np.square(weight).sum(axis=0) @ statistics.variance)

    def cost(balance: Balance) -> float:
        price = WORTH_A_FLOAT_PRODUCT if balance.outliers.size else 0.0
        if balance.factors is not None and not smoothing_is_free:
            price += WORTH_A_MULTIPLY
        return predicted_noise(statistics, weight, balance) + price * signal * (GENERATING_DISCOUNT if generates else 1)

    return min(_candidates(statistics, weight, techniques), key=cost)


def predicted_noise(statistics: ChannelStatistics, weight: np.ndarray, balance: Balance) -> float:
    """The output's mean squared error, taking each rounding error as uniform and independent of the others."""
    factors = 1.0 if balance.factors is None else balance.factors
    rows = balance.integer_rows(weight)
    step = balance.extremes(statistics).with_zero().width / STEPS
    # A channel much smaller than a step rounds to zero, and loses no more than all that it has.
    input_noise = np.minimum(step**2 / 12, statistics.mean_square / factors**2)
    signal = np.delete(statistics.variance / factors**2, balance.outliers).sum()
    weight_noise = np.square(np.abs(rows).max(axis=1) / 127, dtype=np.float64).sum() / 12
    return float(np.einsum("oc,oc->c", rows, rows) @ input_noise + weight_noise * signal)


def _candidates(statistics: ChannelStatistics, weight: np.ndarray, techniques: Techniques) -> Iterator[Balance]:
    # Fitted to each channel's largest value, a balance would squeeze the calibration samples into a range that the
    # next sample overflows. Fitted to the runner-up, it meets the largest as a stranger, and the range allows for one.
    reach = statistics.second_reach
    counts = [count for count in OUTLIER_COUNTS if count * CHANNELS_PER_OUTLIER <= reach.size]
    for factors in (None, *(_smoothings(reach, weight) if techniques.smoothing else ())):
        yield Balance(factors, UNBALANCED.outliers)
        widest = np.argsort(-reach if factors is None else -reach / factors)
        for count in counts if techniques.outlier_channels else ():
            yield Balance(factors, np.sort(widest[:count]))


def _smoothings(reach: np.ndarray, weight: np.ndarray) -> Iterator[np.ndarray]:
    size = np.sqrt(np.square(weight).mean(axis=0))
    if not reach.any() or not size.any():
        return
    # A channel that calibration left nearly silent may speak up later, and must not be amplified into clipping.
    reach = np.maximum(reach, np.median(reach[reach > 0]) / 2)
    size = np.maximum(size, np.median(size[size > 0]) / 8)
    for strength in STRENGTHS:
        factors = reach**strength / size ** (1 - strength)
        yield (factors / np.median(factors)).astype(np.float32)
