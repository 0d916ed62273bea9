"""The one form of a linear layer.

It is `Gemm(x, W, b)` for a rank 2 input and `Add(MatMul(x, W), b)` for any other, where `W` is a constant of shape
[inputs, outputs] and `b`, if there is one, a vector.
"""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx import modules
from np_cli.models.onnx.tensors import SIZE_LIMIT, derive, read, transposed
from np_cli.optimize.handlers.layers import (
    LINEARS,
    FoldableLayer,
    is_bias_add,
    joined_parameters,
    layer_from,
    per_channel,
)
from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import FLOATS, Refused, attribute, is_quantized, operand, operator, optional, require
from np_cli.optimize.rewrite.rules import Phase, rule

LINEAR = "LINEAR"


@rule("ReplaceAddmmWithLinear", Phase.NORMALIZE, "Gemm")
def replace_addmm(g: Editor, node: ir.Node) -> ir.Value:
    """Gives a `Gemm` with a constant weight the linear form: no transposes, `alpha` and `beta` folded in."""
    x, weight, bias = operand(node), operand(node, 1), optional(node, 2)
    tensor, alpha, beta = g.tensor(weight), attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
    require(tensor.dtype in FLOATS, "not a float weight")
    flip_x, flip_weight = attribute(node, "transA", 0), attribute(node, "transB", 0)
    columns = tensor.shape.numpy()[1 - flip_weight]
    broadcast_shapes = {(), (1,), (1, 1), (1, columns)} - {(columns,)}
    is_row = bias is not None and g.is_constant(bias) and g.shape(bias) in broadcast_shapes
    require(flip_x or flip_weight or alpha != 1 or beta != 1 or is_row, "it has the form already")

    if bias is not None and beta == 0:
        bias = None
    elif bias is not None and (beta != 1 or is_row):
        numbers = per_channel(g, bias, columns, -1) if is_row else g.array(bias).astype(np.float64)
        bias = g.constant_like(numbers * beta, weight, bias.name)
    if flip_weight or alpha != 1:
        require(g.is_private(weight) or tensor.nbytes <= SIZE_LIMIT, "a shared weight would be stored twice")
        tensor = transposed(tensor, [1, 0]) if flip_weight else tensor
        if alpha == 1:
            weight = g.constant(tensor, weight.name)
        else:
            weight = g.constant_like(read(tensor).astype(np.float64) * alpha, weight, weight.name)
    x = g.transpose(x, [1, 0]) if flip_x else x
    return _mark(g.copy(node, x, weight, bias, alpha=None, beta=None, transA=None, transB=None))


@rule("ReplaceMatmul2dWithLinear", Phase.NORMALIZE, "MatMul")
def replace_matmul_2d(g: Editor, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Turns a `MatMul` of a rank 2 input by a constant, with its bias, into one `Gemm`."""
    require(g.rank(operand(node)) == 2 and g.rank(operand(node, 1)) == 2, "not two matrices")
    end, weight, bias = _linear_parts(g, node)
    return {end: _mark(g.op("Gemm", operand(node), weight, bias))}


@rule("ReplaceMatmul3dWithLinear", Phase.NORMALIZE, "MatMul")
def replace_matmul_3d(g: Editor, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Makes a `MatMul` of a rank 3 input by a constant, with its bias, one LINEAR module in the linear form."""
    require(g.rank(operand(node)) == 3, "another rank")
    return _as_linear(g, node)


@rule("ReplaceMatmulWithLinear", Phase.NORMALIZE, "MatMul")
def replace_matmul(g: Editor, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Does the same for an input of any other rank, or of unknown rank."""
    shape = g.facts(operand(node)).shape
    require(shape is None or len(shape) not in (2, 3), "another rank")
    return _as_linear(g, node)


def _as_linear(g: Editor, node: ir.Node) -> dict[ir.Value, ir.Value]:
    end, weight, bias = _linear_parts(g, node)
    last = end.producer() or node
    in_form = weight is operand(node, 1) and (bias is None or bias is operand(last, 1))
    require(not (in_form and all(modules.KIND_KEY in n.metadata_props for n in (node, last))), "it is one already")
    origin = [node, last]
    matmul = _mark(g.copy(node, operand(node), weight, origin=origin))
    return {end: matmul if bias is None else _mark(g.copy(last, matmul, bias, origin=origin[::-1]))}


def _linear_parts(g: Editor, node: ir.Node) -> tuple[ir.Value, ir.Value, ir.Value | None]:
    """A `MatMul`'s last value, its weight as a matrix and its bias as a vector."""
    x, weight = operand(node), operand(node, 1)
    tensor = g.tensor(weight)
    sizes = tensor.shape.numpy()
    require(tensor.dtype in FLOATS and not g.is_constant(x), "not a float layer")
    require(len(sizes) >= 2 and 0 not in sizes and all(size == 1 for size in sizes[:-2]), "the weight is no matrix")
    if len(sizes) > 2:
        require(g.rank(x) >= len(sizes), "the weight adds axes")
        require(g.is_private(weight) or tensor.nbytes <= SIZE_LIMIT, "a shared weight would be stored twice")
        weight = g.constant(derive(np.asarray, [tensor], sizes[-2:]), weight.name)
    add = g.read_by(node.outputs[0], ["Add"])
    if add is None or not is_bias_add(g, add):
        return node.outputs[0], weight, None
    bias = g.with_constant(add)[1]
    if g.shape(bias) != sizes[-1:]:
        bias = g.constant(np.broadcast_to(g.array(bias).ravel(), sizes[-1]).copy(), bias.name)
    return add.outputs[0], weight, bias


def _mark(value: ir.Value) -> ir.Value:
    if node := value.producer():
        node.metadata_props.setdefault(modules.KIND_KEY, LINEAR)
    return value


@rule("FuseQKV", Phase.FUSE_LAST, *LINEARS)
def fuse_qkv(g: Editor, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Joins linear layers that share an input into one and a `Split`. Each keeps its own id and name."""
    x = operand(node)
    require(not g.is_private(x) and not g.is_constant(x), "nothing else reads the input")
    layers = [_joinable(g, node)]
    for other, index in x.uses():
        if index == 0 and other is not node and operator(other) == node.op_type and other.graph is node.graph:
            with suppress(Refused):
                layers.append(_joinable(g, other))
    require(len(layers) > 1, "no other layer reads the input")
    layers.sort(key=lambda layer: modules.members(layer.node))

    widths = [layer.channels for layer in layers]
    weights = [
        transposed(layer.weight, [1, 0]) if attribute(layer.node, "transB", 0) else layer.weight for layer in layers
    ]
    joined = derive(lambda *matrices: np.hstack(matrices), weights, (layers[0].input_channels, sum(widths)))
    weight, bias = joined_parameters(g, layers, joined)

    fused = g.node("Gemm", x, weight, bias) if node.op_type == "Gemm" else g.node("MatMul", x, weight)
    modules.set_parts(fused, [part for layer in layers for part in _parts(layer)])
    result = _mark(fused.outputs[0])
    if bias is not None and node.op_type == "MatMul":
        result = _mark(g.op("Add", result, bias))
    return dict(zip((layer.output for layer in layers), g.split(result, widths, axis=-1), strict=True))


def _joinable(g: Editor, node: ir.Node) -> FoldableLayer:
    require(not is_quantized(node), "it is quantized")
    require(not attribute(node, "transA", 0) and attribute(node, "alpha", 1.0) == 1, "it is not in the linear form")
    layer = layer_from(g, node)
    require(g.is_used(layer.output), "nothing reads it")
    return layer


def _parts(layer: FoldableLayer) -> tuple[modules.JoinedPart, ...]:
    return modules.parts(layer.node) or (modules.JoinedPart(layer.channels, modules.members_of(layer.nodes)),)
