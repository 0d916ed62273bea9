"""Seeded inputs for a model that comes with no data."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from np_cli.data.card import read_card
from np_cli.data.samples import Batch, Samples, TensorSpec
from np_cli.errors import InputError

_SMALL_VOCABULARY = 30  # ids below it are valid even for a model that reads characters
_IMAGE_SIDE = 224


def card_inputs(folder: Path) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(port.name, np.dtype(port.dtype), port.shape) for port in read_card(folder).inputs)


def random_samples(
    inputs: Sequence[TensorSpec], count: int = 8, *, dynamic_size: int | None = None, batch_size: int = 1, seed: int = 0
) -> Samples:
    """A dynamic first axis gets `batch_size`, and the others `dynamic_size`: by default 224 in an image, else 16."""
    for spec in inputs:
        if spec.shape is None or spec.dtype.kind in "OSU":
            problem = f"np cannot make up values for the input '{spec.name}', which is no numeric tensor of known rank."
            raise InputError(problem, "Give a data set, and the input's shape under the model's `shapes`.")
    return _RandomSamples(tuple(inputs), count, dynamic_size, batch_size, seed)


@dataclass(frozen=True)
class _RandomSamples:
    inputs: tuple[TensorSpec, ...]
    count: int
    dynamic_size: int | None
    batch_size: int
    seed: int

    @property
    def is_random(self) -> bool:
        return True

    def __len__(self) -> int:
        return self.count

    def take(self, count: int) -> Samples:
        return replace(self, count=min(count, self.count))

    def deal(self, hands: int) -> list[Samples]:
        counts = [len(range(hand, self.count, hands)) for hand in range(hands)]
        return [replace(self, count=count, seed=self.seed * hands + hand + 1) for hand, count in enumerate(counts)]

    def batches(self) -> Iterator[Batch]:
        generator = np.random.default_rng(self.seed)
        leading = next((spec.shape[0] for spec in self.inputs if spec.shape), 1)
        step = 1 if isinstance(leading, int) else self.batch_size  # with a fixed first axis, a sample is a whole run
        for start in range(0, self.count, step):
            rows = min(step, self.count - start)
            sizes: dict[str, int] = {}
            arrays = {spec.name: _values(spec, self._shape(spec, rows, sizes), generator) for spec in self.inputs}
            yield Batch(arrays, leading if isinstance(leading, int) else rows)

    def _shape(self, spec: TensorSpec, rows: int, sizes: dict[str, int]) -> list[int]:
        """Axes with the same name get the same size, which `sizes` remembers."""
        axes, shape = spec.shape or (), []
        is_image = len(axes) == 4 and bool({axes[1], axes[3]} & {1, 3})
        for index, axis in enumerate(axes):
            size = rows if index == 0 else self.dynamic_size or (_IMAGE_SIDE if is_image else 16)
            shape.append(axis if isinstance(axis, int) else sizes.setdefault(axis, size) if axis else size)
        return shape


def _values(spec: TensorSpec, shape: list[int], generator: np.random.Generator) -> np.ndarray:
    name = spec.name.lower()
    values: np.ndarray
    if "mask" in name:
        values = np.ones(shape)
    elif spec.dtype.kind not in "iub":
        values = generator.standard_normal(shape)
    elif spec.dtype.kind == "b":
        values = generator.integers(0, 2, shape)
    elif re.search("type|segment", name):
        values = np.zeros(shape)
    elif "position" in name and shape:
        values = np.broadcast_to(np.arange(shape[-1]), shape)
    elif spec.dtype.itemsize == 1:
        values = generator.integers(np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max, shape, endpoint=True)
    elif re.search("ids|token", name):
        values = generator.integers(1, _SMALL_VOCABULARY, shape)
    else:
        values = generator.integers(0, 2, shape)  # it may be an index into anything
    return np.array(values, spec.dtype, order="C")
