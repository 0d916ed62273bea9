import json

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score

from np_cli.data.samples import Batch
from np_cli.measure.accuracy import Accuracy
from np_cli.measure.metrics import Metric, Requirement, judge


def measured(labels, predicted, classes, metric=Metric.ACCURACY, names=(), mapping=None):
    scores, accuracy = {"logits": np.eye(classes)[predicted]}, Accuracy(metric, names)
    accuracy.update(scores, scores, Batch({}, len(labels), np.array(labels), label_mapping=mapping or {}))
    return accuracy.result()


def noisy(labels, accuracy, classes, generator):
    wrong = (labels + generator.integers(1, classes, labels.shape)) % classes
    return np.where(generator.random(labels.shape) < accuracy, labels, wrong)


@pytest.mark.parametrize("metric", [each for each in Metric if each.needs_labels])
def test_swapped_labels_meet_nothing_and_get_the_map_that_fits(metric):
    labels = np.arange(30) % 3
    result = measured(labels, 2 - labels, 3, metric, ("neg", "mid", "pos"), {"good": 0, "fine": 1, "bad": 2})
    assert "'good' as class 0 (neg)" in result.near_chance
    assert json.loads(result.near_chance.rpartition("label_map: ")[2]) == {"good": 2, "fine": 1, "bad": 0}
    for requirement in (Requirement(metric, max_drop=0.01), Requirement(metric, bound=0)):
        assert not judge(requirement, result.value, result.source_value, near_chance=result.near_chance).met


def test_always_naming_the_common_class_is_chance():
    labels = np.array([0] * 190 + [1] * 10)
    result = measured(labels, labels * 0, 2, mapping={"ham": 0, "spam": 1})
    assert result.value == 0.95
    assert f"is {balanced_accuracy_score(labels, labels * 0):.1%}" in result.near_chance
    assert "label_map: " not in result.near_chance


def test_two_swapped_tags_show_among_many_right_ones():
    labels = np.tile([-100, 0, 0, 0, 0, 1, 2, 3, 4], (10, 1))
    assert "2 classes" in measured(labels, np.array([0, 2, 1, 3, 4])[labels.clip(0)], 5).near_chance


@pytest.mark.parametrize(
    ("labels", "predicted"),
    [([1], [1]), ([1] * 50, [1] * 45 + [0] * 5), ([0, 1], [0, 0]), ([0] * 99 + [1], [0] * 100), ([0, 1, 1], [0, 1, 0])],
)
def test_a_tiny_or_one_class_set_raises_no_alarm(labels, predicted):
    assert measured(labels, predicted, 2).near_chance is None


@pytest.mark.parametrize(
    ("classes", "samples", "accuracy", "is_chance"),
    [
        (2, 200, 0.5, True),
        (10, 50, 0.1, True),
        (1000, 64, 0.001, True),
        (2, 8, 0.9, False),
        (2, 300, 0.66, False),
        (1000, 16, 0.7, False),
        (1000, 128, 0.15, False),
    ],
)
def test_guessing_is_told_from_skill(classes, samples, accuracy, is_chance):
    generator = np.random.default_rng(0)
    sets = [generator.integers(0, classes, samples) for _ in range(20)]
    results = [measured(labels, noisy(labels, accuracy, classes, generator), classes) for labels in sets]
    assert sum(bool(result.near_chance) == is_chance for result in results) >= 19


def test_unlabelled_samples_are_not_counted():
    result = measured([0, -100, 1], [0, 0, 1], 2)
    assert (result.value, result.samples) == (1, 2)
