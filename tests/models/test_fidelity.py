import math

import numpy as np
import pytest
from scipy import spatial, special, stats

from np_cli.data.samples import Batch
from np_cli.models.error_measures import Channel
from np_cli.models.fidelity import Fidelity


def compare(reference, actual, step=None, **batch):
    fidelity, step = Fidelity(), step or len(reference)
    for start in range(0, len(reference), step):
        expected, found = reference[start : start + step], actual[start : start + step]
        fidelity.update({"y": expected}, {"y": found}, Batch(**{"inputs": {"x": found}, "size": len(found)} | batch))
    return fidelity.results()["y"]


def noisy(*shape, seed=0):
    generator = np.random.default_rng(seed)
    reference = generator.standard_normal(shape)
    return reference, reference + 0.1 * generator.standard_t(5, shape)


@pytest.mark.parametrize("step", [1, 7, 300])
def test_streamed_measures_equal_scipys(step):
    reference, actual = noisy(300, 21)
    error, result = actual - reference, compare(reference, actual, step)
    by_channel = 10 * np.log10((reference**2).sum(0) / (error**2).sum(0))
    assert result.snr == pytest.approx(20 * np.log10(np.linalg.norm(reference) / np.linalg.norm(error)))
    assert result.worst_channel_snr == pytest.approx(by_channel.min())
    assert (result.mse, result.mae) == pytest.approx(((error**2).mean(), np.abs(error).mean()))
    divergences = stats.entropy(special.softmax(reference, 1), special.softmax(actual, 1), axis=1)
    assert result.kld == pytest.approx(divergences.mean())
    assert result.cosine == pytest.approx(1 - np.mean(list(map(spatial.distance.cosine, reference, actual))))
    assert result.agreement == pytest.approx((reference.argmax(1) == actual.argmax(1)).mean())
    assert result.kurtosis == pytest.approx(stats.kurtosis(error, axis=None, fisher=False))
    assert result.pctl_max == pytest.approx(np.percentile(np.abs(error), 99.9, method="inverted_cdf"), rel=0.006)


@pytest.mark.parametrize("array", [noisy(4, 5)[0], np.zeros((4, 5)), np.array([[1.0, -np.inf]]), np.ones((1, 0))])
def test_equal_outputs_are_perfect(array):
    result = compare(array, array)
    assert (result.snr, result.worst_channel_snr, result.agreement, result.finite) == (200, 200, 1, True)
    assert (result.mse, result.kld, result.pctl_max, result.kurtosis, result.cosine) == pytest.approx((0, 0, 0, 0, 1))


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_detectors_zeroed_scores_show_in_the_worst_channel(channels_first):
    reference = np.random.default_rng(0).random((2, 100, 6)) * [640, 640, 640, 640, 1, 1]
    actual = reference * [1, 1, 1, 1, 1, 0]
    result = compare(*(array.transpose(0, 2, 1) if channels_first else array for array in (reference, actual)))
    assert result.snr > 50
    assert (result.worst_channel_snr, result.lost_channel) == (0, Channel(1 if channels_first else -1, 5, 0))


@pytest.mark.parametrize("shape", [(3, 4, 5), (3, 4)])
def test_padding_and_filler_never_count(shape):
    reference, actual = noisy(*shape)
    mask = np.array([[1, 1, 1, 0], [1, 1, 0, 0], [1, 1, 1, 1]], bool)
    batch = {"size": 2, "token_mask": mask, "token_outputs": frozenset("y")}
    clean = compare(reference, actual, **batch)
    counted = reference[:2][mask[:2]], actual[:2][mask[:2]]
    assert clean.mse == pytest.approx(((counted[0] - counted[1]) ** 2).mean())
    actual[~mask] = actual[2] = np.nan
    assert compare(reference, actual, **batch) == clean


def test_as_many_classes_as_tokens_are_not_masked():
    reference, actual = noisy(2, 3)
    assert compare(reference, actual, token_mask=np.tri(2, 3, dtype=bool)) == compare(reference, actual)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_makes_everything_worst(value):
    reference, actual = noisy(4, 3)
    actual[0, 0] = value
    result = compare(reference, actual, step=1)
    assert (result.finite, result.reference_finite, result.snr, result.agreement) == (False, True, -math.inf, 0)


def test_another_shape_is_a_problem_and_is_never_broadcast():
    assert "shape" in compare(np.ones((2, 3)), np.ones((2, 1))).problem


def test_probabilities_are_not_softmaxed_again():
    reference, actual = (special.softmax(logits, 1) for logits in noisy(9, 4))
    assert compare(reference, actual).kld == pytest.approx(stats.entropy(reference, actual, axis=1).mean())


@pytest.mark.parametrize(
    ("reference", "actual"), [([[0.2], [0.9]], [[0.6], [0.8]]), ([[-2.0], [0.9]], [[1.0], [0.1]]), ([3, 4], [3, 5])]
)
def test_agreement_of_a_lone_score_or_class(reference, actual):
    assert compare(np.array(reference), np.array(actual)).agreement == 0.5


def test_one_frame_of_a_long_sequence_is_no_lost_channel_but_one_feature_is():
    reference = np.random.default_rng(0).normal(size=(2, 300, 32))
    assert compare(reference, reference * (np.arange(300) != 7)[:, None]).lost_channel is None
    assert compare(reference, reference * (np.arange(32) != 7)).lost_channel.index == 7


@pytest.mark.parametrize(("swamped", "is_lost"), [(1, False), (100, True)])
def test_one_swamped_class_among_a_thousand_is_no_lost_channel(swamped, is_lost):
    expected = np.random.default_rng(0).normal(size=(16, 1000))
    found, fidelity = expected * (np.arange(1000) >= swamped), Fidelity()
    fidelity.update({"y": expected}, {"y": found}, Batch({}, 16))
    assert (fidelity.results()["y"].lost_channel is not None) == is_lost
