"""The error of each channel of an output, which a good overall SNR can hide."""

from dataclasses import dataclass

import numpy as np

from np_cli.models.error_measures import snr_db
from np_cli.models.quality import RUINED_BELOW_DB, RUINED_CHANNEL_BELOW_DB

_FEWEST_VALUES = 8  # with fewer, a channel may be near zero by chance
_DEAD_BELOW = 1e-12  # of the strongest channel's energy
_SCALE_GAP = 16.0  # between the energies of two groups of channels, such as boxes and scores


@dataclass(frozen=True)
class Channel:
    axis: int
    index: int
    snr: float


class ChannelErrors:
    """Running sums along one axis."""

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
        worst = self._worst_of(np.concatenate(noisy))
        return worst if worst and worst.snr < RUINED_CHANNEL_BELOW_DB else None

    def _worst_of(self, indices: np.ndarray) -> Channel | None:
        if not indices.size:
            return None
        index = int(indices[(self._noise[indices] / self._signal[indices]).argmax()])
        return Channel(self.axis, index, snr_db(self._signal[index], self._noise[index]))
