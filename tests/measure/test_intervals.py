from collections import Counter

import numpy as np
import pytest
from scipy import stats

from np_cli.measure.intervals import paired_score

RIGHT, WRONG = ((0, 1, 1),), ((0, 0, 1),)


def interval(same, lost, gained):
    return paired_score(+Counter({(RIGHT, RIGHT): same, (RIGHT, WRONG): lost, (WRONG, RIGHT): gained})).interval


@pytest.mark.parametrize("lost", [0, 1, 3, 40])
def test_with_only_losses_the_lower_end_is_clopper_pearsons(lost):
    exact = stats.binomtest(lost, 400).proportion_ci().high
    low, high = interval(400 - lost, lost, 0)
    assert -low == pytest.approx(exact, rel=0.12)
    assert high > -lost / 400


def test_many_differences_give_the_normal_interval():
    differences = np.repeat([0, -1, 1], [9000, 600, 400])
    expected = stats.norm.interval(0.95, differences.mean(), stats.sem(differences))
    assert interval(9000, 600, 400) == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("samples", "loss", "gain"), [(20, 0.1, 0), (100, 0.01, 0), (400, 0.01, 0.005), (50, 0.2, 0.1)]
)
def test_the_true_difference_is_covered(samples, loss, gain):
    draws = np.random.default_rng(0).multinomial(samples, [1 - loss - gain, loss, gain], 200)
    ends = np.array([interval(*draw) for draw in draws.tolist()])
    assert ((ends[:, 0] <= gain - loss) & (gain - loss <= ends[:, 1])).mean() >= 0.94
