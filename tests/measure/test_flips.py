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


def estimate(*batches):
    meter = Meter([Metric.AGREEMENT], ())
    for source, target, batch in batches:
        meter.update({"y": source}, {"y": target}, batch)
    return meter.results(1, 0)[0].estimate


@pytest.mark.parametrize(("classes", "offset"), [(1, 2), (10, 0)])
def test_the_estimate_is_the_same_however_the_samples_are_batched(classes, offset):
    source, target = (each + offset for each in scores((30, classes), 0.05, 0))
    whole = estimate((source, target, Batch({"x": source}, 30)))
    singly = [(source[[at]], target[[at]], Batch({"x": source[:1]}, 1)) for at in range(30)]
    filled = [np.vstack([each, np.full((34, classes), 1e-3, "f")]) for each in (source, target)]
    assert 0.8 < whole < 1
    assert estimate(*singly) == estimate((*filled, Batch({"x": filled[0]}, 30))) == pytest.approx(whole)


def test_the_scores_of_one_sample_need_no_batch_axis():
    source, target = scores((30, 10), 0.05, 0)
    bare = [(*pair, Batch({"x": source[:1]}, 1)) for pair in zip(source, target, strict=True)]
    assert estimate(*bare) == pytest.approx(estimate((source, target, Batch({"x": source}, 30))))


def test_noise_alone_gives_no_estimate_below_zero():
    assert estimate((*scores((8, 10), 100, 0), Batch({}, 8))) == 0
