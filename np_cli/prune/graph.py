"""The float graph that is pruned, and the copies of it that are edited."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from np_cli.models.onnx.layers import OnnxLayer, find_layers, is_row
from np_cli.models.onnx.splice import Splice, Splicer, integers
from np_cli.models.onnx.tensors import read, stored_tensor
from np_cli.models.operators import Operator
from np_cli.optimize.groundwork import groundwork_rules
from np_cli.optimize.rewrite.driver import Driver
from np_cli.optimize.rewrite.reader import GraphReader

_OF_A_WINDOW = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")


class FloatGraph:
    """With constant weights and known shapes. Only the main graph is pruned, and not the bodies of If and Loop."""

    def __init__(self, model: ir.Model) -> None:
        _simplify(model)
        splicer = Splicer(model)
        for layer in _refittable(model):
            _give_bias(splicer, layer)
        self.model, self.reader = model, GraphReader(model)
        self.reader.inference.record(model)
        self.nodes = list(model.graph)
        self.layers = [layer for layer in find_layers(model) if layer.head.graph is model.graph]
        heads = {layer.head for layer in _refittable(model)}
        self.weighted = [layer for layer in self.layers if layer.head in heads]  # each with a bias of its own


class Draft:
    """A copy that is being pruned. Its nodes and values are looked up by the original's."""

    def __init__(self, graph: FloatGraph) -> None:
        self.model = graph.model.clone()
        self.splicer = Splicer(self.model)
        self._nodes = dict(zip(graph.nodes, self.model.graph, strict=True))

    def node(self, original: ir.Node) -> ir.Node:
        return self._nodes[original]

    def value(self, original: ir.Value) -> ir.Value:
        producer, index = original.producer(), original.index()
        assert producer is not None and index is not None
        return self._nodes[producer].outputs[index]

    def before(self, original: ir.Node) -> Splice:
        return self.splicer.before(self._nodes[original]).apart()

    def set_operand(self, original: ir.Node, index: int, values: np.ndarray, role: str = "constant") -> None:
        """A new constant, since the old one may be shared."""
        node = self._nodes[original]
        node.resize_inputs(max(len(node.inputs), index + 1))  # a Split may not have stated its sizes
        node.replace_input_with(index, self.before(original).constant(values, role))

    def set_weights(
        self, layer: OnnxLayer, rows: np.ndarray, bias: np.ndarray, window: Sequence[int] | None = None
    ) -> None:
        """`rows` are laid out as by `layer.rows()`. A convolution may get another window."""
        head, copy = layer.head, self._nodes[layer.head]
        self.set_operand(head, 1, _as_weight(layer, rows, window), "weight")
        for name in ("alpha", "beta", *(_OF_A_WINDOW if window else ())):
            copy.attributes.pop(name, None)
        if head.op_type == "MatMul":
            self.set_operand(layer.nodes[1], int(layer.nodes[1].inputs[0] is head.outputs[0]), bias, "bias")
        else:
            self.set_operand(head, 2, bias, "bias")

    def add_layer_before(self, layer: OnnxLayer, rows: np.ndarray, bias: np.ndarray) -> None:
        """One of the same kind and the same module, which reads what that layer read."""
        copy = self._nodes[layer.head]
        splice = self.splicer.before(copy)
        if layer.operator is Operator.CONV:
            result = splice.op("Conv", copy.inputs[0], _as_weight(layer, rows), bias, **copy.attributes)
        else:
            result = splice.op("Add", splice.op("MatMul", copy.inputs[0], rows.T), bias)
        copy.replace_input_with(0, result)

    def resize(self, original: ir.Node, axis: int, size: int, rank: int) -> None:
        """Changes one size that a Reshape asks for. Its kin name no sizes."""
        node = self._nodes[original]
        if node.op_type != "Reshape" or (shape := node.inputs[1]) is None:
            return
        if (stored := stored_tensor(shape)) is not None:
            sizes = read(stored)
            self.set_operand(original, 1, np.where((np.arange(rank) == axis) & (sizes > 0), size, sizes), "shape")
        else:
            node.replace_input_with(
                1, self.before(original).op("Where", np.arange(rank) == axis, integers([size]), shape)
            )

    def forget_shapes(self, originals: Iterable[ir.Value]) -> None:
        for value in map(self.value, originals):
            if not value.is_graph_output():
                value.shape = None

    def finished(self) -> ir.Model:
        self.model.graph.sort()
        RemoveUnusedNodesPass()(self.model)
        _simplify(self.model)
        return self.model


def _simplify(model: ir.Model) -> None:
    driver = Driver(model, groundwork_rules())
    driver.simplify()
    driver.finish()


def _refittable(model: ir.Model) -> Iterator[OnnxLayer]:
    """Linear layers and convolutions in float32, with the same bias at every position."""
    for layer in find_layers(model):
        if layer.weight and layer.operator in (Operator.LINEAR, Operator.CONV) and layer.head.graph is model.graph:
            has_row = not any(layer.head.inputs[2:]) or is_row(layer.bias, len(layer.rows()))
            if has_row and layer.weight.dtype is ir.DataType.FLOAT and np.isfinite(layer.weight.read()).all():
                yield layer


def _give_bias(splicer: Splicer, layer: OnnxLayer) -> None:
    """One value for each output, which a refit can change and a cut can shorten. Zeros are removed again later."""
    head, outputs, splice = layer.head, len(layer.rows()), splicer.before(layer.head)
    if layer.bias is not None and layer.bias.shape == (outputs,):
        return
    bias = layer.bias_values(outputs)
    if head.op_type == "MatMul":
        matmul = splice.node("MatMul", head.inputs)
        matmul.metadata_props.update(head.metadata_props)
        splice.replace([head], splice.op("Add", matmul.outputs[0], bias))
    else:
        head.attributes.pop("beta", None)
        head.resize_inputs(3)
        head.replace_input_with(2, splice.constant(bias, "bias"))


def _as_weight(layer: OnnxLayer, rows: np.ndarray, window: Sequence[int] | None = None) -> np.ndarray:
    if layer.operator is Operator.CONV:
        return np.moveaxis(rows.reshape(len(rows), *(window or (layer.weight_shape or ())[2:]), -1), -1, 1)
    return rows if layer.head.attributes.get_int("transB", 0) else rows.T
