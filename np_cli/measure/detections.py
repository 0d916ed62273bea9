"""Comparing two detectors by matching their boxes, since rounding reorders a list and changes its length."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from np_cli.data.samples import Batch, Tensors
from np_cli.measure.metrics import Metric, MetricResult
from np_cli.models.error_measures import log_softmax

SAME_PLACE = 0.5  # intersection over union
CONFIDENT = 0.5  # of the highest score that the source gives in the whole set
PRESENT = 0.5  # of a box's score, which its partner must have
_LAYOUTS = "np reads boxes beside their scores and classes, rows of 6 or 7 numbers, and DETR's outputs."


@dataclass(frozen=True)
class Detections:
    """One image's."""

    corners: np.ndarray  # [boxes, 4]; either axis may come first
    scores: np.ndarray
    classes: np.ndarray


class BoxAgreement:
    """The share of both models' confident boxes that the other model has too: same class, same place."""

    def __init__(self) -> None:
        self._scores: tuple[list[np.ndarray], list[np.ndarray]] = [], []
        self._is_matched: tuple[list[np.ndarray], list[np.ndarray]] = [], []
        self._problem: str | None = None

    def update(self, source: Tensors, target: Tensors, batch: Batch) -> None:
        expected, found = read_detections(source, batch), read_detections(target, batch)
        if expected is None or found is None:
            has_nan = any(isinstance(each, np.ndarray) and (each != each).any() for each in target.values())
            self._problem = "The outputs hold NaN." if has_nan else f"The outputs hold no list of boxes. {_LAYOUTS}"
            return
        for pair in zip(expected, found, strict=True):
            for side, is_matched in enumerate(_match(*pair)):
                self._scores[side].append(pair[side].scores)
                self._is_matched[side].append(is_matched)

    def counts(self) -> tuple[int, int]:
        """How many confident boxes have a partner, and how many there are."""
        if self._problem or not self._scores[0]:
            return 0, 0
        least = CONFIDENT * np.concatenate(self._scores[0]).max(initial=0)
        scores, is_matched = (np.concatenate([*both[0], *both[1]]) for both in (self._scores, self._is_matched))
        return int(is_matched[scores > least].sum()), int((scores > least).sum())

    def result(self, seed: int = 0) -> MetricResult:
        (matched, boxes), images = self.counts(), len(self._scores[0])
        if boxes:
            return MetricResult(Metric.BOX_AGREEMENT, matched / boxes, images)
        return MetricResult(Metric.BOX_AGREEMENT, None, images, note=self._problem or "Neither model found a box.")


def read_detections(outputs: Tensors, batch: Batch) -> list[Detections] | None:
    """Each real image's boxes, or None if the outputs are in no layout that exporters use."""
    arrays = {name: array for name, array in outputs.items() if isinstance(array, np.ndarray) and array.ndim}
    if {"logits", "pred_boxes"} <= arrays.keys():
        return list(map(_from_queries, *(arrays[name].astype(np.float64) for name in ("logits", "pred_boxes"))))[
            : batch.size
        ]
    for name, rows in arrays.items():
        if rows.dtype.kind == "f" and rows.ndim in (2, 3):
            others = {other: array for other, array in arrays.items() if other != name}
            if (table := _as_table(rows.astype(np.float64), others)) is not None and _is_plausible(table):
                table = table[np.isfinite(table).all(axis=1) & (table[:, 6] > 0)]  # a fixed list is padded with zeros
                images = (table[table[:, 0] == image] for image in range(batch.size))
                return [Detections(each[:, 1:5], each[:, 6], each[:, 5]) for each in images]
    return None


def _as_table(rows: np.ndarray, others: Tensors) -> np.ndarray | None:
    """A row of image, four corners, class and score for each box, as YOLOv7's export gives it."""
    width, flat = rows.shape[-1], rows.reshape(-1, rows.shape[-1]) if rows.shape[-1] else rows
    if width == 7 and rows.ndim == 2:
        return rows
    images = np.repeat(np.arange(len(rows)), rows.shape[1]) if rows.ndim == 3 else np.zeros(len(rows))
    if width == 6:  # Ultralytics' and YOLOv10's
        return np.column_stack([images, flat[:, [0, 1, 2, 3, 5, 4]]])
    beside = {name: array.ravel() for name, array in others.items() if array.shape == rows.shape[:-1]}
    whole = [name for name, array in beside.items() if (array == np.round(array)).all()]
    named = [name for name, array in beside.items() if array.dtype.kind != "f" or re.search("(?i)class|label", name)]
    named = named or (whole[:1] if len(beside) + (width == 5) > 1 else [])  # TFLite's are floats with no name
    classes = beside[named[0]] if named else np.zeros(len(flat))
    scores = [flat[:, 4]] if width == 5 else [array for name, array in beside.items() if name not in named]
    if width in (4, 5) and scores:  # torchvision's, TensorFlow's and MMDeploy's
        return np.column_stack([images, flat[:, :4], classes, scores[0]])
    return _selected(rows, list(others.values())) if width == 4 and rows.ndim == 3 else None


def _selected(boxes: np.ndarray, others: Sequence[np.ndarray]) -> np.ndarray | None:
    """From the two inputs of NonMaxSuppression and its own output."""
    indices = next((each for each in others if each.dtype.kind == "i" and each.shape[-1] == 3), None)
    scores = next((each for each in others if each.dtype.kind == "f" and each.shape[::2] == boxes.shape[:2]), None)
    if indices is None or scores is None:
        return None
    images, classes, places = indices.reshape(-1, 3).T
    return np.column_stack([images, boxes[images, places], classes, scores[images, classes, places]])


def _is_plausible(table: np.ndarray) -> bool:
    """Whether images and classes are whole numbers, and most boxes have a size. A classifier's scores fail this."""
    table = table[np.isfinite(table).all(axis=1)]
    ids, has_size = table[:, [0, 5]], (table[:, 3:5] >= table[:, 1:3]).all(axis=1)
    return bool((ids == ids.round()).all() and 2 * has_size.sum() >= len(table))


def _from_queries(logits: np.ndarray, boxes: np.ndarray) -> Detections:
    """DETR's last class means no object, and most queries choose it. Its successors score each class alone."""
    has_no_object = np.mean(logits.argmax(axis=1) == logits.shape[1] - 1) > 0.25
    scores = np.exp(log_softmax(logits)[:, :-1] if has_no_object else -np.logaddexp(0, -logits))
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    return Detections(corners, np.nan_to_num(scores.max(axis=1)), scores.argmax(axis=1))


def _match(source: Detections, target: Detections) -> tuple[np.ndarray, np.ndarray]:
    """Which boxes of each have a partner. As in COCO's evaluation, the highest score chooses first."""
    in_source, in_target = np.zeros(len(source.scores), bool), np.zeros(len(target.scores), bool)
    for box in np.argsort(-source.scores, kind="stable"):
        score = source.scores[box]
        is_alike = np.minimum(score, target.scores) >= PRESENT * np.maximum(score, target.scores)
        free = np.flatnonzero(~in_target & is_alike & (target.classes == source.classes[box]))
        overlaps = _overlaps(source.corners[box], target.corners[free])
        if overlaps.max(initial=0) > SAME_PLACE:
            in_source[box] = in_target[free[overlaps.argmax()]] = True
    return in_source, in_target


def _overlaps(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    shared = (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(min=0).prod(axis=1)
    union = (box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) - shared
    return np.divide(shared, union, out=(boxes == box).all(axis=1).astype(float), where=union > 0)
