"""Reductions and rankings."""

import onnx_ir as ir

from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import FLOATS, attribute, known, operand, optional, require
from np_cli.optimize.rewrite.rules import Phase, rule

_REDUCED_BY = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_REDUCTIONS = ("ArgMax", "ArgMin", *(f"Reduce{name}" for name in _REDUCED_BY))
_INCREASING = ("Exp", "Sigmoid", "Tanh", "Softplus", "Softsign", "Atan", "Asinh", "Sinh", "Erf")


def _reduced_axes(g: Editor, node: ir.Node) -> list[int]:
    x = operand(node)
    axes = [attribute(node, "axis", 0)] if node.op_type.startswith("Arg") else g.ints(node, "axes", 1)
    require(axes or not attribute(node, "noop_with_empty_axes", 0), "it reduces nothing")
    return sorted({g.axis(axis, x) for axis in axes or range(g.rank(x))})


@rule("NormalizeSpatialMeanKeepdimFalse", Phase.NORMALIZE, "ReduceMean")
def normalize_spatial_mean(g: Editor, node: ir.Node) -> ir.Value:
    """Turns a mean that drops the spatial axes into `GlobalAveragePool` and `Flatten`."""
    x = operand(node)
    require(not attribute(node, "keepdims", 1), "it keeps its axes")
    require(g.dtype(x) in (ir.DataType.FLOAT, ir.DataType.FLOAT16), "the runtime has no such pooling")
    require(3 <= g.rank(x) <= 5 and _reduced_axes(g, node) == list(range(2, g.rank(x))), "not the spatial axes")
    require(0 not in g.shape(x), "it is empty")
    return g.op("Flatten", g.op("GlobalAveragePool", x), axis=1)


@rule("DecomposeMaxDimKeepdimFalse", Phase.NORMALIZE, "ReduceMax", "ArgMax")
def decompose_max(g: Editor, node: ir.Node) -> ir.Value:
    """Turns a max that drops its axes into one that keeps them, and a `Squeeze`."""
    require(not attribute(node, "keepdims", 1), "it keeps its axes")
    axes = _reduced_axes(g, node)
    require(axes, "there is no axis")
    return g.squeeze(g.copy(node, *node.inputs, keepdims=1), axes)


@rule("FuseUnsqueezeToReduce", Phase.FUSE, "Unsqueeze")
def fuse_unsqueeze_to_reduce(g: Editor, node: ir.Node) -> ir.Value:
    """Turns a reduction and an `Unsqueeze` of its axes into a reduction that keeps them."""
    reduction = g.private_producer(operand(node), *_REDUCTIONS)
    require(not attribute(reduction, "keepdims", 1), "it keeps its axes")
    restored = sorted(g.axis(axis, node.outputs[0]) for axis in known(g.ints(node, "axes", 1), "no axes"))
    require(restored == _reduced_axes(g, reduction), "other axes come back")
    return g.copy(reduction, *reduction.inputs, keepdims=1)


@rule("RemoveMonotoneBeforeRanking", Phase.FOLD, "ArgMax", "ArgMin", "TopK")
def remove_monotone(g: Editor, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Drops a strictly increasing function whose only use is an arg-max, an arg-min or a top-k's indices."""
    require(node.op_type != "TopK" or not g.is_used(node.outputs[0]), "the values are read too")
    function = g.private_producer(operand(node), *_INCREASING, "Log", "Sqrt", "Softmax", "LogSoftmax", "Mul", "Div")
    x = operand(function)
    require(g.dtype(x) in FLOATS, "integers round and wrap")
    if function.op_type in ("Log", "Sqrt"):
        require(_is_non_negative(g, x), "a negative number would become NaN")
    elif function.op_type in ("Mul", "Div"):
        x, factor = g.with_constant(function)
        require(function.op_type == "Mul" or x is operand(function), "it divides by the input")
        require(0 < g.scalar(factor) < float("inf") and g.fits_into(factor, x), "not a positive scale")
    elif function.op_type.endswith("Softmax"):
        ranked = g.axis(attribute(node, "axis", -1 if node.op_type == "TopK" else 0), x)
        axis = g.axis(attribute(function, "axis", -1 if g.opset >= 13 else 1), x)
        # Before opset 13, a softmax spans all the axes from its own on.
        require(ranked == axis or (g.opset < 13 and ranked > axis), "the softmax is along another axis")
    twin = g.node(node.op_type, x, optional(node, 1), outputs=len(node.outputs), origin=[node], **node.attributes)
    return {node.outputs[-1]: twin.outputs[-1]}


def _is_non_negative(g: Editor, x: ir.Value) -> bool:
    return g.bounds(x).low >= 0 or g.made_by(x, ("Abs", "Exp", "Sigmoid", "Softmax", "Softplus")) is not None
