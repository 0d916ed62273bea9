"""One pass forward and backward over the samples, which leaves only sums behind."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from np_cli.data.samples import Batch, Samples
from np_cli.models.onnx.layers import OnnxLayer
from np_cli.models.operators import Operator
from np_cli.optimize.rewrite.nodes import attribute, operands
from np_cli.progress import Progress
from np_cli.prune.blocks import Block
from np_cli.prune.gradients import Read, backpropagate, padded, varying_values, windows
from np_cli.prune.graph import FloatGraph
from np_cli.prune.low_rank import Factorable
from np_cli.prune.objective import Objective
from np_cli.prune.statistics import Statistics, TrialChange
from np_cli.prune.tokens import MergePoint, Stream, merging_errors
from np_cli.quantize.graph.observe import Tap, observing

_MOST_POSITIONS = 256  # of a convolution in one sample
_MULTIPLYING = ("MatMul", "Gemm", "Conv", "ConvTranspose")


@dataclass
class Analysis:
    """Each is a sum over the samples."""

    merging_errors: dict[MergePoint, np.ndarray] = field(default_factory=dict)
    multiply_adds: Counter[OnnxLayer] = field(default_factory=Counter)
    live_multiply_adds: Counter[OnnxLayer] = field(default_factory=Counter)  # of the rows that reach an output
    samples: int = 0


def analyze(
    graph: FloatGraph,
    listeners: Mapping[Block | Factorable, Statistics | TrialChange],
    stream: Stream | None,
    objective: Objective,
    rounds: Sequence[Samples],
    device: str,
    progress: Progress,
) -> Analysis:
    """Each listener gets the tensor that its site prunes, with the gradients of the result."""
    layers = {layer.head.outputs[0]: layer for layer in graph.layers if layer.head.op_type in _MULTIPLYING}
    varying = varying_values(graph, layers)
    touched = (node for node in graph.nodes if not varying.isdisjoint(node.outputs))
    needed = [value for node in touched for value in (*operands(node), *node.outputs) if value.name]
    constants = {value: graph.reader.array(value) for value in needed if graph.reader.is_constant(value)}
    taps = [Tap(str(value.name), -1) for value in needed if value not in constants and not value.is_graph_input()]
    blocks = {site.reader: listener for site, listener in listeners.items() if isinstance(site, Block)}
    factorable = {site.layer: site for site in listeners if isinstance(site, Factorable)}
    points, found = {point.tokens: point for point in (stream.points if stream else ())}, Analysis()

    def add(batch: Batch, read: Read) -> None:
        found.multiply_adds.update({layer: _multiply_adds(layer, read) for layer in layers.values()})
        for value, gradient in backpropagate(graph, varying, read, objective.seeds(graph, varying, read, batch)):
            if layer := layers.get(value):
                is_live = gradient.any(axis=1 if "Conv" in layer.head.op_type else -1)
                found.live_multiply_adds[layer] += int(_multiply_adds(layer, read) * is_live.mean())
                if layer in blocks:
                    blocks[layer].update(*_rows(layer, read, gradient, found.samples))
                if (site := factorable.get(layer)) and site.on_inputs:
                    listeners[site].update(*_rows(layer, read, gradient @ layer.rows(), found.samples))
                elif site:
                    outputs = read(layer.output if layer.operator is Operator.LINEAR else value)
                    listeners[site].update(*_rows(layer, read, gradient, found.samples, outputs))
            if stream and (point := points.get(value)):
                for each in list(zip(read(value), read(point.keys), gradient, strict=True))[: batch.size]:
                    found.merging_errors[point] = found.merging_errors.get(point, 0) + merging_errors(stream, *each)

    with observing(graph.model, taps, rounds[0], device, progress) as activations, np.errstate(all="ignore"):
        for batch in (batch for samples in rounds for batch in samples.batches()):
            progress("Measuring what matters", found.samples, sum(map(len, rounds)))
            add(batch, _reader({**batch.inputs, **activations.session.run(batch.inputs)}, constants))
            found.samples += batch.size
    return found


def _reader(tensors: dict[str, np.ndarray], constants: dict[ir.Value, np.ndarray]) -> Read:
    """An input that the samples leave out has a default."""

    def read(value: ir.Value) -> np.ndarray:
        found = constants.get(value, tensors.get(str(value.name)))
        return value.const_value.numpy() if found is None and value.const_value else np.asarray(found)

    return read


def _multiply_adds(layer: OnnxLayer, read: Read) -> int:
    node = layer.head
    x, weight, y = map(read, (*operands(node)[:2], node.outputs[0]))
    if "Conv" in node.op_type:
        return (y if node.op_type == "Conv" else x).size * math.prod(weight.shape[1:])
    return y.size * x.shape[0 if attribute(node, "transA", 0) else -1]


def _rows(
    layer: OnnxLayer, read: Read, gradient: np.ndarray, seed: int, outputs: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """A layer's inputs, or else these outputs, and their gradients: a row for each position, or for some of them."""
    if layer.operator is Operator.LINEAR:
        x = read(layer.inputs[0]) if outputs is None else outputs
        return x.reshape(-1, x.shape[-1]), gradient.reshape(-1, gradient.shape[-1])
    grid = (len(gradient), *gradient.shape[2:])
    chosen = np.random.default_rng(seed).permutation(math.prod(grid))[:_MOST_POSITIONS]
    places = np.unravel_index(chosen, grid)
    gradients = np.moveaxis(gradient, 1, -1)[places] * np.float32(math.sqrt(math.prod(grid) / len(chosen)))
    if outputs is not None:
        return np.moveaxis(outputs, 1, -1)[places], gradients
    kernel = (layer.weight_shape or ())[2:]
    whole, _ = padded(layer.head, read(layer.inputs[0]), kernel)
    return np.hstack([whole[:, *each][places] for each in windows(layer.head, kernel, grid[1:])]), gradients
