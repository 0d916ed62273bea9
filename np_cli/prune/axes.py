"""Which axis of an operator's operand becomes which axis of its result. Pruning follows channels upstream, and token
merging follows tokens downstream."""

import onnx_ir as ir

from np_cli.optimize.rewrite.nodes import RESHAPES, Refused, attribute, known, operand, operator, require
from np_cli.optimize.rewrite.reader import GraphReader

ELEMENTWISE = frozenset({
    "Abs", "Add", "Cast", "Celu", "Clip", "Div", "Elu", "Erf", "Exp", "Gelu", "Greater", "HardSigmoid", "HardSwish",
    "Identity", "IsNaN", "LeakyRelu", "Less", "Log", "Max", "Min", "Mish", "Mul", "Neg", "PRelu", "Pow", "Reciprocal",
    "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Swish", "Tanh", "Where",
})  # fmt: skip
NORMS = ("LayerNormalization", "RMSNormalization")
_POOLS = ("AveragePool", "GlobalAveragePool", "MaxPool")


def source_axes(g: GraphReader, node: ir.Node, axis: int) -> dict[int, int]:
    """For an axis of the result along which the operator treats each position alone: that axis in each operand that
    has it, by the operand's index. Raises Refused if the operator mixes the positions, or may."""
    kind, result = operator(node), node.outputs[0]
    rank = g.rank(result)
    if kind in ELEMENTWISE or (kind == "MatMul" and axis < rank - 2):
        return _broadcast(g, node, axis)
    x = operand(node)
    if kind == "MatMul":
        require(min(g.rank(x), g.rank(operand(node, 1))) >= 2, "a vector")
        index = axis - rank + 2
        return {index: g.rank(operand(node, index)) - rank + axis}
    if kind == "Gemm":
        transposed = attribute(node, ("transA", "transB")[axis], 0)
        return {axis: axis ^ transposed} | _broadcast(g, node, axis, first=2)
    if kind == "Transpose":
        return {0: g.permutation(node)[axis]}
    if kind in NORMS:
        require(axis < g.axis(attribute(node, "axis", -1), x), "it normalizes along them")
        return _broadcast(g, node, axis)
    if kind in ("Softmax", "Split", "Concat"):
        require(axis != g.axis(attribute(node, "axis", -1 if kind == "Softmax" else 0), x), "it works along them")
        return dict.fromkeys(range(len(node.inputs) if kind == "Concat" else 1), axis)
    if kind == "Slice":
        require(axis not in g.cuts(node), "it cuts them")
        return {0: axis}
    if kind == "Gather":
        along, added = g.axis(attribute(node, "axis", 0), x), g.rank(operand(node, 1))
        require(not along <= axis < along + added, "it picks among them")
        return {0: axis if axis < along else axis - added + 1}
    if kind == "ReduceMean":
        reduced = {g.axis(each, x) for each in known(g.ints(node, "axes", 1) or None, "it reduces them")}
        require(attribute(node, "keepdims", 1) and axis not in reduced, "it reduces them")
        return {0: axis}
    if kind in _POOLS and axis == 1 and len(node.outputs) == 1:
        return {0: axis}
    if kind == "BatchNormalization" and axis == 1:
        return {0: axis} | dict.fromkeys(range(1, 5), 0)
    raise Refused(f"np cannot follow an axis through {node.op_type}")


def is_reshape(node: ir.Node) -> bool:
    return operator(node) in RESHAPES


def _broadcast(g: GraphReader, node: ir.Node, axis: int, first: int = 0) -> dict[int, int]:
    rank, found = g.rank(node.outputs[0]), {}
    for index, value in enumerate(node.inputs[first:], first):
        if value is not None and (along := axis - rank + g.rank(value)) >= 0 and g.shape(value)[along] != 1:
            require(g.shape(value)[along] == g.shape(node.outputs[0])[axis], "it may be broadcast")
            found[index] = along
    return found
