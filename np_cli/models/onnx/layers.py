"""Finding the layers that can have their own precision."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from np_cli.models.layers import Layer, Member, Shape
from np_cli.models.onnx.constants import Constant, float_constant, origin
from np_cli.models.onnx.modules import JoinedPart, members, members_of, parts
from np_cli.models.operators import Operator

BETWEEN_CONVOLUTIONS = {
    "Add": Operator.ADD,
    "Mul": Operator.MUL,
    "Concat": Operator.CONCAT,
    "MaxPool": Operator.POOL,
    "AveragePool": Operator.POOL,
    "GlobalAveragePool": Operator.POOL,
    "Sigmoid": Operator.ACTIVATION,
    "LeakyRelu": Operator.ACTIVATION,
}
"""Operators without weights that have an integer kernel, which keeps a convolutional network in integers."""

ATTENTION = "MultiHeadAttention"
OUTLIER_WEIGHT = "outlier_weight"  # in the name of what a layer keeps in float, so that a later step does too
ALREADY_QUANTIZED = "its weight is already quantized"
_INTEGER_LAYERS = {
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits"), Operator.LINEAR),
    "GatherBlockQuantized": Operator.EMBEDDING,
    "DynamicQuantizeLSTM": Operator.RECURRENT,
}
_RECURRENT = ("LSTM", "GRU", "RNN")
_UNSUPPORTED = ("Einsum", "DeformConv", "FusedConv", "FusedGemm", "FusedMatMul", "Attention")


@dataclass(frozen=True, eq=False)
class OnnxLayer(Layer):
    nodes: tuple[ir.Node, ...]  # the operator, then the bias or the clamp that its kernel absorbs
    weight: Constant | None = None
    bias: Constant | None = None

    @property
    def head(self) -> ir.Node:
        return self.nodes[0]

    @property
    def inputs(self) -> list[ir.Value]:
        """The activations that it reads."""
        operands = self.head.inputs if self.head.op_type in BETWEEN_CONVOLUTIONS else self.head.inputs[:1]
        return [value for value in operands if value is not None]

    @property
    def output(self) -> ir.Value:
        return _first_output(self.nodes[-1])

    @property
    def key(self) -> str:
        return str(_first_output(self.head).name)

    @property
    def members(self) -> tuple[Member, ...]:
        return members_of(self.nodes)

    @property
    def name(self) -> str:
        return self.members[0].name if self.members else self.head.name or self.key

    @property
    def parts(self) -> tuple[JoinedPart, ...]:
        """The linear layers that FuseQKV joined into this one, if it did."""
        return parts(self.head)

    @property
    def listed_modules(self) -> Mapping[tuple[Member, ...], Shape | None]:
        shape = self.weight_shape
        joined = {part.members: shape and (shape[0], part.width) for part in self.parts if part.members}
        return joined or super().listed_modules

    @property
    def input_names(self) -> list[str]:
        return [str(value.name) for value in self.inputs]

    @property
    def output_name(self) -> str:
        return str(self.output.name)

    @property
    def weight_shape(self) -> Shape | None:
        return self.weight.shape if self.weight else None

    @property
    def fan_in(self) -> int:
        if self.weight and self.operator is Operator.LINEAR:
            return self.weight.shape[self.head.attributes.get_int("transB", 0)]
        return super().fan_in

    @property
    def groups(self) -> int:
        return self.head.attributes.get_int("group", 1)

    @property
    def is_dilated(self) -> bool:
        return is_dilated(self.head)

    def rows(self) -> np.ndarray:
        assert self.weight is not None
        weight, attributes = self.weight.read(), self.head.attributes
        match self.operator:
            case Operator.LINEAR:
                rows = weight if attributes.get_int("transB", 0) else weight.T
                alpha = attributes.get_float("alpha", 1.0)
                return rows if alpha == 1 else rows * np.float32(alpha)
            case Operator.CONV:
                return np.moveaxis(weight, 1, -1).reshape(len(weight), -1)
            case Operator.CONV_TRANSPOSE:
                return np.moveaxis(weight, 1, 0).reshape(weight.shape[1], -1)
            case Operator.RECURRENT:  # of its input; the weight of its state follows it
                return weight.reshape(-1, weight.shape[2])
        return weight

    def as_weight(self, rows: np.ndarray) -> np.ndarray:
        """Back from `rows` to the operator's layout; a linear layer's is MatMul's."""
        assert self.weight is not None
        first, second, *window = self.weight.shape
        match self.operator:
            case Operator.LINEAR:
                return rows.T
            case Operator.CONV:
                return np.moveaxis(rows.reshape(first, *window, second), -1, 1)
            case Operator.CONV_TRANSPOSE:
                return np.moveaxis(rows.reshape(second, first, *window), 0, 1)
        return rows

    def bias_values(self, channels: int) -> np.ndarray:
        """One for each output channel; zeros if it has no bias."""
        if self.bias is None:
            return np.zeros(channels, np.float32)
        beta = np.float32(self.head.attributes.get_float("beta", 1.0))
        return np.broadcast_to(self.bias.read().reshape(-1), channels) * beta


def find_layers(model: ir.Model) -> list[OnnxLayer]:
    """In the graph's order, those in the bodies of If, Loop and Scan included."""
    layers: list[OnnxLayer] = []
    absorbed: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        if node not in absorbed and (layer := _layer_at(node)) is not None:
            layers.append(layer)
            absorbed.update(layer.nodes)
    return layers


def freeze_weights(model: ir.Model) -> list[str]:
    """Takes the layers' parameters out of the graph's inputs, where old exporters list them, and returns their names.
    Any other input that has a default stays."""
    listed = list(model.graph.inputs)
    if not any(value.is_initializer() for value in listed):
        return []
    model.graph.inputs[:] = [value for value in listed if not value.is_initializer()]
    weighted = [node for layer in find_layers(model) if layer.weight for node in layer.nodes if node.op_type != "Clip"]
    norms = [node for node in model.graph.all_nodes() if node.op_type.endswith("Normalization")]
    operands = (node.inputs[:4] if node.op_type in _RECURRENT else node.inputs for node in (*weighted, *norms))
    frozen = {constant.source for values in operands for value in values if (constant := float_constant(value))}
    model.graph.inputs[:] = [value for value in listed if value not in frozen]
    return [str(value.name) for value in listed if value in frozen]


def float_modules(model: ir.Model, layers: Sequence[OnnxLayer]) -> dict[Member, str]:
    """The modules that are always in float, such as norms, with their operators."""
    in_layers = {member for layer in layers for member in layer.members}
    nodes = model.graph.all_nodes()
    return {member: node.op_type for node in nodes for member in members(node) if member not in in_layers}


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads a value, if nothing else does."""
    uses = list(value.uses())
    if len(uses) != 1 or value.is_graph_output() or uses[0].node.graph is not value.graph:
        return None
    return uses[0].node


def attention_after(layer: OnnxLayer) -> tuple[ir.Node, ...]:
    """The Split and the fused attention that get q, k and v from this layer. Empty if the scores have a bias."""
    split = only_reader(layer.output)
    if split is None or split.op_type != "Split" or layer.head.op_type != "MatMul":
        return ()
    attention = only_reader(split.outputs[0])
    if attention is None or attention.op_type != ATTENTION or attention.inputs[:3] != tuple(split.outputs):
        return ()
    plain = not any(attention.inputs[3:4]) and not any(attention.inputs[5:]) and len(attention.outputs) == 1
    shapes = {None if value.shape is None else value.shape[-1] for value in split.outputs}
    evenly = layer.weight is not None and shapes == {layer.weight.shape[1] / 3}
    return (split, attention) if plain and evenly and all(map(only_reader, split.outputs)) else ()


def is_row(constant: Constant | None, channels: int) -> bool:
    """Whether a constant is the same for every position, with a value for each channel or one for all."""
    return constant is not None and math.prod(constant.shape[:-1]) == 1 and math.prod(constant.shape) in (1, channels)


def is_dilated(node: ir.Node) -> bool:
    return any(step != 1 for step in node.attributes.get_ints("dilations", ()))


def _first_output(node: ir.Node) -> ir.Value:
    """A recurrent layer may leave out its sequence, and give only its last state."""
    return next((value for value in node.outputs if value.name), node.outputs[0])


def _layer_at(node: ir.Node) -> OnnxLayer | None:
    if node.op_type in _UNSUPPORTED:
        return OnnxLayer(Operator.MATMUL, (node,), obstacle=f"np has no integer form of {node.op_type}")
    if node.op_type == ATTENTION:
        return OnnxLayer(Operator.MATMUL, (node,), obstacle="both operands are activations")
    if node.op_type in _INTEGER_LAYERS:
        return OnnxLayer(_INTEGER_LAYERS[node.op_type], (node,), obstacle=ALREADY_QUANTIZED)
    if node.domain:
        return None
    if node.op_type in ("MatMul", "Gemm"):
        return _matmul(node)
    if node.op_type in ("Conv", "ConvTranspose"):
        return _convolution(node)
    if node.op_type in _RECURRENT:
        return _recurrent(node)
    if node.op_type == "Gather":
        return _embedding(node)
    if node.op_type == "AveragePool" and (obstacle := _average_obstacle(node)):
        return OnnxLayer(Operator.POOL, (node,), obstacle=obstacle)
    if node.op_type in BETWEEN_CONVOLUTIONS and members(node) and len(node.outputs) == 1:
        nodes = (node,) if node.op_type == "MaxPool" else _with_clamp(node)
        return OnnxLayer(BETWEEN_CONVOLUTIONS[node.op_type], nodes)
    return None


def _matmul(node: ir.Node) -> OnnxLayer:
    weight = float_constant(node.inputs[1])
    if weight is None:
        if obstacle := _weight_obstacle(node.inputs[1]):
            return OnnxLayer(Operator.LINEAR, (node,), obstacle=obstacle)
        if origin(node.inputs[0]) is not None:
            obstacle = "its constant is the left operand, which no kernel packs"
            return OnnxLayer(Operator.MATMUL, (node,), obstacle=obstacle)
        return OnnxLayer(Operator.MATMUL, (node,), obstacle="both operands are activations")
    if len(weight.shape) != 2 or 0 in weight.shape:
        return OnnxLayer(Operator.MATMUL, (node,), obstacle="its constant is not a matrix")
    if OUTLIER_WEIGHT in str(weight.source.name):
        obstacle = "it holds the outlier channels of a layer already quantized"
        return OnnxLayer(Operator.LINEAR, (node,), obstacle=obstacle)
    if node.op_type == "Gemm":
        bias = float_constant(node.inputs[2]) if len(node.inputs) > 2 else None
        return OnnxLayer(Operator.LINEAR, (node,), weight, bias)
    add = only_reader(node.outputs[0])
    if add is not None and add.op_type == "Add" and not add.domain:
        bias = float_constant(add.inputs[1 if add.inputs[0] is node.outputs[0] else 0])
        if bias is not None and bias.shape == weight.shape[1:]:
            return OnnxLayer(Operator.LINEAR, (node, add), weight, bias)
    return OnnxLayer(Operator.LINEAR, (node,), weight)


def _embedding(node: ir.Node) -> OnnxLayer | None:
    table = float_constant(node.inputs[0])
    if table is None or len(table.shape) != 2 or node.attributes.get_int("axis", 0) not in (0, -2):
        return None
    # One column is no smaller with a scale for each row; in a model already quantized, it is those scales.
    return OnnxLayer(Operator.EMBEDDING, (node,), table) if table.shape[1] > 1 else None


def _convolution(node: ir.Node) -> OnnxLayer:
    operator = Operator.CONV if node.op_type == "Conv" else Operator.CONV_TRANSPOSE
    weight, bias = float_constant(node.inputs[1]), node.inputs[2] if len(node.inputs) > 2 else None
    if weight is None:
        return OnnxLayer(operator, (node,), obstacle=_weight_obstacle(node.inputs[1]) or "its weight is not a constant")
    if bias is not None and float_constant(bias) is None:
        return OnnxLayer(operator, (node,), obstacle=_weight_obstacle(bias) or "its bias is not a constant")
    return OnnxLayer(operator, _with_clamp(node), weight, float_constant(bias))


def _recurrent(node: ir.Node) -> OnnxLayer:
    for value in node.inputs[1:3]:
        if float_constant(value) is None:
            obstacle = _weight_obstacle(value) or "its weight is not a constant"
            return OnnxLayer(Operator.RECURRENT, (node,), obstacle=obstacle)
    return OnnxLayer(Operator.RECURRENT, (node,), float_constant(node.inputs[1]))


def _weight_obstacle(value: ir.Value | None) -> str | None:
    """Why something that comes from an initializer is not a float constant."""
    if (source := origin(value)) is None:
        return None
    if source.is_graph_input():
        return "its weight is computed from a graph input, which the caller may replace"
    return ALREADY_QUANTIZED


def _average_obstacle(pool: ir.Node) -> str | None:
    if is_dilated(pool):
        return "the runtime's integer average pool has no dilations"
    if pool.attributes.get_int("ceil_mode", 0) and pool.attributes.get_int("count_include_pad", 0):
        return "the runtime's integer average pool miscounts the windows that ceil_mode adds"
    return None


def _with_clamp(node: ir.Node) -> tuple[ir.Node, ...]:
    """A node, and the Relu or Clip after it, which an integer output applies for free by saturating."""
    clamp = only_reader(node.outputs[0])
    if clamp is None or clamp.domain or clamp.op_type not in ("Relu", "Clip"):
        return (node,)
    for limit, side in zip(clamp.inputs[1:], (-1, 1), strict=False):
        bound = float_constant(limit)
        if limit is not None and (bound is None or side * bound.read().item() < 0):  # a range always holds zero
            return (node,)
    return (node, clamp)
