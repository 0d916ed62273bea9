"""How far each layer's output is from the float model's, with the error of every layer before it."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np

from np_cli.data.samples import Samples
from np_cli.models.error_measures import snr_db
from np_cli.quantize.graph.observe import Activations, Tap

TRACED_SAMPLES = 2
_MOST_POSITIONS = 256  # of a sample, evenly spaced, since every layer's are held at once


Observing = Callable[[Collection[Tap], Samples], AbstractContextManager[Activations]]


@dataclass
class _Recording:
    samples: list[np.ndarray] = field(default_factory=list)

    def update(self, rows: np.ndarray) -> None:
        self.samples.append(rows[:: -(-len(rows) // _MOST_POSITIONS)].copy())


def output_snrs(before: Observing, after: Observing, taps: Sequence[Tap], samples: Samples) -> dict[Tap, float | None]:
    """The SNR of float32 tensors that both models have. The models are loaded one after the other."""

    def record(observing: Observing) -> dict[Tap, _Recording]:
        recordings = {tap: _Recording() for tap in taps}
        with observing(taps, samples.take(TRACED_SAMPLES)) as activations:
            activations.run({tap: [each] for tap, each in recordings.items()}, "Measuring each layer's error")
        return recordings

    if not taps:
        return {}
    expected, actual = record(before), record(after)
    return {tap: _snr(expected[tap], actual[tap]) for tap in taps}


def _snr(expected: _Recording, actual: _Recording) -> float | None:
    """None where shapes follow values, as after a detector's threshold, or where a value is not finite."""
    if not expected.samples or [each.shape for each in expected.samples] != [each.shape for each in actual.samples]:
        return None
    wanted, found = (np.concatenate(each.samples, axis=None, dtype=np.float64) for each in (expected, actual))
    if not (np.isfinite(wanted).all() and np.isfinite(found).all()):
        return None
    return round(snr_db(np.square(wanted).sum(), np.square(found - wanted).sum()), 2)
