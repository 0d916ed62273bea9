"""One type for convolutions and linear layers with constant weights, for the rules that fold arithmetic into them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx import modules
from np_cli.models.onnx.tensors import SIZE_LIMIT, derive, read
from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import FLOATS, attribute, operand, operands, operator, optional, require

CONVOLUTIONS = ("Conv", "ConvTranspose")
LINEARS = ("Gemm", "MatMul")


@dataclass(frozen=True)
class FoldableLayer:
    nodes: tuple[ir.Node, ...]  # a MatMul's bias is a second node
    weight: ir.TensorProtocol
    bias: np.ndarray | None  # float64, one number for each output channel
    channels: int

    @property
    def node(self) -> ir.Node:
        return self.nodes[0]

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def is_linear(self) -> bool:
        return self.node.op_type in LINEARS

    @property
    def channel_axis(self) -> int:
        """The channel axis of the layer's input and output, counted from the end."""
        return -1 if self.is_linear else 1 - len(self.weight.shape)

    @property
    def input_channels(self) -> int:
        sizes = self.weight.shape.numpy()
        if self.node.op_type == "Conv":
            return sizes[1] * attribute(self.node, "group", 1)
        return sizes[attribute(self.node, "transB", 0)]


def layer_at(g: Editor, node: ir.Node) -> FoldableLayer:
    """One node as a layer. A `MatMul`'s bias is not included."""
    weight = g.tensor(operand(node, 1))
    sizes = weight.shape.numpy()
    require(weight.dtype in FLOATS and 0 not in sizes, "not a float weight")
    require(g.is_private(operand(node, 1)) or weight.nbytes <= SIZE_LIMIT, "a shared weight would be stored twice")
    if node.op_type in LINEARS:
        require(len(sizes) == 2, "the weight is not a matrix")
        channels = sizes[1 - attribute(node, "transB", 0)]
    else:
        channels = sizes[0] if node.op_type == "Conv" else sizes[1] * attribute(node, "group", 1)
    stored = optional(node, 2)
    bias = None if stored is None else per_channel(g, stored, channels, -1) * attribute(node, "beta", 1.0)
    return FoldableLayer((node,), weight, bias, channels)


def layer_from(g: Editor, node: ir.Node) -> FoldableLayer:
    """The layer that starts at a node, with the bias that follows a `MatMul`."""
    layer = layer_at(g, node)
    add = g.read_by(layer.output, ["Add"])
    if add is None or not is_bias_add(g, add):
        return layer
    bias = per_channel(g, g.with_constant(add)[1], layer.channels, -1)
    return FoldableLayer((node, add), layer.weight, bias, layer.channels)


def layer_before(g: Editor, value: ir.Value, *op_types: str) -> FoldableLayer:
    """The layer that computes a value for one reader only."""
    node = g.private_producer(value, "Add", *op_types)
    if node.op_type != "Add":
        return layer_at(g, node)
    require("MatMul" in op_types and is_bias_add(g, node), "not a bias")
    return layer_from(g, g.private_producer(g.with_constant(node)[0], "MatMul"))


def is_bias_add(g: Editor, node: ir.Node) -> bool:
    """Whether a node adds one constant for each column to a `MatMul` by a constant matrix."""
    if operator(node) != "Add":
        return False
    unbiased, bias = sorted(operands(node), key=g.is_constant)
    matmul = g.made_by(unbiased, ["MatMul"])
    if matmul is None or not (g.is_constant(bias) and g.is_constant(matmul.inputs[1]) and g.is_private(unbiased)):
        return False
    sizes, weight = g.fixed_shape(bias), g.fixed_shape(operand(matmul, 1))
    is_row = len(weight) >= 2 and all(size == 1 for size in sizes[:-1]) and sizes[-1:] in ([], [1], weight[-1:])
    return is_row and (len(sizes) <= 1 or g.fits_into(bias, unbiased))


def per_channel(g: Editor, constant: ir.Value, channels: int, axis: int) -> np.ndarray:
    """A constant that varies along one axis at most, counted from the end, as a vector of finite float64."""
    sizes = g.fixed_shape(constant)
    for index, size in enumerate(sizes, start=-len(sizes)):
        require(size == 1 or (index == axis and size == channels), "it varies along another axis")
    vector = np.broadcast_to(g.array(constant).astype(np.float64).ravel(), channels)
    require(np.isfinite(vector).all(), "it is not finite")
    return vector


def scale_outputs(g: Editor, layer: FoldableLayer, scale: np.ndarray, shift: np.ndarray) -> ir.Value:
    """A layer that computes `layer(x) * scale + shift`, channel by channel."""
    sizes = layer.weight.shape.numpy()
    if layer.node.op_type == "ConvTranspose":
        factors = _across_groups(scale, attribute(layer.node, "group", 1), sizes[0])
    else:
        factors = scale[None] if layer.is_linear and not attribute(layer.node, "transB", 0) else scale[:, None]
    bias = shift if layer.bias is None else layer.bias * scale + shift
    return rebuild(g, layer, operand(layer.node), _scaled_weight(g, layer, factors), bias)


def scale_inputs(g: Editor, layer: FoldableLayer, x: ir.Value, scale: np.ndarray, bias: np.ndarray | None) -> ir.Value:
    """A layer with a new bias that computes `layer(x * scale)`."""
    if layer.node.op_type == "Conv":
        factors = _across_groups(scale, attribute(layer.node, "group", 1), layer.channels)
    else:
        factors = scale[None] if attribute(layer.node, "transB", 0) else scale[:, None]
    return rebuild(g, layer, x, _scaled_weight(g, layer, factors), bias)


def rebuild(g: Editor, layer: FoldableLayer, x: ir.Value, weight: ir.Value, bias: np.ndarray | None) -> ir.Value:
    stored = None
    if bias is not None and (bias.any() or layer.bias is not None):
        before = optional(layer.node, 2) if len(layer.nodes) == 1 else g.with_constant(layer.nodes[1])[1]
        stored = g.constant_like(bias, weight, before.name if before else f"{operand(layer.node, 1).name}.bias")
    if layer.node.op_type != "MatMul":
        return g.copy(layer.node, x, weight, stored, origin=layer.nodes, beta=None)
    unbiased = g.copy(layer.node, x, weight, origin=layer.nodes)
    if stored is None:
        return unbiased
    add = g.node("Add", unbiased, stored, origin=layer.nodes)
    if kind := layer.node.metadata_props.get(modules.KIND_KEY):
        add.metadata_props[modules.KIND_KEY] = kind
    return add.outputs[0]


def joined_parameters(
    g: Editor, layers: Sequence[FoldableLayer], tensor: ir.TensorProtocol
) -> tuple[ir.Value, ir.Value | None]:
    """The weight and bias of one layer that gives the channels of several. `tensor` is their joined weights."""
    weight = g.constant(tensor, f"{operand(layers[0].node, 1).name}.joined")
    if all(layer.bias is None for layer in layers):
        return weight, None
    biases = [np.zeros(layer.channels) if layer.bias is None else layer.bias for layer in layers]
    return weight, g.constant_like(np.concatenate(biases), weight, f"{weight.name}.bias")


def _across_groups(scale: np.ndarray, groups: int, rows: int) -> np.ndarray:
    """Factors for a grouped weight whose second axis counts the channels within a group."""
    return np.repeat(scale.reshape(groups, -1), rows // groups, axis=0)


def _scaled_weight(g: Editor, layer: FoldableLayer, factors: np.ndarray) -> ir.Value:
    """A new weight, so that another reader of the old one is left alone. `factors` covers its first two axes."""
    old, sizes = operand(layer.node, 1), layer.weight.shape.numpy()
    require(np.isfinite(factors).all(), "the scale is not finite")
    if (factors == 1).all():
        return old
    factors = factors.reshape(factors.shape + (1,) * (len(sizes) - 2))
    if layer.weight.dtype == ir.DataType.FLOAT16 or np.abs(factors).max() > 1e18:  # it may overflow, so look now
        return g.constant_like(read(layer.weight) * factors, old, old.name)
    narrow = factors.astype(layer.weight.dtype.numpy())
    return g.constant(derive(lambda weight: weight * narrow, [layer.weight], sizes), old.name)
