"""Labels with one value a class: one-hot, smoothed or soft ones, and the targets of a multi-label model."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from np_cli.data.class_names import ModelClasses
from np_cli.data.labels import Label, Labeller
from np_cli.data.samples import IGNORED_LABEL
from np_cli.errors import InputError

_SUM_TOLERANCE = 0.02  # for probabilities that were rounded
_FORMS = "Give each sample its class, a probability for each class, or for a multi-label model a 0 or 1 for each class."


def are_vectors(shape: Sequence[int], model: ModelClasses) -> bool:
    """Whether one sample's labels are shaped as its scores are. A label a token has one axis fewer."""
    if len(shape) != model.score_axes or shape[-1] < 2:
        return False
    return shape[-1] == model.count if model.count else len(shape) == 1


class VectorLabeller:
    """Reads all vectors of a data set in one way: as their largest class, or as a yes or no for each class."""

    def __init__(
        self, model: ModelClasses, label_map: Mapping[str, int] | None, samples: Iterable[tuple[str, np.ndarray]]
    ) -> None:
        self._columns = Labeller(ModelClasses(count=model.count), label_map)
        self._width: int | None = model.count
        self.warnings: list[str] = []
        several, empty = None, None  # the first sample of each kind
        for where, labels in samples:
            vectors = self._numeric(labels, where)
            if _is_binary(vectors) and ((vectors != 0).sum(axis=-1) > 1).any():
                several = several or where
            elif not vectors.any():
                empty = empty or where
        self._is_multi_label = model.is_multi_label or several is not None
        if empty and not self._is_multi_label:
            raise InputError(
                "The labels are one-hot, but this sample has no class: it is unlabelled, or the task is multi-label.",
                'Remove unlabelled samples. For a multi-label model, put "problem_type": "multi_label_classification" '
                "in its config.json, beside `id2label`.",
                empty,
            )
        if self._is_multi_label and label_map:
            fix = "Remove it, and put the values of each label in the order of the model's classes."
            raise InputError("`label_map` does not apply to multi-label targets.", fix, several)
        if several and not model.is_multi_label:
            self.warnings.append(f"{several} has several classes, so each class is scored as a yes or no of its own.")

    def read(self, labels: np.ndarray, where: str) -> Label:
        vectors = self._numeric(labels, where)
        if self._is_multi_label:
            if not _is_binary(vectors):
                raise InputError("The targets are multi-label, and this one is not zeros and ones.", _FORMS, where)
            return vectors.astype(np.int64), {}
        is_padding = ~vectors.any(axis=-1)
        sums_to_one = np.abs(vectors.sum(axis=-1) - 1) <= _SUM_TOLERANCE
        has_one_class = sums_to_one | ((vectors > 0.5).sum(axis=-1) == 1)
        if not ((has_one_class | is_padding).all() and vectors.min() >= 0 and vectors.max() <= 1):
            raise InputError("The label has a value for each class, but they are no probabilities.", _FORMS, where)
        is_tied = (vectors == vectors.max(axis=-1, keepdims=True)).sum(axis=-1) > 1
        if (is_tied & ~is_padding).any():
            raise InputError("The label makes several classes equally likely.", "Choose one, or remove it.", where)
        return self._columns.read(np.where(is_padding, IGNORED_LABEL, vectors.argmax(axis=-1)), where)

    def _numeric(self, labels: np.ndarray, where: str) -> np.ndarray:
        try:
            vectors = labels.astype(np.float64)
        except (ValueError, TypeError) as error:
            raise InputError("The label is a list, but not of numbers.", _FORMS, where) from error
        self._width = self._width or vectors.shape[-1]
        if vectors.shape[-1:] != (self._width,):
            raise InputError(f"Other labels have {self._width} values, one a class, and this has not.", _FORMS, where)
        return vectors


def _is_binary(vectors: np.ndarray) -> bool:
    return bool(np.isin(vectors, (0, 1, IGNORED_LABEL)).all())
