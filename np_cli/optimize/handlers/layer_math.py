"""Folding constant arithmetic into the layer beside it."""

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx.tensors import read
from np_cli.optimize.handlers.layers import (
    CONVOLUTIONS,
    LINEARS,
    FoldableLayer,
    is_bias_add,
    layer_at,
    layer_before,
    layer_from,
    per_channel,
    scale_inputs,
    scale_outputs,
)
from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import attribute, operand, require
from np_cli.optimize.rewrite.rules import Phase, rule

_MATH = ("Add", "Sub", "Mul", "Div")
_DIGITS_AT_RISK = 1 / 3  # of the type's, in an output of size 1


@rule("FuseMathToConv", Phase.FUSE, *_MATH)
def fuse_math_to_conv(g: Editor, node: ir.Node) -> ir.Value:
    """Folds constant per-channel arithmetic after a convolution into its weight and bias."""
    layer = layer_before(g, g.with_constant(node)[0], *CONVOLUTIONS)
    return scale_outputs(g, layer, *_affine(g, node, layer, layer.channels))


@rule("FuseMathToLinear", Phase.FUSE, *_MATH)
def fuse_math_to_linear(g: Editor, node: ir.Node) -> ir.Value:
    """Folds constant per-column arithmetic after a linear layer into its weight and bias."""
    layer = layer_before(g, g.with_constant(node)[0], *LINEARS)
    require(not is_bias_add(g, node), "it is the layer's bias")
    return scale_outputs(g, layer, *_affine(g, node, layer, layer.channels))


@rule("FuseInputScaleToConv", Phase.FUSE, "Conv", "ConvTranspose")
def fuse_input_scale_to_conv(g: Editor, node: ir.Node) -> ir.Value:
    """Folds a constant per-channel scale before a convolution into its weight."""
    math = g.private_producer(operand(node), "Mul", "Div")  # not a shift, which padding would not get
    layer = layer_at(g, node)
    scale, _ = _affine(g, math, layer, layer.input_channels)
    return scale_inputs(g, layer, g.with_constant(math)[0], scale, layer.bias)


@rule("FuseAffineInputToLinear", Phase.FUSE, *LINEARS)
def fuse_affine_input_to_linear(g: Editor, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Folds a constant scale or shift before a linear layer into its weight and bias."""
    math = g.private_producer(operand(node), *_MATH)
    x = g.with_constant(math)[0]
    require(not is_bias_add(g, math), "it is the bias of the layer before")
    require(not attribute(node, "transA", 0), "the input is transposed")
    layer = layer_from(g, node)
    scale, shift = _affine(g, math, layer, layer.input_channels)
    bias = layer.bias
    if shift.any():
        weight = read(layer.weight).T if attribute(node, "transB", 0) else read(layer.weight)
        shift = shift * attribute(node, "alpha", 1.0)
        # Subtracting 2015 from a year is exact. After the matmul, it cancels a large sum and leaves its rounding.
        largest_term = (np.abs(shift) * np.abs(weight).max(axis=1)).max()
        require(largest_term <= np.finfo(weight.dtype).eps ** -_DIGITS_AT_RISK, "the shift would cancel digits")
        bias = shift @ weight + (0 if bias is None else bias)
    return {layer.output: scale_inputs(g, layer, x, scale, bias)}


def _affine(g: Editor, node: ir.Node, layer: FoldableLayer, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """A node as `x * scale + shift`."""
    x, constant = g.with_constant(node)
    require(g.rank(constant) <= 1 or g.rank(constant) <= g.rank(x), "the constant adds axes")
    numbers = per_channel(g, constant, channels, layer.channel_axis)
    require(x is layer.output or g.fits_into(constant, x), "the constant widens the input")
    ones, zeros = np.ones(channels), np.zeros(channels)
    match node.op_type:
        case "Add":
            return ones, numbers
        case "Sub":
            return (ones, -numbers) if x is operand(node) else (-ones, numbers)
        case "Mul":
            return numbers, zeros
    require(x is operand(node) and numbers.all(), "not a division by a non-zero constant")
    return 1 / numbers, zeros
