"""Measures of the difference between two arrays, each kept in memory that does not grow with the data."""

import math
from dataclasses import dataclass

import numpy as np

from np_cli.models.quality import RUINED_BELOW_DB, RUINED_CHANNEL_BELOW_DB

SNR_CAP = 200.0
_BINS_PER_OCTAVE = 128
_OCTAVES = 150  # each way from 1, which covers float32
_FEWEST_VALUES = 8  # with fewer, a channel may be near zero by chance
_DEAD_BELOW = 1e-12  # of the strongest channel's energy
_BY_CHANCE = 0.02  # of a group; among a thousand classes, a few are near zero on the samples at hand
_SCALE_GAP = 16.0  # between the energies of two groups of channels, such as boxes and scores


def snr_db(signal: float, noise: float) -> float:
    """The SNR, from the sums of squares of a reference and of its error; within 200 dB of zero."""
    if noise == 0:
        return SNR_CAP
    if signal == 0:
        return -SNR_CAP
    return max(-SNR_CAP, min(SNR_CAP, 10 * (math.log10(signal) - math.log10(noise))))


def cosines(reference: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """The cosine similarity of each pair of rows. Two zero rows are alike, and a zero row is unlike any other."""
    lengths = np.linalg.norm(reference, axis=1) * np.linalg.norm(actual, axis=1)
    alike = (reference == actual).all(axis=1).astype(np.float64)
    return np.divide((reference * actual).sum(axis=1), lengths, out=alike, where=lengths > 0).clip(-1, 1)


def kl_divergences(reference: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """KL(reference || actual) of each pair of rows, in nats.

    Rows are logits, unless the reference's are all probabilities already. A lone score stands for two classes.
    """
    if reference.shape[1] == 1:
        reference, actual = (np.hstack([np.zeros_like(scores), scores]) for scores in (reference, actual))
    elif (reference >= 0).all() and np.allclose(reference.sum(axis=1), 1, atol=1e-3):
        reference, actual = (np.log(scores.clip(min=1e-12)) for scores in (reference, actual))
    return logit_divergences(reference, actual)


def logit_divergences(reference: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """KL(reference || actual), for rows that are known to be logits."""
    log_p, log_q = (log_softmax(scores).clip(min=-1e30) for scores in (reference, actual))
    return (np.exp(log_p) * (log_p - log_q)).sum(axis=-1).clip(min=0)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # a broken model's NaN is reported, not warned of
        shifted = logits - logits.max(axis=-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


class RunningMoments:
    """The first four moments of a stream, taken about its first mean so that an offset costs no precision."""

    def __init__(self) -> None:
        self._origin = 0.0
        self._sums = np.zeros(5)

    def update(self, values: np.ndarray) -> None:
        if not self._sums[0]:
            self._origin = float(values.mean())
        centred = values.ravel() - self._origin
        squares = centred * centred
        self._sums += [centred.size, centred.sum(), squares.sum(), (squares * centred).sum(), (squares**2).sum()]

    def kurtosis(self) -> float:
        """Pearson's kurtosis, which is 3 for Gaussian noise; 0 for a constant."""
        _, mean, second, third, fourth = self._sums / max(self._sums[0], 1)
        variance = second - mean**2
        if variance**2 <= 0:
            return 0.0
        return float((fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4) / variance**2)


class Magnitudes:
    """Percentiles of a stream of absolute values, to within 0.6%, from a histogram of their logarithms."""

    def __init__(self) -> None:
        self.largest = 0.0
        self._counts = np.zeros(2 * _OCTAVES * _BINS_PER_OCTAVE + 1, np.int64)

    def update(self, magnitudes: np.ndarray) -> None:
        self.largest = max(self.largest, float(magnitudes.max()))
        octaves = np.log2(magnitudes.ravel().clip(2.0**-_OCTAVES, 2.0**_OCTAVES)) + _OCTAVES
        counts = np.bincount(np.ceil(octaves * _BINS_PER_OCTAVE).astype(np.int64))
        self._counts[: len(counts)] += counts

    def percentile(self, percent: float) -> float:
        cumulative = self._counts.cumsum()
        index = int(np.searchsorted(cumulative, cumulative[-1] * percent / 100))
        return min(self.largest, 2.0 ** (index / _BINS_PER_OCTAVE - _OCTAVES)) if index else 0.0


@dataclass(frozen=True)
class Channel:
    axis: int
    index: int
    snr: float


class ChannelErrors:
    """The error of each channel along one axis, which a good overall SNR can hide."""

    def __init__(self, axis: int, size: int) -> None:
        self.axis, self.size = axis, size
        self._signal, self._noise, self._nonzero = np.zeros((3, size))

    def update(self, signal: np.ndarray, noise: np.ndarray) -> None:
        """Takes the squares of the source's values and of the errors."""
        others = tuple(each for each in range(signal.ndim) if each != self.axis % signal.ndim)
        self._signal += signal.sum(axis=others)
        self._noise += noise.sum(axis=others)
        self._nonzero += np.count_nonzero(signal, axis=others)

    def worst(self) -> Channel | None:
        """The channel with the lowest SNR. One with no signal has none; its noise still counts overall."""
        return self._worst_of(np.flatnonzero(self._signal))

    def lost(self) -> Channel | None:
        """A channel of which nothing is left, and whose error is large beside the channels of its own scale.

        So a detector's scores are lost when they round to zero beside its boxes, while the weakest of many like
        features, which ordinary noise swamps, is not.
        """
        alive = np.flatnonzero((self._nonzero >= _FEWEST_VALUES) & (self._signal > _DEAD_BELOW * self._signal.max()))
        if not alive.size:
            return None
        by_energy = alive[np.argsort(self._signal[alive])]
        energies = self._signal[by_energy]
        groups = np.split(by_energy, np.flatnonzero(energies[1:] > _SCALE_GAP * energies[:-1]) + 1)
        tolerated = 10 ** (-RUINED_BELOW_DB / 10)
        noisy = [group[self._noise[group] > tolerated * np.median(self._signal[group])] for group in groups]
        lost = [each[self._signal[each] < 10 ** (RUINED_CHANNEL_BELOW_DB / 10) * self._noise[each]] for each in noisy]
        counted = [each for each, group in zip(lost, groups, strict=True) if len(each) >= _BY_CHANCE * len(group)]
        return self._worst_of(np.concatenate(counted)) if counted else None

    def _worst_of(self, indices: np.ndarray) -> Channel | None:
        if not indices.size:
            return None
        index = int(indices[(self._noise[indices] / self._signal[indices]).argmax()])
        return Channel(self.axis, index, snr_db(self._signal[index], self._noise[index]))
