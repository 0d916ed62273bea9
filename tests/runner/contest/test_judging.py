from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from np_cli.report.model import MetricReport
from np_cli.report.winner import wilson_interval
from np_cli.runner.contest.judging import _expected, is_unlucky


def accuracy(value, interval, name="ACCURACY", samples=64):
    fields = {"source_model": "", "target_model": "", "note": None, "random_inputs": False}
    return MetricReport(
        name=name, source_value=0.9, value=value, samples=samples, difference_interval=interval, **fields
    )


@pytest.mark.parametrize("noise", [0.3, 0.6])
def test_the_estimated_loss_is_that_of_a_calibrated_classifier(noise):
    random = np.random.default_rng(0)
    scores = random.normal(size=(200_000, 2)) * 3
    noisy, odds = (
        scores + random.normal(size=scores.shape) * noise,
        np.exp(scores) / np.exp(scores).sum(1, keepdims=True),
    )
    lost = (odds.max(axis=1) - np.take_along_axis(odds, noisy.argmax(axis=1)[:, None], 1)[:, 0]).mean()
    divergence = stats.entropy(odds, np.exp(noisy), axis=1).mean()
    assert 0.9 - _expected(accuracy(0.9, (-0.5, 0.5), samples=len(scores)), divergence) == pytest.approx(lost, rel=0.1)


def test_on_few_samples_the_estimate_seldom_falls_below_the_loss():
    """One sample's KLD has a long tail, so most small sets measure less than its mean."""
    means = np.random.default_rng(0).gamma(0.25, 0.04, size=(1000, 32)).mean(axis=1)
    losses = np.array([0.9 - _expected(accuracy(0.9, (-0.5, 0.5), samples=32), each) for each in means])
    assert (means < 0.01).mean() > 0.5 and (losses < 0.005).mean() < 0.3


def test_enough_samples_outweigh_the_estimate_and_other_scores_get_a_standard_error():
    assert _expected(accuracy(0.9, (-0.004, 0.004)), 0.2) == pytest.approx(0.896)
    assert _expected(accuracy(0.89, (-0.03, 0.01), "NDCG@10"), None) == pytest.approx(0.88)
    assert _expected(accuracy(0.91, (-0.01, 0.03), "WER"), None) == pytest.approx(0.92)


@pytest.mark.parametrize(
    ("missed", "divergence", "expected"),
    [
        (accuracy(0.885, (-0.04, 0.0)), 0.002, True),
        (accuracy(0.885, (-0.04, 0.0)), 0.03, False),  # it is expected to lose that much
        (accuracy(0.885, (-0.02, -0.01)), 0.002, False),  # the miss is certain
        (accuracy(0.885, (-0.04, 0.0)), None, False),
        (accuracy(0.885, (-0.04, 0.0), "NDCG@10"), 0.002, False),
        (accuracy(0.895, (-0.04, 0.0)), 0.002, False),  # it is no miss
    ],
)
def test_a_miss_is_bad_luck_only_if_the_interval_and_the_divergence_both_say_so(missed, divergence, expected):
    verdict = SimpleNamespace(name=missed.name, threshold=0.891, met=missed.value >= 0.891)
    entry = SimpleNamespace(metrics=[missed, accuracy(divergence, None, "KLD")], requirements=[verdict])
    assert is_unlucky(SimpleNamespace(evaluate=[entry], unmet=lambda: [verdict] * (not verdict.met))) == expected


def test_a_language_models_divergence_gets_a_standard_error():
    metric = accuracy(0.02, None, "KLD").model_copy(update={"source_value": None, "value_interval": (0.01, 0.03)})
    assert _expected(metric, 0.02) == pytest.approx(0.025)


def test_an_agreement_is_judged_by_its_estimate():
    assert _expected(accuracy(1.0, None, "AGREEMENT").model_copy(update={"estimate": 0.98}), None) == 0.98


@pytest.mark.parametrize(("same", "count"), [(64, 64), (60, 64), (1, 10)])
def test_the_interval_of_an_agreement_is_wilsons(same, count):
    expected = stats.binomtest(same, count).proportion_ci(method="wilson")
    assert wilson_interval(same / count, count) == pytest.approx(tuple(expected), abs=1e-4)
