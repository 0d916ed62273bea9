"""What engines see of a data set: batches that are ready for the model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from np_cli.data.references import Reference

IGNORED_LABEL = -100  # at padding, special tokens, the later pieces of a word, and unlabelled samples

Tensors = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class TensorSpec:
    """A model's input or output. An axis is a size, the name of a dynamic axis, or None if it has no name."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str | None, ...] | None  # None when even the rank is unknown
    index_limit: int | None = field(default=None, compare=False)  # the rows of the table that an input indexes


@dataclass(frozen=True)
class Batch:
    inputs: Mapping[str, np.ndarray]
    size: int  # real samples; a model with a fixed batch axis may be given repeats after them
    labels: np.ndarray | None = None
    token_mask: np.ndarray | None = None  # [batch, tokens], False at padding, which no statistic may count
    token_outputs: frozenset[str] | None = None  # those shaped [batch, tokens, ...]; None leaves it to their shapes
    judge: Callable[[Tensors], Tensors] | None = None  # maps a component's outputs to the whole pipeline's
    label_mapping: Mapping[str, int] = field(default_factory=dict)  # the class of each label, as the data spells it
    references: Sequence[Reference | None] = ()  # each sample's label, where that is not a class
    unscored: frozenset[str] = frozenset()  # outputs that no comparison counts

    def judged(self, outputs: Tensors) -> Tensors:
        """The outputs on which the error is measured: for a component, those of the whole pipeline."""
        return self.judge(outputs) if self.judge else outputs


def count_rows(inputs: Tensors) -> int:
    return next((len(array) for array in inputs.values() if np.ndim(array)), 1)


class Samples(Protocol):
    """A data set bound to one model's inputs and a batch size. It reads lazily, and can be iterated many times."""

    @property
    def is_random(self) -> bool:
        """True for generated inputs, whose results must be labelled as such."""

    def __len__(self) -> int:
        """The number of samples, not of batches."""

    def batches(self) -> Iterator[Batch]: ...

    def take(self, count: int) -> "Samples":
        """At most `count` samples, drawn across the whole set in a seeded way."""

    def deal(self, folds: int) -> Sequence["Samples"]:
        """Splits the samples into disjoint folds of nearly equal size, after a seeded shuffle."""
