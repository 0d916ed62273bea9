"""Seeded inputs for a model that comes with no data."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from np_cli.data.card import MODEL_FILE, read_card
from np_cli.data.samples import Batch, Samples, TensorSpec
from np_cli.data.side_files import read_settings
from np_cli.errors import InputError

_SMALL_VOCABULARY = 30  # ids stay below it even in a large table, whose last rows may be special or untrained
_SMALLEST_TABLE = 2  # assumed where nothing tells the size
_DYNAMIC_SIZE = 16
_IMAGE_SIDE = 224


def card_inputs(folder: Path) -> tuple[TensorSpec, ...]:
    """A model folder's inputs. Token ids whose table the graph does not show get the vocabulary in config.json."""
    card = read_card(folder)
    specs = [TensorSpec(port.name, np.dtype(port.dtype), port.shape) for port in card.inputs]
    graph = folder / (card.components[0].file if card.components else MODEL_FILE)
    has_indices = any(spec.dtype.kind in "iu" for spec in specs)
    limits = _index_limits(graph) if has_indices and graph.is_file() else {}
    vocabulary = read_settings(folder / "config.json").get("vocab_size") or _SMALLEST_TABLE
    limits = {spec.name: vocabulary for spec in specs if _holds_tokens(spec)} | limits
    return tuple(replace(spec, index_limit=limits.get(spec.name)) for spec in specs)


def model_samples(folder: Path, seed: int = 0) -> Samples:
    """Random samples for a model folder. No text is longer than the model has positions for."""
    text = read_card(folder).text
    length = min(text.max_length, _DYNAMIC_SIZE) if text and text.max_length else None
    return random_samples(card_inputs(folder), dynamic_size=length, seed=seed)


def _index_limits(model: Path) -> dict[str, int]:
    """The size of the table that each input of an ONNX file indexes."""
    import onnx  # slow to import, and most tasks that read data never need it
    import onnx_ir as ir

    from np_cli.data.index_limits import index_limit

    graph = onnx.load(model, load_external_data=False).graph
    graph.ClearField("output")  # onnx-ir cannot read one that is a map
    inputs = ir.serde.deserialize_graph(graph).inputs
    return {value.name: limit for value in inputs if value.name and (limit := index_limit(value))}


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

    is_random = True

    def __len__(self) -> int:
        return self.count

    def take(self, count: int) -> Samples:
        return replace(self, count=min(count, self.count))

    def deal(self, folds: int) -> list[Samples]:
        counts = [len(range(fold, self.count, folds)) for fold in range(folds)]
        return [replace(self, count=count, seed=self.seed * folds + fold + 1) for fold, count in enumerate(counts)]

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
            size = rows if index == 0 else self.dynamic_size or (_IMAGE_SIDE if is_image else _DYNAMIC_SIZE)
            shape.append(axis if isinstance(axis, int) else sizes.setdefault(axis, size) if axis else size)
        return shape


def _holds_tokens(spec: TensorSpec) -> bool:
    name = spec.name.lower()
    return bool(re.search("ids|token", name)) and not re.search("mask|type|segment|position", name)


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
        values = np.broadcast_to(np.arange(shape[-1]) % (spec.index_limit or shape[-1] or 1), shape)
    elif spec.index_limit or _holds_tokens(spec):
        limit = min(spec.index_limit or _SMALL_VOCABULARY, _SMALL_VOCABULARY)
        values = generator.integers(1 if limit > _SMALLEST_TABLE else 0, limit, shape)  # 0 is usually padding
    elif spec.dtype.itemsize == 1:
        values = generator.integers(np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max, shape, endpoint=True)
    else:
        values = generator.integers(0, 2, shape)  # it may be an index into anything
    return np.array(values, spec.dtype, order="C")
