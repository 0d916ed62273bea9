"""Evening out a linear layer's input channels, so that one 8-bit range serves them all.

Two exact rewrites help. SmoothQuant (Xiao et al., 2022) divides each input channel by a factor, and multiplies the
weight's column by it. As in LLM.int8() (Dettmers et al., 2022), the few outlier channels can go through a small float
matmul. Which to use, and how strongly, is chosen for each layer by predicting its output error from the channels'
statistics, so no trial runs the model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from np_cli.formats.ranges import STEPS, ChannelStatistics, Range
from np_cli.models.layers import Layer
from np_cli.quantize.graph.settings import Techniques

SAMPLED_OUTPUTS = 96  # of a layer's output channels: enough to predict its noise
ALPHAS = (0.35, 0.5, 0.65)
OUTLIER_COUNTS = (8, 32)
CHANNELS_PER_OUTLIER = 24  # the float matmul stays a small share of the layer's work
# The noise that an extra node must remove to be worth its time, as a share of the output's variance.
WORTH_A_MULTIPLY = 4e-4
WORTH_A_FLOAT_MATMUL = 1.5e-3
GENERATING_DISCOUNT = 1 / 8  # on both, in a model that generates


@dataclass(frozen=True)
class Smoothing:
    factors: np.ndarray | None  # the input is divided by these
    outliers: np.ndarray  # the channels that stay in float

    @property
    def is_identity(self) -> bool:
        return self.factors is None and not self.outliers.size

    def integer_input(self, rows: np.ndarray) -> np.ndarray:
        """The activations that the INT8 matmul receives: smoothed, with the outlier channels removed."""
        rows = rows if self.factors is None else rows / self.factors
        return np.delete(rows, self.outliers, axis=1) if self.outliers.size else rows

    def integer_rows(self, weight: np.ndarray) -> np.ndarray:
        """The weight that the INT8 matmul holds: scaled to match, with zeros for the outlier channels."""
        factors = np.ones(weight.shape[1], np.float32) if self.factors is None else self.factors.copy()
        factors[self.outliers] = 0
        return weight * factors

    def integer_hessian(self, hessian: np.ndarray) -> np.ndarray:
        """The Hessian of the activations that the INT8 matmul receives."""
        factors = np.ones(len(hessian)) if self.factors is None else 1 / self.factors.astype(np.float64)
        factors[self.outliers] = 0
        return hessian * np.outer(factors, factors)

    def extremes(self, statistics: ChannelStatistics) -> Range:
        low, high = self.integer_input(np.stack([statistics.low, statistics.high]))
        return Range(float(low.min()), float(high.max()))


NO_SMOOTHING = Smoothing(None, np.zeros(0, np.int64))


def choose_smoothing(
    statistics: ChannelStatistics,
    readers: Sequence[Layer],
    techniques: Techniques,
    *,
    smoothing_is_free: bool,
    generates: bool = False,
) -> Smoothing:
    """For the input of these linear layers: the least predicted error, counting a price for each extra node."""
    weight = np.concatenate([_some_outputs(layer.rows()) for layer in readers])
    variance = statistics.variance if generates else statistics.ordinary_variance
    signal = float(np.square(weight).sum(axis=0) @ variance)

    def cost(smoothing: Smoothing) -> float:
        price = WORTH_A_FLOAT_MATMUL if smoothing.outliers.size else 0.0
        if smoothing.factors is not None and not smoothing_is_free:
            price += WORTH_A_MULTIPLY
        return predicted_noise(statistics, variance, weight, smoothing) + price * signal * (
            GENERATING_DISCOUNT if generates else 1
        )

    return min(_candidates(statistics, weight, techniques), key=cost)


def predicted_noise(
    statistics: ChannelStatistics, variance: np.ndarray, weight: np.ndarray, smoothing: Smoothing
) -> float:
    """The output's mean squared error, taking each rounding error as uniform and independent of the others."""
    factors = 1.0 if smoothing.factors is None else smoothing.factors
    rows = smoothing.integer_rows(weight)
    step = smoothing.extremes(statistics).with_zero().width / STEPS
    # A channel much smaller than a step rounds to zero, and loses no more than all that it has.
    input_noise = np.minimum(step**2 / 12, statistics.mean_square / factors**2)
    signal = np.delete(variance / factors**2, smoothing.outliers).sum()
    weight_noise = np.square(np.abs(rows).max(axis=1) / 127, dtype=np.float64).sum() / 12
    return float(np.einsum("oc,oc->c", rows, rows) @ input_noise + weight_noise * signal)


def _some_outputs(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows[:: max(1, len(rows) // SAMPLED_OUTPUTS)])


def _candidates(statistics: ChannelStatistics, weight: np.ndarray, techniques: Techniques) -> Iterator[Smoothing]:
    # Factors that are fitted to each channel's largest value squeeze the calibration samples into a range that the
    # next sample overflows. So they are fitted to the second largest, and the largest stands in for an unseen sample.
    amax = statistics.second_amax
    counts = [count for count in OUTLIER_COUNTS if count * CHANNELS_PER_OUTLIER <= amax.size]
    for factors in (None, *(_smoothquant_factors(amax, weight) if techniques.smoothing else ())):
        yield Smoothing(factors, NO_SMOOTHING.outliers)
        widest = np.argsort(-amax if factors is None else -amax / factors)
        for count in counts if techniques.outlier_channels else ():
            yield Smoothing(factors, np.sort(widest[:count]))


def _smoothquant_factors(amax: np.ndarray, weight: np.ndarray) -> Iterator[np.ndarray]:
    size = np.sqrt(np.square(weight).mean(axis=0))
    if not amax.any() or not size.any():
        return
    # A channel that calibration left near zero may be larger on other inputs, and must not be amplified into clipping.
    amax = np.maximum(amax, np.median(amax[amax > 0]) / 2)
    size = np.maximum(size, np.median(size[size > 0]) / 8)
    for alpha in ALPHAS:
        factors = amax**alpha / size ** (1 - alpha)
        yield (factors / np.median(factors)).astype(np.float32)
