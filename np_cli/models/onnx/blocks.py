"""Running an ONNX file of any size: whole if it fits in memory, and otherwise a block of nodes at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir
import psutil

from np_cli.data.samples import Tensors
from np_cli.machine.devices import CPU
from np_cli.models.onnx.external_data import graph_bytes
from np_cli.models.onnx.files import read_graph, save_graph
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.session import Runnable

_COPIES = 2  # the runtime holds a weight as stored, and again as its kernel wants it
_MOST_EXPANSION = 8  # from 4 bits to float32
_BLOCKS_IN_MEMORY = 4  # the rest is left for activations
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def available_memory() -> int:
    return psutil.virtual_memory().available


def fits_in_memory(path: Path) -> bool:
    if graph_bytes(path) * _COPIES * _MOST_EXPANSION < available_memory():
        return True  # without parsing the file, which would copy the weights that it holds
    weights = {value for node in read_graph(path).graph for value in _read_by(node) if value.is_initializer()}
    return sum(map(_loaded_bytes, weights)) < available_memory()


def open_graph(
    path: Path, device: str = CPU, *, optimize: bool = True, block_bytes: int | None = None
) -> "OnnxSession | BlockSession":
    """With `block_bytes`, it runs in blocks whose loaded weights take about that much, even if it would fit whole."""
    if block_bytes is None and fits_in_memory(path):
        return OnnxSession(path, device, optimize=optimize)
    return BlockSession(path, device, optimize=optimize, block_bytes=block_bytes)


def run_batches(session: Runnable, batches: Iterable[Tensors]) -> Iterator[dict[str, np.ndarray]]:
    """Each batch's outputs. A model that runs in blocks is read from disk once for them all."""
    if isinstance(session, BlockSession):
        return iter(session.run_all(list(batches)))
    return map(session.run, batches)


class BlockSession:
    """Holds one block's weights at a time. They are read from the model's own files, and never copied."""

    def __init__(self, path: Path, device: str = CPU, *, optimize: bool = True, block_bytes: int | None = None) -> None:
        self._path, self._device, self._optimize = path, device, optimize
        self._model = read_graph(path)
        self._model.graph.sort()
        self._blocks = _cut(self._model.graph, block_bytes or available_memory() // _BLOCKS_IN_MEMORY)

    def __len__(self) -> int:
        return len(self._blocks)

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        return self.run_all([inputs])[0]

    def run_all(self, batches: Sequence[Tensors], state: Mapping[str, str] = {}) -> list[dict[str, np.ndarray]]:
        """All the batches go through one block, and then the next.

        `state` names, for an input such as a KV cache, the output of the batch before that fills it where a batch
        leaves it out. One node must both read the input and give the output, which is not returned."""
        graph, tensors = self._model.graph, [dict(batch) for batch in batches]
        results = [str(value.name) for value in graph.outputs if value.name not in state.values()]
        for index, block in enumerate(self._blocks):
            later = {str(value.name) for each in self._blocks[index + 1 :] for value in each.inputs} | set(results)
            outputs = [value for value in block.outputs if value.name in later or value.name in state.values()]
            if outputs and tensors:
                self._advance(self._open(block, outputs, tensors[0]), tensors, state)
            tensors = [{name: each[name] for name in later if name in each} for each in tensors]
        return [{name: each[name] for name in results} for each in tensors]

    def _advance(self, session: OnnxSession, tensors: list[dict[str, np.ndarray]], state: Mapping[str, str]) -> None:
        carried: dict[str, np.ndarray] = {}
        for known in tensors:
            given = carried | known
            found = session.run({spec.name: given[spec.name] for spec in session.inputs})
            carried = {name: found.pop(output) for name, output in state.items() if output in found}
            known |= found

    def _open(self, block: "_NodeBlock", outputs: Sequence[ir.Value], known: Tensors) -> OnnxSession:
        inputs = [value for value in block.inputs if value.name in known or not value.is_initializer()]
        graph = ir.convenience.extract(self._model.graph, inputs, outputs)
        for value, original in zip(graph.inputs, inputs, strict=True):
            graph.initializers.pop(str(value.name), None)  # the default of an input that was given
            if not original.is_graph_input():
                _describe(value, known[str(value.name)])
        model = ir.Model(graph, ir_version=max(self._model.ir_version, 4), functions=[*self._model.functions.values()])
        serialized = ir.to_proto(model).SerializeToString()
        return OnnxSession(serialized, self._device, optimize=self._optimize, weights_in=self._path.parent)


class _NodeBlock:
    def __init__(self) -> None:
        self.inputs: dict[ir.Value, None] = {}  # the graph's own, and what earlier blocks gave
        self.outputs: dict[ir.Value, None] = {}
        self.weights: set[ir.Value] = set()
        self.bytes = 0


def _cut(graph: ir.Graph, most_bytes: int) -> list[_NodeBlock]:
    """A block ends just before a node with weights. Constant and DequantizeLinear nodes are repeated in each block
    that reads them, so that the runtime fuses the same integer kernels as in the whole graph."""
    blocks, sources = [_NodeBlock()], dict[ir.Value, list[ir.Value]]()

    def origins(values: Iterable[ir.Value]) -> list[ir.Value]:
        return list(dict.fromkeys(origin for value in values for origin in sources.get(value, [value])))

    def add(read: Sequence[ir.Value], given: Sequence[ir.Value]) -> None:
        weights = {value for value in read if value.is_initializer()}
        added = sum(map(_loaded_bytes, weights - blocks[-1].weights))
        has_matrix = any(value.shape and len(value.shape) > 1 for value in weights)
        if has_matrix and blocks[-1].bytes and blocks[-1].bytes + added > most_bytes:
            blocks.append(_NodeBlock())
        block = blocks[-1]
        block.bytes += sum(map(_loaded_bytes, weights - block.weights))
        block.weights |= weights
        fed = (value for value in read if value.is_graph_input() or not value.is_initializer())
        block.inputs |= dict.fromkeys(value for value in fed if value not in block.outputs)
        block.outputs |= dict.fromkeys(given)

    for node in graph:
        read = origins(_read_by(node))
        is_constant = node.op_type not in _RANDOM and all(each.is_initializer() for each in read)
        if is_constant or node.op_type == "DequantizeLinear":
            sources |= dict.fromkeys(node.outputs, read)
        else:
            add(read, node.outputs)
    for value in graph.outputs:
        if value in sources or value.is_initializer():
            add(origins([value]), [value])
    return blocks


def with_bodies(node: ir.Node) -> Iterable[ir.Node]:
    """A node, and every node in its subgraphs."""
    return ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=[node]))


def _read_by(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its subgraphs read from outside themselves."""
    operands = (value for each in with_bodies(node) for value in each.inputs)
    return [value for value in operands if value is not None and value.graph is node.graph]


def _loaded_bytes(weight: ir.Value) -> int:
    """Integers that are cast to float are expanded when the model is loaded."""
    assert weight.const_value is not None
    is_expanded = any(reader.op_type == "Cast" for reader in weight.consumers())
    return _COPIES * (weight.const_value.size * 4 if is_expanded else weight.const_value.nbytes)


def _describe(value: ir.Value, example: np.ndarray | list[np.ndarray]) -> None:
    """A file need not record the types of its inner tensors, and an input must have one."""
    if isinstance(example, list):
        value.type = value.type or ir.SequenceType(ir.TensorType(ir.tensor(example[0]).dtype))
    else:
        value.type, value.shape = ir.TensorType(ir.tensor(example).dtype), ir.Shape([None] * example.ndim)


def open_session(model: ir.Model, device: str) -> OnnxSession:
    with temporary_file(model) as path:
        return OnnxSession(path, device)


@contextmanager
def temporary_file(model: ir.Model) -> Iterator[Path]:
    """A session is opened by way of a file, which works at any size and never serializes the weights."""
    with TemporaryDirectory(prefix="np-") as folder:
        path = Path(folder) / "model.onnx"
        save_graph(model.clone(), path, external_data=True)
        yield path
