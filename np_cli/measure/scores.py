"""A language model's score, kept window by window or question by question, so that two models can be paired."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from np_cli.measure.intervals import PairedScore, paired_score

_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Scores:
    """The score is sum(values) / sum(weights), or e to that power. It is plain data, which JSON can hold."""

    name: str
    values: tuple[float, ...]
    weights: tuple[float, ...]
    higher_is_better: bool
    exponential: bool = False

    @property
    def value(self) -> float:
        return self._shown(math.fsum(self.values) / math.fsum(self.weights))

    def __len__(self) -> int:
        return len(self.values)

    def __add__(self, later: "Scores") -> "Scores":
        return replace(self, values=self.values + later.values, weights=self.weights + later.weights)

    def __getitem__(self, part: slice) -> "Scores":
        return replace(self, values=self.values[part], weights=self.weights[part])

    def _shown(self, mean: float) -> float:
        return mean if not self.exponential else math.inf if mean > _LARGEST_EXPONENT else math.exp(mean)


def paired(source: Scores, target: Scores, seed: int = 0) -> PairedScore:
    """Both scores on the same samples, in the same order, and a 95% interval for target - source.

    Right-or-wrong scores get the bootstrap that accuracies get. Others get Student's interval for a ratio of sums,
    which has no ends (they are infinite) with one sample.
    """
    if set(source.weights) == {1} and not source.exponential and {*source.values, *target.values} <= {0, 1}:
        pairs = zip(source.values, target.values, strict=True)
        return paired_score(Counter((((0, int(a), 1),), ((0, int(b), 1),)) for a, b in pairs), seed)
    differences, weights = np.subtract(target.values, source.values), np.array(source.weights)
    if len(source) < 2 or not np.isfinite(differences).all():
        return PairedScore(source.value, target.value, (-math.inf, math.inf))
    mean = differences.sum() / weights.sum()
    error = np.std(differences - mean * weights, ddof=1) * math.sqrt(len(source)) / weights.sum()
    reach, start = _student(len(source) - 1) * error, math.fsum(source.values) / weights.sum()
    if not source.exponential and all(float(each).is_integer() for each in (*source.values, *target.values)):
        reach = max(reach, 3 / weights.sum())  # counts that never differ could still do so this rarely
    low, high = (source._shown(float(start + mean + side * reach)) - source.value for side in (-1, 1))
    return PairedScore(source.value, target.value, (low, high))


def _student(degrees: int) -> float:
    """The 97.5th percentile of Student's t: tabulated up to 4 degrees, then by its series in 1 / degrees."""
    if degrees <= 4:
        return (12.706, 4.303, 3.182, 2.776)[degrees - 1]
    return 1.959964 + 2.372272 / degrees + 2.822499 / degrees**2 + 2.555849 / degrees**3 + 1.589534 / degrees**4
