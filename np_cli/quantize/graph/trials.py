"""One layer at a time: the error that a precision causes at the outputs, and the time that it takes."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from np_cli.formats.precision import Precision
from np_cli.models.fidelity import Fidelity
from np_cli.models.layers import AnyLayer
from np_cli.quantize.graph.settings import ErrorMetric

Options = Mapping[AnyLayer, Sequence[Precision | None]]
LayerOption = tuple[AnyLayer, Precision | None]

MEASURING_ERRORS, TIMING = "Measuring each module's sensitivity", "Timing each module"
_NOT_FINITE = 1e30  # in place of an infinite error, so that errors can be subtracted
_TIMING_NOISE = 0.02  # of the time that is measured


@dataclass(frozen=True)
class OutputError:
    """Summed over the outputs. Each measure adds up over layers too, while their errors are small and independent."""

    noise: float = 0.0  # its power, as a share of the signal's
    mse: float = 0.0
    kld: float = 0.0

    @classmethod
    def of(cls, fidelity: Fidelity) -> "OutputError":
        outputs = [output for output in fidelity.results().values() if output.reference_finite]
        sums = (
            sum(10 ** (-each.snr / 10) for each in outputs),
            sum(each.mse for each in outputs),
            sum(each.kld for each in outputs),
        )
        return cls(*(min(total, _NOT_FINITE) for total in sums))

    def by(self, metric: ErrorMetric) -> float:
        return {ErrorMetric.SNR: self.noise, ErrorMetric.MSE: self.mse, ErrorMetric.KLD: self.kld}[metric]

    @property
    def snr(self) -> float:
        return -10 * math.log10(max(self.noise, 1e-20))


def best_seconds(runs: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The best of interleaved rounds."""
    best = [math.inf] * len(runs)
    for _ in range(rounds):
        for index, run in enumerate(runs):
            start = time.perf_counter()
            run()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def extra_seconds(runs: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """What each run takes beyond the first. A difference that is lost in the noise is a small cost, never a gain."""
    best = best_seconds(runs, rounds)
    noise = _TIMING_NOISE * best[0]
    extras = (seconds - best[0] for seconds in best[1:])
    return [0.0, *(extra if extra < -5 * noise else max(extra, noise / 2) for extra in extras)]
