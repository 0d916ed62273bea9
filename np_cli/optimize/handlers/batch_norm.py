"""Batch normalization in inference, which is a scale and a shift for each channel."""

import numpy as np
import onnx_ir as ir

from np_cli.optimize.handlers.layers import CONVOLUTIONS, LINEARS, FoldableLayer, layer_before, scale_outputs
from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import RESHAPES, Refused, attribute, operand, operands, require
from np_cli.optimize.rewrite.rules import Phase, rule
from np_cli.optimize.rewrite.sizes import product, quotient

_NORM = "BatchNormalization"


def is_inference(node: ir.Node) -> bool:
    return not attribute(node, "training_mode", 0) and not any(value.name for value in node.outputs[1:])


def _affine(g: Editor, node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    require(is_inference(node), "it uses the batch's own statistics")
    gamma, beta, mean, variance = (g.array(value).astype(np.float64) for value in operands(node)[1:])
    spread = variance + attribute(node, "epsilon", 1e-5)
    require((spread > 0).all() and np.isfinite([gamma, beta, mean]).all(), "its result is not finite")
    scale = gamma / np.sqrt(spread)
    return scale, beta - mean * scale


@rule("FuseConsecutiveBatchNorm", Phase.FUSE, _NORM)
def fuse_consecutive_batch_norm(g: Editor, node: ir.Node) -> ir.Value:
    """Merges two batch normalizations in a row."""
    first = g.private_producer(operand(node), _NORM)
    require(is_inference(first), "it uses the batch's own statistics")
    scale, shift = _affine(g, node)
    x, gamma, beta, mean, variance = operands(first)
    gamma = g.constant_like(g.array(gamma) * scale, gamma, gamma.name)
    beta = g.constant_like(g.array(beta) * scale + shift, beta, beta.name)
    return g.copy(first, x, gamma, beta, mean, variance)


@rule("FuseBNToConv", Phase.FUSE, _NORM)
def fuse_bn_to_conv(g: Editor, node: ir.Node) -> ir.Value:
    """Folds batch normalization into the convolution, plain or transposed, before it."""
    return scale_outputs(g, layer_before(g, operand(node), *CONVOLUTIONS), *_affine(g, node))


@rule("CommuteBNBeforeLinearOp", Phase.FUSE, _NORM)
def commute_bn_before_linear(g: Editor, node: ir.Node) -> ir.Value:
    """Moves batch normalization back across reshapes and transposes, into the layer that feeds it."""
    value, axis, between = operand(node), 1, []
    scale, shift = _affine(g, node)
    while (move := g.made_by(value, (*RESHAPES, "Transpose", "Identity"))) is not None:
        require(g.is_private(value), "the value in between has other readers")
        if move.op_type == "Transpose":
            axis = g.permutation(move)[axis]
        else:
            axis, channel_of = _channels_before_reshape(g, move, axis)
            require((scale[channel_of] == scale[channel_of[:1]]).all(), "a channel would need several scales")
            require((shift[channel_of] == shift[channel_of[:1]]).all(), "a channel would need several shifts")
            scale, shift = scale[channel_of[0]], shift[channel_of[0]]
        between.append(move)
        value = operand(move)
    layer = layer_before(g, value, *LINEARS, *(CONVOLUTIONS if between else ()))
    require(axis - g.rank(value) == layer.channel_axis, "it normalizes another axis than the layer's channels")
    value = scale_outputs(g, layer, scale, shift)
    for move in reversed(between):
        value = g.copy(move, value, *move.inputs[1:])
    return value


def _channels_before_reshape(g: Editor, node: ir.Node, axis: int) -> tuple[int, np.ndarray]:
    """The axis that becomes `axis`, and in each column the channels that one of its positions turns into."""
    before, after = g.shape(operand(node)), g.shape(node.outputs[0])
    channels, inner = after[axis], product(after[axis + 1 :])
    for index in reversed(range(len(before))):
        size, stride = before[index], product(before[index + 1 :])
        if not isinstance(size, int) or not isinstance(channels, int) or (size == 1 and channels > 1):
            continue
        outer = quotient(product(before[index:]), product(after[axis:]))
        if isinstance(outer, int) and isinstance(repeats := quotient(inner, stride), int):  # the axis is split
            return index, np.tile(np.arange(channels).repeat(repeats), outer)[None]
        if outer == 1 and isinstance(merged := quotient(stride, inner), int):  # later axes are merged into it
            return index, np.arange(channels).reshape(size, merged).T
    raise Refused("the channels come from several axes")


@rule("CommuteBNBeforeJoinOp", Phase.FUSE, _NORM)
def commute_bn_before_join(g: Editor, node: ir.Node) -> ir.Value:
    """Moves batch normalization back through a `Concat` or `Add`, when every branch is a layer that can absorb it."""
    join = g.private_producer(operand(node), "Concat", "Add")
    scale, shift = _affine(g, node)
    layers = [_absorbing_layer(g, value, g.rank(operand(node))) for value in operands(join)]
    if join.op_type == "Concat" and g.axis(attribute(join, "axis"), operand(node)) == 1:
        edges = np.cumsum([layer.channels for layer in layers])[:-1]
        scales, shifts = np.split(scale, edges), np.split(shift, edges)
    else:
        require(all(layer.channels == len(scale) for layer in layers), "a branch is broadcast across the channels")
        scales = [scale] * len(layers)
        shifts = [shift] * len(layers) if join.op_type == "Concat" else [shift, np.zeros_like(shift)]
    return g.copy(join, *(scale_outputs(g, *branch) for branch in zip(layers, scales, shifts, strict=True)))


def _absorbing_layer(g: Editor, value: ir.Value, rank: int) -> FoldableLayer:
    layer = layer_before(g, value, *CONVOLUTIONS, *LINEARS)
    require(rank + layer.channel_axis == 1, "it normalizes another axis than the layer's channels")
    return layer


@rule("ReplaceBatchNormWithConv", Phase.FUSE_LAST, _NORM)
def replace_batch_norm_with_conv(g: Editor, node: ir.Node) -> ir.Value:
    """Turns a batch normalization that nothing absorbed into a depthwise 1x1 convolution."""
    x = operand(node)
    scale, shift = _affine(g, node)
    ones = [1] * (g.rank(x) - 2)
    require(ones, "there is no spatial axis")
    require(g.dtype(x) in (ir.DataType.FLOAT, ir.DataType.FLOAT16), "the runtime has no such convolution")
    weight = g.constant_like(scale.reshape(-1, 1, *ones), x, operand(node, 1).name)
    bias = g.constant_like(shift, x, operand(node, 2).name)
    return g.op("Conv", x, weight, bias, group=len(scale), kernel_shape=ones)
