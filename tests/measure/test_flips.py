import numpy as np
import pytest

from np_cli.data.samples import Batch
from np_cli.measure.evaluate import Meter
from np_cli.measure.metrics import Metric
from tests.quantize.graph.harness import normal


def scores(shape, noise, seed):
    exact = normal(*shape, seed=seed)
    return exact, exact + noise * normal(*shape, seed=seed + 1000)


def metered(shape, noise, seed):
    meter, (exact, noisy) = Meter([Metric.AGREEMENT], ()), scores(shape, noise, seed)
    meter.update({"y": exact}, {"y": noisy}, Batch({}, len(exact)))
    return meter


def true_share(noise):
    exact, noisy = scores((200_000, 10), noise, 999)
    return np.mean(exact.argmax(axis=1) != noisy.argmax(axis=1))


@pytest.mark.parametrize(("count", "noise"), [(32, 0.01), (32, 0.1), (2000, 0.01), (2000, 0.3)])
def test_the_bound_on_flips_holds_and_is_not_far_too_high(count, noise):
    truth, bounds = (
        true_share(noise),
        np.array([metered((count, 10), noise, seed).flips.share(2) for seed in range(40)]),
    )
    assert np.mean(bounds >= truth) >= 0.85
    assert np.median(bounds) < 2.5 * truth


def test_an_agreement_that_few_samples_show_by_luck_gets_a_lower_estimate():
    results = [metered((32, 10), 0.02, seed).results(32, 0)[0] for seed in range(100)]
    lucky = [1 - each.estimate for each in results if each.value == 1]
    assert len(lucky) > 30 and np.median(lucky) == pytest.approx(true_share(0.02), rel=0.4)


def test_some_of_a_segmenters_pixels_stand_for_all():
    assert metered((4, 10, 128, 128), 0.1, 0).flips.share() == pytest.approx(true_share(0.1), rel=0.15)
