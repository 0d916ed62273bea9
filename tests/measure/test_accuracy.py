import numpy as np
import pytest
from sklearn import metrics

from np_cli.data.samples import Batch
from np_cli.errors import InputError
from np_cli.measure.accuracy import Accuracy
from np_cli.measure.metrics import Metric

TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")


def score(metric, source, target, labels, names=()):
    accuracy = Accuracy(metric, names)
    for start in range(0, len(labels), 7):
        part = slice(start, start + 7)
        accuracy.update({"y": source[part]}, {"y": target[part]}, Batch({}, len(labels[part]), labels[part]))
    return accuracy.result()


@pytest.mark.parametrize(
    ("metric", "classes", "oracle"),
    [
        (Metric.TOP1_ACCURACY, 8, lambda labels, scores: metrics.accuracy_score(labels, scores.argmax(1))),
        (Metric.TOP5_ACCURACY, 8, lambda labels, scores: metrics.top_k_accuracy_score(labels, scores, k=5)),
        (Metric.F1, 2, lambda labels, scores: metrics.f1_score(labels, scores.argmax(1))),
        (Metric.F1, 8, lambda labels, scores: metrics.f1_score(labels, scores.argmax(1), average="macro")),
        (Metric.F1, 150, lambda labels, scores: metrics.f1_score(labels, scores.argmax(1), average="macro")),
    ],
)
def test_scores_equal_scikit_learns(metric, classes, oracle):
    generator = np.random.default_rng(0)
    labels = generator.integers(0, classes, 200)
    source = generator.standard_normal((200, classes)) + 2 * np.eye(classes)[labels]
    target = source + generator.standard_normal(source.shape)
    result = score(metric, source, target, labels)
    assert (result.source_value, result.value) == pytest.approx((oracle(labels, source), oracle(labels, target)))
    assert result.difference_interval[0] < result.value - result.source_value < result.difference_interval[1]
    assert result.samples == 200


def test_entities_must_match_whole():
    labels = np.array([[-100, 1, -100, 2, 0, 3, 3]])  # one person of two words, then two places
    source = np.eye(5)[[[4, 2, 0, 2, 0, 3, 3]]]  # all three: an I- tag may begin an entity
    target = np.eye(5)[[[0, 1, 0, 0, 0, 3, 3]]]  # half the person
    f1, accuracy = (score(metric, source, target, labels, TAGS) for metric in (Metric.F1, Metric.ACCURACY))
    assert (f1.source_value, f1.value) == pytest.approx((1, 2 / 3))
    assert (accuracy.source_value, accuracy.value) == pytest.approx((0.8, 0.8))


@pytest.mark.parametrize("scores", [[0.1, 0.4, 0.9], [[-3.0], [-0.1], [0.2]]])
def test_a_lone_score_is_a_probability_or_a_logit(scores):
    assert score(Metric.F1, np.array(scores), np.array(scores), np.array([0, 0, 1])).value == 1


def test_nan_is_never_right():
    result = score(Metric.TOP1_ACCURACY, np.eye(2)[[0, 0]], np.full((2, 2), np.nan), np.array([0, 0]))
    assert (result.source_value, result.value) == (1, 0)
    assert "NaN" in result.note


@pytest.mark.parametrize("output", [np.eye(3)[[2, 0], :, None, None], np.array([2, 0])])
def test_other_forms_of_a_classifiers_output(output):
    assert score(Metric.ACCURACY, output, output, np.array([2, 1])).value == 0.5


@pytest.mark.parametrize(("shape", "message"), [((2, 2), "class 2"), ((2, 4, 3), "shape")])
def test_outputs_that_do_not_fit_the_labels_are_refused(shape, message):
    with pytest.raises(InputError, match=message):
        score(Metric.ACCURACY, np.ones(shape), np.ones(shape), np.array([2, 1]))
