"""Two models scored against labels, sample by sample, so that their difference gets a paired interval."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from np_cli.data.samples import IGNORED_LABEL, Batch
from np_cli.engines.measure.metrics import Metric, MetricResult
from np_cli.errors import InputError
from np_cli.numerics.intervals import Tally, paired_score

_NO_CLASS = -1  # what a model that gives NaN predicts
_TAG = re.compile(r"([BIESLU])-(.+)")


class Accuracy:
    """One metric against labels. It reads the output named `logits`, or else the first."""

    def __init__(self, metric: Metric, label_names: Sequence[str] = ()) -> None:
        self._metric = metric
        self._tags = label_names if any(_TAG.fullmatch(name) for name in label_names) else ()
        self._tallies: Counter[tuple[Tally, Tally]] = Counter()
        # A lone score is a probability if the source's never leaves 0 to 1, which is known only at the end.
        self._probability_tallies: Counter[tuple[Tally, Tally]] | None = Counter()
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

        def tallies(threshold: float) -> Iterator[tuple[Tally, Tally]]:
            first, second = (self._tally_samples(name, each[name], labels, threshold) for each in (source, target))
            return zip(first, second, strict=True)

        self._tallies.update(tallies(0))
        scores = np.asarray(source[name])[: len(labels)]
        if scores.size != labels.size or scores.min() < 0 or scores.max() > 1:
            self._probability_tallies = None
        if self._probability_tallies is not None:
            self._probability_tallies.update(tallies(0.5))

    def result(self, seed: int = 0) -> MetricResult:
        score = paired_score(self._probability_tallies or self._tallies, seed)
        note = None
        if self._broken:
            note = "Some predictions held NaN, and count as wrong."
        elif self._metric is Metric.TOP5_ACCURACY and 0 < self._class_count <= 5:
            note = f"The model has only {self._class_count} classes, so every label is among its top five."
        return MetricResult(self._metric, score.target, self._tallies.total(), score.source, score.interval, note=note)

    def _tally_samples(self, name: str, output: np.ndarray, labels: np.ndarray, threshold: float) -> Iterator[Tally]:
        """An output may hold scores, or the classes themselves as integers."""
        output = np.asarray(output)[: len(labels)]
        if labels.ndim == 1 and output.ndim > 2 and output[0].size == max(output.shape[1:]):
            output = output.reshape(len(labels), -1)  # such as [batch, classes, 1, 1]
        elif output.shape == labels.shape:
            output = output[..., None]
        if output.shape[:-1] != labels.shape:
            problem = f"The output '{name}' has the shape {list(output.shape)}, and the labels {list(labels.shape)}."
            raise InputError(
                problem, f"{self._metric} needs one row of class scores a label. Check the model's `task`."
            )
        for scores, truth in zip(output, labels, strict=True):
            counted = np.atleast_1d(truth) != IGNORED_LABEL
            ranked = self._ranked(np.atleast_2d(scores)[counted], threshold)
            yield self._tally(ranked, np.atleast_1d(truth)[counted], by_token=labels.ndim > 1)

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
        return np.where(broken, _NO_CLASS, np.argsort(-scores, axis=1, kind="stable")[:, : 5 if top_five else 1])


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
