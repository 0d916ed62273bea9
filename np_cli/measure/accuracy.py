"""Two models scored against labels, sample by sample, so that their difference gets a paired interval."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from np_cli.data.samples import IGNORED_LABEL, Batch
from np_cli.errors import InputError
from np_cli.measure.chance import Confusions, near_chance
from np_cli.measure.intervals import Tally, paired_score
from np_cli.measure.metrics import Metric, MetricResult

_NO_CLASS = -1  # what a model that gives NaN predicts
_LOGIT_THRESHOLD, _PROBABILITY_THRESHOLD = 0.0, 0.5
_TAG = re.compile(r"([BIESLU])-(.+)")


@dataclass
class _Counts:
    tallies: Counter[tuple[Tally, Tally]] = field(default_factory=Counter)
    confusions: Confusions = field(default_factory=Counter)  # of the source


class Accuracy:
    """One metric against labels. It reads the output named `logits`, or else the first."""

    def __init__(self, metric: Metric, label_names: Sequence[str] = ()) -> None:
        self._metric = metric
        self._names = label_names
        self._tags = label_names if any(_TAG.fullmatch(name) for name in label_names) else ()
        # A lone score is a probability if the source's never leaves 0 to 1, which is known only at the end.
        self._by_threshold = {_LOGIT_THRESHOLD: _Counts(), _PROBABILITY_THRESHOLD: _Counts()}
        self._label_mapping: dict[str, int] = {}
        self._broken = False
        self._class_count = 0

    def update(self, source: Mapping[str, np.ndarray], target: Mapping[str, np.ndarray], batch: Batch) -> None:
        if batch.labels is None:
            fix = "Give a labelled evaluation set, or use metrics that need no labels, such as SNR."
            raise InputError(f"{self._metric} needs labels, and these samples have none.", fix)
        name = "logits" if "logits" in source else next(iter(source))
        if name not in target:
            raise InputError(f"The target model has no output '{name}'.", "Compare models with the same outputs.")
        labels = batch.labels[: batch.size]
        self._label_mapping.update(batch.label_mapping)
        expected, actual = (self._scores(name, each[name], labels) for each in (source, target))
        if expected.shape[-1] > 1 or expected.min() < 0 or expected.max() > 1:
            self._by_threshold.pop(_PROBABILITY_THRESHOLD, None)
        for label, *outputs in zip(labels, expected, actual, strict=True):
            counted = np.atleast_1d(label) != IGNORED_LABEL
            if not counted.any():
                continue
            truth = np.atleast_1d(label)[counted]
            for threshold, counts in self._by_threshold.items():
                ranked = [self._ranked(np.atleast_2d(scores)[counted], threshold) for scores in outputs]
                first, second = (self._tally(each, truth, by_token=labels.ndim > 1) for each in ranked)
                counts.tallies[first, second] += 1
                counts.confusions.update(zip(truth.tolist(), ranked[0][:, 0].tolist(), strict=True))

    def result(self, seed: int = 0) -> MetricResult:
        counts = self._by_threshold[max(self._by_threshold)]
        if not counts.tallies:
            return MetricResult(self._metric, None, 0, note="None of these samples has a label.")
        score = paired_score(counts.tallies, seed)
        names = self._names if self._class_count in (0, len(self._names)) else ()
        doubt = near_chance(counts.confusions, self._class_count or len(names), self._label_mapping, names)
        note = None
        if self._broken:
            note = "Some predictions held NaN, and count as wrong."
        elif doubt:
            note = "The source is near chance: check the labels."
        elif self._metric is Metric.TOP5_ACCURACY and 0 < self._class_count <= 5:
            note = f"The model has only {self._class_count} classes, so every label is among its top five."
        samples = counts.tallies.total()
        return MetricResult(
            self._metric, score.target, samples, score.source, score.interval, note=note, near_chance=doubt
        )

    def _scores(self, name: str, output: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The output with one row a label. A row holds scores, or the class itself as an integer."""
        output = np.asarray(output)[: len(labels)]
        if labels.ndim == 1 and output.ndim > 2 and output[0].size == max(output.shape[1:]):
            output = output.reshape(len(labels), -1)  # such as [batch, classes, 1, 1]
        elif output.shape == labels.shape:
            output = output[..., None]
        if output.shape[:-1] != labels.shape:
            problem = f"The output '{name}' has the shape {list(output.shape)}, and the labels {list(labels.shape)}."
            fix = f"{self._metric} needs one row of class scores a label. Check the model's `task`."
            raise InputError(problem, fix)
        return output

    def _tally(self, ranked: np.ndarray, truth: np.ndarray, by_token: bool) -> Tally:
        if self._class_count and truth.max(initial=0) >= self._class_count:
            problem = f"A label means class {truth.max()}, and the model has {self._class_count} classes."
            raise InputError(problem, "Correct the label, or give the data set a `label_map`.")
        if self._metric is not Metric.F1:
            return ((0, int((ranked == truth[:, None]).any(axis=1).sum()), len(truth)),)
        found, wanted = ranked[:, 0].tolist(), truth.tolist()
        if by_token and self._tags:
            ours, theirs = _entities(found, self._tags), _entities(wanted, self._tags)
            return ((0, 2 * len(ours & theirs), len(ours) + len(theirs)),)
        hits = Counter(label for label, guess in zip(wanted, found, strict=True) if label == guess)
        mentions = Counter(wanted + found)
        classes = {1} if self._class_count == 2 else mentions.keys() - {_NO_CLASS}
        return tuple((each, 2 * hits[each], mentions[each]) for each in sorted(classes))

    def _ranked(self, scores: np.ndarray, threshold: float) -> np.ndarray:
        """The best class of each row, or its best five. A lone score above the threshold means class 1."""
        top_five = self._metric is Metric.TOP5_ACCURACY
        if scores.shape[1] == 1 and scores.dtype.kind != "f":
            if top_five:
                raise InputError("The model gives a class, not scores, so it has no top five.", "Use TOP1_ACCURACY.")
            return scores.astype(np.int64)
        scores = scores.astype(np.float64)
        if scores.shape[1] == 1:
            scores = np.hstack([np.full_like(scores, threshold), scores])
        self._class_count = scores.shape[1]
        broken = np.isnan(scores).any(axis=1, keepdims=True)
        self._broken |= bool(broken.any())
        best = np.argsort(-scores, axis=1, kind="stable")[:, :5] if top_five else scores.argmax(axis=1, keepdims=True)
        return np.where(broken, _NO_CLASS, best)


def _entities(classes: Sequence[int], tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """(kind, first word, last word), as CoNLL's scorer finds them: an I- tag may also begin an entity."""
    entities: list[tuple[str, int, int]] = []
    open_kind = None
    for index, number in enumerate(classes):
        tag = _TAG.fullmatch(tags[number]) if 0 <= number < len(tags) else None
        if tag and tag[1] in "IEL" and tag[2] == open_kind:
            entities[-1] = (tag[2], entities[-1][1], index)
        elif tag:
            entities.append((tag[2], index, index))
        open_kind = tag[2] if tag and tag[1] in "BI" else None
    return set(entities)
