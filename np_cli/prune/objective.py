"""The error at the outputs that pruning keeps small, as a random direction to backpropagate and as a measured sum."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from np_cli.data.samples import Batch, Tensors
from np_cli.models.error_measures import log_softmax
from np_cli.optimize.rewrite.nodes import operands
from np_cli.prune.gradients import Read
from np_cli.prune.graph import FloatGraph

_WIDEST_MARGIN = 2.0  # between the two top logits, after softening; a confident sample then still counts


class Objective:
    """A classifier's error is the KL divergence of its softened classes, to second order. That of any other output is
    its squared error, as a share of its energy."""

    def __init__(self, classifies: bool) -> None:
        self._classifies, self._generator = classifies, np.random.default_rng(0)
        self._energies: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])  # a sum and its count

    def seeds(
        self, graph: FloatGraph, varying: Collection[ir.Value], read: Read, batch: Batch
    ) -> dict[ir.Value, np.ndarray]:
        """The expected square of a seed's product with a change in the outputs is the error of that change."""
        seeds = {}
        for value in _last_floats(graph, varying, batch):
            y = np.nan_to_num(read(value), posinf=0, neginf=0)
            seed = self._generator.choice(np.array([-1, 1], np.float32), y.shape) * _counted(y, batch)
            if self._holds_classes(y):
                odds = _softened(y)
                seed *= np.sqrt(odds)
                seed -= odds * seed.sum(axis=-1, keepdims=True)
            else:
                energy = self._energies[str(value.name)]
                energy[:] = energy[0] + float(np.square(y * seed).sum()), energy[1] + batch.size
                seed *= np.float32((energy[0] / energy[1] + 1e-30) ** -0.5)
            seeds[value] = seed
        return seeds

    def error(self, expected: Tensors, found: Tensors, batch: Batch) -> float:
        """Of the outputs that were given seeds."""
        total = 0.0
        for name, y in expected.items():
            if not (isinstance(y, np.ndarray) and y.dtype.kind == "f" and y.shape == found[name].shape):
                continue
            change = np.nan_to_num(found[name] - y, posinf=0, neginf=0) * _counted(y, batch)
            if self._holds_classes(y):
                odds = _softened(y)
                total += float((odds * np.square(change - (odds * change).sum(axis=-1, keepdims=True))).sum())
            elif energy := self._energies.get(name):
                total += float(np.square(change).sum()) / (energy[0] / energy[1] + 1e-30)
        return total

    def _holds_classes(self, y: np.ndarray) -> bool:
        """As logits, and not yet as probabilities."""
        has_classes = self._classifies and y.ndim in (2, 3) and y.shape[-1] > 1
        return has_classes and not (y.min(initial=0) >= 0 and np.allclose(y.sum(axis=-1), 1, atol=1e-3))


def _softened(logits: np.ndarray) -> np.ndarray:
    margins = np.diff(np.partition(logits, -2, axis=-1)[..., -2:])
    return np.asarray(np.exp(log_softmax(logits / np.maximum(margins / _WIDEST_MARGIN, 1))))


def _last_floats(graph: FloatGraph, varying: Collection[ir.Value], batch: Batch) -> Iterator[ir.Value]:
    """The scored outputs. One that is no float, such as a class's number, gives way to the floats that decide it."""
    waiting = [value for value in graph.model.graph.outputs if value.name not in batch.unscored]
    for value in waiting:
        if value in varying:
            yield value
        elif (node := value.producer()) and node.op_type not in ("Shape", "Size"):
            waiting += [each for each in operands(node) if each not in waiting]


def _counted(y: np.ndarray, batch: Batch) -> np.ndarray:
    """Ones, but zeros for padding and for the samples that only fill a batch."""
    mask = batch.token_mask
    if mask is None or y.shape[:2] != mask.shape:
        rows = len(y) if y.ndim else 1
        is_batch = y.ndim and rows == next((len(each) for each in batch.inputs.values() if np.ndim(each)), None)
        mask = np.arange(rows) < (batch.size if is_batch else rows)
    return mask.reshape(mask.shape[: y.ndim] + (1,) * (y.ndim - mask.ndim)).astype(np.float32)
