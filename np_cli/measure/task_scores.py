"""Two models scored against answers, transcripts or class maps, sample by sample."""

import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TypeVar

import numpy as np
from PIL import Image

from np_cli.data.references import Answers, ClassMap, Transcript
from np_cli.data.samples import Batch, Tensors
from np_cli.errors import InputError
from np_cli.measure.intervals import PairedScore, Tally, paired_score
from np_cli.measure.metrics import Metric, MetricResult
from np_cli.measure.scores import Scores, paired

Kind = TypeVar("Kind")

_LONGEST_ANSWER = 30  # tokens, as in BERT's own evaluation


class PairedRatio:
    """A ratio of sums for each of two models, over the same samples."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self._rows: list[tuple[float, float, float]] = []

    def add(self, source: float, target: float, weight: float = 1) -> None:
        self._rows.append((source, target, weight))

    def result(self, seed: int = 0) -> MetricResult:
        if not sum(weight for _, _, weight in self._rows):
            return MetricResult(self.metric, None, 0, note="None of these samples has a label.")
        *values, weights = zip(*self._rows, strict=True)
        source, target = (Scores(self.metric, each, weights, self.metric.higher_is_better) for each in values)
        return _result(self.metric, paired(source, target, seed), len(self._rows))


class AnswerScore(PairedRatio):
    """SQuAD's exact match or F1, of the likeliest span of the context."""

    def update(self, source: Tensors, target: Tensors, batch: Batch) -> None:
        for row, answers in _references(batch, Answers, self.metric):
            real = slice(None) if batch.token_mask is None else batch.token_mask[row]
            found = (
                _best_answer(starts[row][real], ends[row][real], answers)
                for starts, ends in map(_ends, (source, target))
            )
            before, after = (max(self._score(text, right) for right in answers.texts or [""]) for text in found)
            self.add(before, after)

    def _score(self, found: str, right: str) -> float:
        ours, theirs = _answer_words(found), _answer_words(right)
        if self.metric is Metric.EXACT_MATCH or not (ours and theirs):
            return float(ours == theirs)
        return 2 * (Counter(ours) & Counter(theirs)).total() / (len(ours) + len(theirs))


class WordErrorRate(PairedRatio):
    """Letter case and punctuation do not count. `symbols` is the text of each class of a CTC model."""

    def __init__(self, symbols: Sequence[str] = ()) -> None:
        super().__init__(Metric.WER)
        self._symbols = symbols

    def update(self, source: Tensors, target: Tensors, batch: Batch) -> None:
        for row, transcript in _references(batch, Transcript, self.metric):
            before, after = (self._decoded(_scores(each)[row]) for each in (source, target))
            self.add_texts(before, after, transcript.text)

    def add_texts(self, source: str, target: str, transcript: str) -> None:
        right = _spoken_words(transcript)
        self.add(word_edits(right, _spoken_words(source)), word_edits(right, _spoken_words(target)), len(right))

    def _decoded(self, scores: np.ndarray) -> str:
        if not self._symbols or scores.ndim != 2:
            fix = "Put the model's tokenizer beside it, and set its `task: speech-ctc`."
            raise InputError("WER needs a model that gives a symbol's score for each frame, and its symbols.", fix)
        classes = (number for number, _ in groupby(scores.argmax(axis=-1).tolist()))
        return "".join(self._symbols[number] for number in classes if number < len(self._symbols))


class MeanIou:
    """Each class's intersection over its union in the whole set, averaged over the classes that occur."""

    def __init__(self) -> None:
        self._tallies: Counter[tuple[Tally, Tally]] = Counter()

    def update(self, source: Tensors, target: Tensors, batch: Batch) -> None:
        for row, right in _references(batch, ClassMap, Metric.MEAN_IOU):
            first, second = (_overlaps(_scores(each)[row], right.classes) for each in (source, target))
            self._tallies[first, second] += 1

    def result(self, seed: int = 0) -> MetricResult:
        return _result(Metric.MEAN_IOU, paired_score(self._tallies, seed), self._tallies.total())


def word_edits(source: Sequence[str], target: Sequence[str]) -> int:
    """The fewest insertions, deletions and substitutions that turn one into the other."""
    row = list(range(len(target) + 1))
    for count, word in enumerate(source, 1):
        above, row = row, [count]
        for place, other in enumerate(target):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]


def _result(metric: Metric, score: PairedScore, samples: int) -> MetricResult:
    interval = score.interval if all(map(math.isfinite, score.interval)) else None
    return MetricResult(metric, score.target, samples, score.source, interval)


def _references(batch: Batch, kind: type[Kind], metric: Metric) -> Iterator[tuple[int, Kind]]:
    """The rows that are labelled, each with its label."""
    if batch.labels is not None:
        fix = "Set the model's `task`, or use metrics that need no labels, such as SNR."
        raise InputError(f"{metric} cannot score samples that are labelled with classes.", fix)
    return ((row, each) for row, each in enumerate(batch.references) if isinstance(each, kind))


def _scores(outputs: Tensors) -> np.ndarray:
    return outputs.get("logits", next(iter(outputs.values())))


def _ends(outputs: Tensors) -> Sequence[np.ndarray]:
    """The scores of each token as an answer's first and as its last."""
    ends = [outputs[name] for name in ("start_logits", "end_logits") if name in outputs] or [*outputs.values()][:2]
    if len(ends) != 2 or any(each.ndim != 2 for each in ends):
        problem = f"Question answering needs `start_logits` and `end_logits`, and the model gives {', '.join(outputs)}."
        raise InputError(problem, "Correct the model's `task`.")
    return ends


def _best_answer(starts: np.ndarray, ends: np.ndarray, answers: Answers) -> str:
    places = np.flatnonzero(answers.spans[:, 0] >= 0)
    lengths = places[None, :] - places[:, None]
    scores = np.where((lengths >= 0) & (lengths < _LONGEST_ANSWER), starts[places, None] + ends[None, places], -np.inf)
    if not places.size or (answers.may_be_none and starts[0] + ends[0] > scores.max()):
        return ""  # the first token stands for no answer
    first, last = places[list(np.unravel_index(scores.argmax(), scores.shape))]
    return answers.context[answers.spans[first, 0] : answers.spans[last, 1]]


def _answer_words(text: str) -> list[str]:
    """As SQuAD normalizes: without case, punctuation or English articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(str.maketrans("", "", string.punctuation))).split()


def _spoken_words(text: str) -> list[str]:
    letters = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    return "".join(" " if unicodedata.category(c).startswith("P") and c != "'" else c for c in letters).split()


def _overlaps(scores: np.ndarray, right: np.ndarray) -> Tally:
    """Each class's intersection and union in one image. The scores are enlarged to the class map's size."""
    if scores.ndim != 3 or right.max(initial=0) >= max(len(scores), 2):
        problem = f"The class map goes up to {right.max()}, and the model's scores have the shape {list(scores.shape)}."
        raise InputError(problem, "Give each pixel its class's number, or 255 to leave it out.")
    if len(scores) == 1:  # a lone score decides between the background and one class
        is_probability = scores.min() >= 0 and scores.max() <= 1
        scores = np.concatenate([np.full_like(scores, 0.5 * is_probability), scores])
    best, found = np.full(right.shape, -np.inf, np.float32), np.zeros(right.shape, np.int64)
    for number, plane in enumerate(scores.astype(np.float32)):
        enlarged = np.asarray(Image.fromarray(plane).resize(right.shape[::-1], Image.Resampling.BILINEAR))
        found[enlarged > best], best = number, np.maximum(best, enlarged)
    found, wanted = found[right >= 0], right[right >= 0]
    hits, predicted, labelled = (np.bincount(x, minlength=len(scores)) for x in (found[found == wanted], found, wanted))
    unions = predicted + labelled - hits
    return tuple((int(each), int(hits[each]), int(unions[each])) for each in np.flatnonzero(unions))
