"""Judging a candidate against the baseline, sample by sample."""

import math
from dataclasses import dataclass

from np_cli.measure.scores import Scores, paired

_LOOKS = (8, 4, 2)  # a candidate may be stopped after an eighth, a quarter or half of the samples
_STOPPING_WIDTH = 1.5  # times the 95% interval: about three standard errors, since there are several looks
_NEAR_ZERO = 0.05
_FEW_RIGHT = 10


@dataclass(frozen=True)
class DropBudget:
    max_drop: float
    is_relative: bool = True  # or else in the metric's own unit

    def show(self, drop: float) -> str:
        return f"{drop:.2%}" if self.is_relative else f"{drop:.3g} nats"


@dataclass(frozen=True)
class MixVerdict:
    """A drop is positive where the candidate is worse. Both values are over the same samples."""

    value: float
    baseline_value: float
    drop: float
    drop_interval: tuple[float, float]  # 95%
    samples: int
    passed: bool
    is_certain: bool  # the whole interval is on one side of the budget

    @property
    def is_certain_pass(self) -> bool:
        return self.passed and self.is_certain


def judge(baseline: Scores, candidate: Scores, budget: DropBudget) -> MixVerdict:
    """The candidate's drop from the baseline. It may have answered only the first few of the baseline's samples."""
    count = len(candidate)
    if not math.isfinite(candidate.value):
        return MixVerdict(candidate.value, baseline[:count].value, math.inf, (math.inf, math.inf), count, False, True)
    score = paired(baseline[:count], candidate)
    # The whole baseline sets the unit: that of a few samples may be zero.
    unit = (-1 if baseline.higher_is_better else 1) * (abs(baseline.value) if budget.is_relative else 1)
    if baseline.exponential and budget.is_relative:
        unit = math.copysign(score.source, unit)
    drop, (low, high) = (score.target - score.source) / unit + 0.0, sorted(end / unit for end in score.interval)
    passed = drop <= budget.max_drop or math.isclose(drop, budget.max_drop)
    is_certain = high <= budget.max_drop if passed else low > budget.max_drop
    return MixVerdict(score.target, score.source, drop, (low, high), count, passed, is_certain)


def is_hopeless(verdict: MixVerdict, budget: DropBudget) -> bool:
    """Whether the drop is so far over the budget that the remaining samples need not be evaluated."""
    if math.isinf(verdict.drop):
        return True
    return verdict.drop - _STOPPING_WIDTH * (verdict.drop - verdict.drop_interval[0]) > budget.max_drop


def looks(samples: int, fewest: int) -> list[int]:
    """The counts of samples after which a verdict is drawn. The last is all of them."""
    return sorted({*(max(samples // part, fewest) for part in _LOOKS if samples // 2 >= fewest), samples})


def why_unusable(baseline: Scores) -> str | None:
    """Why no relative drop from this baseline can be judged, if so."""
    value, right = baseline.value, math.fsum(baseline.values)
    if not math.isfinite(value):
        return f"The unquantized model's {baseline.name} is {value}, so no drop can be judged."
    if value == 0 or (baseline.higher_is_better and abs(value) < _NEAR_ZERO and right < _FEW_RIGHT):
        return (
            f"The baseline's {baseline.name} is {value:.3g} on {len(baseline)} samples: too near zero to judge a drop."
        )
    return None


def why_coarse(baseline: Scores, budget: DropBudget) -> str | None:
    """A warning, where a single question is worth more than the whole budget."""
    right = math.fsum(baseline.values)
    if not baseline.higher_is_better or not {*baseline.values} <= {0, 1} or right * budget.max_drop >= 1:
        return None
    return (
        f"The baseline gets {right:.0f} of {len(baseline)} questions right, so one question is a drop of "
        f"{1 / right:.1%}: too few to judge a drop of {budget.show(budget.max_drop)} reliably."
    )
