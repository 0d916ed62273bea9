"""Normal forms of element-wise arithmetic."""

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx.tensors import SIZE_LIMIT, derive
from np_cli.optimize.handlers.layers import is_bias_add
from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import FLOATS, attribute, operand, operands, require
from np_cli.optimize.rewrite.rules import Phase, rule


@rule("AdjustAdd", Phase.NORMALIZE, "Add", "Sub")
def adjust_add(g: Editor, node: ir.Node) -> ir.Value:
    """Puts an `Add`'s constant second, and turns `x - c` into `x + (-c)`."""
    x, constant = g.with_constant(node)
    if node.op_type == "Add":
        require(constant is operand(node), "the constant is already second")
        return g.copy(node, x, constant)
    tensor = g.tensor(operand(node, 1))
    require(tensor.dtype in FLOATS or tensor.dtype in (ir.DataType.INT32, ir.DataType.INT64), "it has no negative")
    require(g.is_private(constant) or tensor.nbytes <= SIZE_LIMIT, "a large constant would be stored twice")
    return g.op("Add", x, g.constant(derive(np.negative, [tensor], tensor.shape.numpy()), constant.name))


@rule("AdjustConstantMathInputRank", Phase.NORMALIZE, "Add", "Sub", "Mul", "Div", "Pow")
def adjust_constant_rank(g: Editor, node: ir.Node) -> ir.Value:
    """Gives a constant operand the other operand's rank."""
    x, constant = g.with_constant(node)
    tensor, missing = g.tensor(constant), g.rank(x) - g.rank(constant)
    require(missing > 0, "the constant has the rank already")
    require(not is_bias_add(g, node), "a linear layer's bias stays a vector")
    require(g.is_private(constant) or tensor.nbytes <= SIZE_LIMIT, "a large constant would be stored twice")
    raised = g.constant(derive(np.asarray, [tensor], [1] * missing + g.fixed_shape(constant)), constant.name)
    return g.copy(node, *(raised if value is constant else value for value in operands(node)))


@rule("DecomposePReluToReluMath", Phase.NORMALIZE, "PRelu")
def decompose_prelu(g: Editor, node: ir.Node) -> ir.Value:
    """Turns `PRelu` into `Relu(x) - slope * Relu(-x)`."""
    x, slope = operands(node)
    require(g.dtype(x) in FLOATS, "Relu is not defined on every integer type")
    return g.op("Sub", g.op("Relu", x), g.op("Mul", g.op("Relu", g.op("Neg", x)), slope))


@rule("ReplaceTypeAsWithCast", Phase.NORMALIZE, "CastLike")
def replace_cast_like(g: Editor, node: ir.Node) -> ir.Value:
    """Turns a `CastLike` whose type is known into a `Cast`."""
    return g.op("Cast", operand(node), to=int(g.dtype(operand(node, 1))), **node.attributes)


@rule("ReplaceBitwiseRightShiftWithDiv", Phase.NORMALIZE, "BitShift")
def replace_right_shift(g: Editor, node: ir.Node) -> ir.Value:
    """Turns a right shift of non-negative integers by a constant into a division."""
    x, shift = operand(node), g.array(operand(node, 1))
    dtype = g.dtype(x)
    require(attribute(node, "direction") == "RIGHT", "it shifts left")
    require(not dtype.is_signed() or g.bounds(x).low >= 0, "a negative number would round the other way")
    require(((shift >= 0) & (shift < dtype.bitwidth - dtype.is_signed())).all(), "the divisor would overflow")
    require(dtype.bitwidth >= 32 or g.opset >= 14, "this opset cannot divide narrow integers")
    return g.op("Div", x, g.constant(np.asarray(np.ones_like(shift) << shift)))
