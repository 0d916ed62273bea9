"""A score of two models on the same samples, with an interval for their difference.

A score is a ratio of sums, averaged over groups: accuracy has one group, and macro F1 has one a class. The
interval comes from a paired bootstrap over samples. A plain bootstrap claims certainty when no sample differs, so
each end also counts one imagined sample that differs in that end's direction. For a single proportion, that is
how the Clopper-Pearson interval arises.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

_DRAWS = 4000

Tally = tuple[tuple[int, int, int], ...]
"""What one sample adds for one model: (group, numerator, denominator) for each group that it touches."""


@dataclass(frozen=True)
class PairedScore:
    source: float
    target: float
    interval: tuple[float, float]  # 95%, of target - source


def paired_score(tallies: Counter[tuple[Tally, Tally]], seed: int = 0) -> PairedScore:
    """`tallies` counts the samples that gave each pair of the source's and the target's tally."""
    entries = [entry for pair in tallies for tally in pair for entry in tally if entry[2]]
    if not entries:
        return PairedScore(0.0, 0.0, (-1.0, 1.0))
    groups = {group: index for index, group in enumerate(sorted({entry[0] for entry in entries}))}
    generator = np.random.default_rng(seed)
    # [model, numerator or denominator, group, draw], where draw 0 is the data as it is
    sums = np.zeros((2, 2, len(groups), 1 + _DRAWS), np.float32 if len(groups) > 100 else np.float64)
    counted = 0
    for pair, count in sorted(tallies.items()):
        weights = np.concatenate([[count], generator.poisson(count, _DRAWS)])
        counted += count * any(entry[2] for tally in pair for entry in tally)
        for model, tally in enumerate(pair):
            for group, numerator, denominator in tally:
                if denominator:
                    sums[model, 0, groups[group]] += numerator * weights
                    sums[model, 1, groups[group]] += denominator * weights

    # The imagined sample is as large as a typical one, and is spread over the groups.
    typical = sums[:, 1, :, 0].sum() / 2 / counted / len(groups)
    imagined = np.concatenate([[0], generator.exponential(typical, _DRAWS)]).astype(sums.dtype)
    low = _scores(sums[1], 0, imagined) - _scores(sums[0], imagined, imagined)
    high = _scores(sums[1], imagined, imagined) - _scores(sums[0], 0, imagined)
    source, target = (float(_scores(sums[model, ..., :1].astype(np.float64), 0, 0)[0]) for model in (0, 1))
    ends = min(np.quantile(low[1:], 0.025), target - source), max(np.quantile(high[1:], 0.975), target - source)
    return PairedScore(source, target, (float(ends[0]), float(ends[1])))


def _scores(sums: np.ndarray, more_numerator: np.ndarray | int, more_denominator: np.ndarray | int) -> np.ndarray:
    """For each draw, the mean ratio of the groups that occur in it."""
    numerators, denominators = sums
    occurs = denominators > 0 if len(denominators) > 1 else denominators + more_denominator > 0
    ratios = np.divide(
        numerators + more_numerator, denominators + more_denominator, out=np.zeros_like(numerators), where=occurs
    )
    return ratios.sum(axis=0) / occurs.sum(axis=0).clip(min=1)
