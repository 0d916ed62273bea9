"""Convolutions and pools: their attributes, their padding and their groups."""

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx.tensors import derive
from np_cli.optimize.handlers.layers import joined_parameters, layer_at
from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import attribute, known, operand, operands, optional, require
from np_cli.optimize.rewrite.rules import Phase, rule
from np_cli.optimize.rewrite.sizes import fixed


@rule("CanonicalizeConvolutionDefault", Phase.NORMALIZE, "Conv", "ConvTranspose")
def canonicalize_convolution(g: Editor, node: ir.Node) -> ir.Value:
    """Spells out a convolution's pads (from `auto_pad`), strides and dilations."""
    spelt_out = all(name in node.attributes for name in ("pads", "strides", "dilations"))
    require(not spelt_out or attribute(node, "auto_pad", "NOTSET") != "NOTSET", "they are spelt out already")
    require("output_shape" not in node.attributes, "its output shape decides the pads")
    return g.copy(node, *node.inputs, auto_pad=None, **_geometry(g, node))


def _geometry(g: Editor, node: ir.Node) -> dict[str, list[int]]:
    """A convolution's or pool's window, with every default filled in."""
    kernel = list(attribute(node, "kernel_shape") or g.fixed_shape(operand(node, 1))[2:])
    strides, dilations = (list(attribute(node, name) or [1] * len(kernel)) for name in ("strides", "dilations"))
    mode = attribute(node, "auto_pad", "NOTSET")
    pads = list(attribute(node, "pads", ()) if mode == "NOTSET" else ()) or [0] * 2 * len(kernel)
    if mode.startswith("SAME"):
        require(node.op_type == "Conv", "runtimes differ on its SAME padding")
        for axis, (width, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
            (size,) = [1] if stride == 1 else known(fixed([g.shape(operand(node))[2 + axis]]), "the pads are dynamic")
            total = max((width - 1) * dilation - (size - 1) % stride, 0)
            pads[axis] = total // 2 if mode == "SAME_UPPER" else total - total // 2
            pads[axis + len(kernel)] = total - pads[axis]
    return {"kernel_shape": kernel, "pads": pads, "strides": strides, "dilations": dilations}


@rule("FusePadToConv", Phase.FUSE, "Conv")
def fuse_pad_to_conv(g: Editor, node: ir.Node) -> ir.Value:
    """Folds zero padding of the spatial axes into the convolution's own."""
    x, pads, fill = _padding_before(g, node)
    require(fill == 0, "it does not pad with zeros")
    return g.copy(node, x, *node.inputs[1:], auto_pad=None, pads=pads)


@rule("FusePadToPool", Phase.FUSE, "AveragePool", "MaxPool")
def fuse_pad_to_pool(g: Editor, node: ir.Node) -> ir.Value:
    """Folds `Pad` into an average pool when it pads with zeros, and into a max pool when the padding can never win."""
    x, pads, fill = _padding_before(g, node)
    window = _geometry(g, node)
    require(not attribute(node, "ceil_mode", 0), "a last window is kept or dropped by where the padding starts")
    require(max(window["dilations"]) == 1, "a dilated window may see only padding")
    kernel = window["kernel_shape"]
    require(all(pad < size for pad, size in zip(pads, kernel * 2, strict=True)), "the pads are too wide")
    if node.op_type == "MaxPool":
        require(fill <= g.bounds(x).low, "the padding may be the largest value in its window")
        return g.copy(node, x, auto_pad=None, pads=pads)
    require(fill == 0, "it does not pad with zeros")
    require(attribute(node, "count_include_pad", 0) or not any(window["pads"]), "only some of the padding is counted")
    return g.copy(node, x, auto_pad=None, pads=pads, count_include_pad=1)


def _padding_before(g: Editor, node: ir.Node) -> tuple[ir.Value, list[int], float]:
    """The input of the `Pad` before a node, the two nodes' pads together, and the number that it pads with."""
    pad = g.producer(operand(node), "Pad")
    require(attribute(pad, "mode", "constant") == "constant", "it does not pad with a constant")
    own = _geometry(g, node)["pads"]
    rank = len(own) // 2 + 2
    widths = np.zeros((2, rank), np.int64)
    axes = g.ints(pad, "axes", 3)
    widths[:, list(range(rank)) if axes is None else axes] = g.array(operand(pad, 1)).reshape(2, -1)
    require(widths.min() >= 0 and not widths[:, :2].any(), "it crops, or pads the batch or the channels")
    fill = optional(pad, 2)
    return operand(pad), (widths[:, 2:].ravel() + own).tolist(), 0 if fill is None else g.scalar(fill)


@rule("FuseSplitConvConcat", Phase.FUSE, "Concat")
def fuse_split_conv_concat(g: Editor, node: ir.Node) -> ir.Value:
    """Turns a `Split` of the channels, like convolutions and a `Concat` into one grouped convolution."""
    layers = [layer_at(g, g.private_producer(value, "Conv")) for value in operands(node)]
    first = layers[0]
    split = g.producer(operand(first.node), "Split")
    require([operand(layer.node) for layer in layers] == list(split.outputs), "the branches are not the split's")
    require(all(map(g.is_private, split.outputs)), "a part has other readers")
    require(all(attribute(n, "axis", 0) in (1, first.channel_axis) for n in (split, node)), "not the channels")
    forms = [(layer.weight.shape, attribute(layer.node, "group", 1), _geometry(g, layer.node)) for layer in layers]
    require(all(form == forms[0] for form in forms), "the convolutions differ")

    sizes, weights = first.weight.shape.numpy(), [layer.weight for layer in layers]
    stacked = derive(lambda *arrays: np.concatenate(arrays), weights, (len(layers) * sizes[0], *sizes[1:]))
    weight, bias = joined_parameters(g, layers, stacked)
    return g.op("Conv", operand(split), weight, bias, group=len(layers) * forms[0][1], **forms[0][2])
