import math

import numpy as np
import pytest

from np_cli.measure.scores import Scores
from np_cli.search.verdicts import DropBudget, is_hopeless, judge, looks, why_coarse, why_unusable


def accuracy(right):
    return Scores("acc", tuple(map(float, right)), (1,) * len(right), higher_is_better=True)


def perplexity(losses):
    return Scores("ppl", tuple(100 * loss for loss in losses), (100,) * len(losses), False, exponential=True)


def test_the_budget_is_relative_and_includes_its_edge():
    baseline = accuracy([1] * 50 + [0] * 50)
    assert judge(baseline, accuracy([1] * 49 + [0] * 51), DropBudget(0.02)).passed
    verdict = judge(baseline, accuracy([1] * 48 + [0] * 52), DropBudget(0.02))
    assert (verdict.passed, verdict.is_certain, verdict.drop) == (False, False, pytest.approx(0.04))
    assert verdict.drop_interval[0] < 0.02 < verdict.drop < verdict.drop_interval[1]
    assert judge(baseline, accuracy([1] * 60 + [0] * 40), DropBudget(0)).drop == pytest.approx(-0.2)


def test_pairing_sees_a_drop_far_smaller_than_the_spread_between_windows():
    losses = np.random.default_rng(0).normal(3, 0.5, 16)
    worse = perplexity(losses + math.log(1.03) + np.resize([0.001, -0.001], 16))
    verdict = judge(perplexity(losses), worse, DropBudget(0.02))
    assert (verdict.passed, verdict.is_certain, verdict.drop) == (False, True, pytest.approx(0.03))
    assert judge(perplexity(losses), worse[:4], DropBudget(0.02)).drop == pytest.approx(0.03)


def test_a_divergence_is_bounded_in_nats():
    zero, found = (Scores("kld", values, (10, 10), False) for values in ((0.0, 0.0), (0.1, 0.3)))
    assert judge(zero, found, DropBudget(0.021, is_relative=False)).passed
    assert not judge(zero, found, DropBudget(0.019, is_relative=False)).passed


@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_a_broken_candidate_fails_at_once(broken):
    verdict = judge(perplexity([3, 3, 3]), perplexity([3, broken]), DropBudget(0.5))
    assert not verdict.passed
    assert is_hopeless(verdict, DropBudget(0.5))


def test_early_stopping_spares_a_candidate_at_the_budget_and_catches_a_bad_one():
    generator, budget, baseline = np.random.default_rng(0), DropBudget(0.02), perplexity([3.0] * 64)

    def stopped(drop):
        candidate = perplexity(generator.normal(3 + math.log1p(drop), 0.02, 64))
        return any(is_hopeless(judge(baseline, candidate[:count], budget), budget) for count in looks(64, 4)[:-1])

    assert sum(stopped(0.02) for _ in range(400)) <= 8
    assert all(stopped(0.06) for _ in range(50))


def test_looks():
    assert [looks(1319, 32), looks(16, 4), looks(40, 32), looks(1, 4)] == [[164, 329, 659, 1319], [4, 8, 16], [40], [1]]


def test_a_baseline_that_cannot_carry_a_verdict_is_named():
    assert "too near zero" in why_unusable(accuracy([0] * 20))
    assert "too near zero" in why_unusable(accuracy([1] * 2 + [0] * 98))
    assert "nan" in why_unusable(perplexity([math.nan]))
    few = accuracy([1] * 5 + [0] * 15)
    assert why_unusable(few) is None
    assert "one question is a drop of 20.0%" in why_coarse(few, DropBudget(0.02))
    assert why_coarse(few, DropBudget(0.2)) is None
