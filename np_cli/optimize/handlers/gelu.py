"""GELU, written out. Both sides of the `Erf` or `Tanh` are expanded as polynomials, so operand order never matters."""

import math
from collections import defaultdict

import numpy as np
import onnx_ir as ir

from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import Refused, operand, operands, require
from np_cli.optimize.rewrite.rules import Phase, rule

Polynomial = dict[tuple[int, int], float]  # by the powers of x and of the Erf or Tanh

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Sum")
_MAX_DEPTH = 6
_ROUNDINGS = 4  # a coefficient is a product of a few constants, each rounded to the model's type
_GELU_OPSET = 20
_OUTSIDE = {(1, 0): 0.5, (1, 1): 0.5}


@rule("ComposeErfFormulaIntoGelu", Phase.FUSE, "Erf")
def compose_erf_gelu(g: Editor, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Turns `0.5 x (1 + erf(x / sqrt 2))`, in any operand order, into `Gelu`."""
    return _compose(g, node, {(1, 0): math.sqrt(0.5)}, approximate="none")


@rule("ComposeTanhFormulaIntoGelu", Phase.FUSE, "Tanh")
def compose_tanh_gelu(g: Editor, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Turns `0.5 x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3)))`, in any operand order, into `Gelu`."""
    slope = math.sqrt(2 / math.pi)
    return _compose(g, node, {(1, 0): slope, (3, 0): slope * 0.044715}, approximate="tanh")


def _compose(g: Editor, node: ir.Node, inside: Polynomial, approximate: str) -> dict[ir.Value, ir.Value]:
    curve = node.outputs[0]
    require(g.dtype(curve) in (ir.DataType.FLOAT, ir.DataType.FLOAT16), "the runtime has no such Gelu")
    x = operand(node)
    for _ in range(_MAX_DEPTH):
        x = next((value for value in operands(g.producer(x, *_ARITHMETIC)) if not g.is_constant(value)), x)
        if _equals(g, operand(node), x, curve, inside):
            break
    else:
        raise Refused("the argument is another function")
    end = curve
    for _ in range(_MAX_DEPTH):
        end = g.only_reader(end, *_ARITHMETIC).outputs[0]
        if _equals(g, end, x, curve, _OUTSIDE):
            g.require_opset(_GELU_OPSET)
            return {end: g.op("Gelu", x, approximate=approximate)}
    raise Refused("the result is another function")


def _equals(g: Editor, value: ir.Value, x: ir.Value, curve: ir.Value, wanted: Polynomial) -> bool:
    try:
        found = _expand(g, value, x, curve, _MAX_DEPTH)
    except Refused:
        return False
    tolerance = _ROUNDINGS * float(np.finfo(g.dtype(curve).numpy()).eps)
    return found.keys() == wanted.keys() and all(math.isclose(found[k], wanted[k], rel_tol=tolerance) for k in found)


def _expand(g: Editor, value: ir.Value, x: ir.Value, curve: ir.Value, depth: int) -> Polynomial:
    if value is x or value is curve:
        return {(1, 0) if value is x else (0, 1): 1.0}
    if g.is_constant(value):
        require(g.fits_into(value, x), "a constant broadcasts")
        return {(0, 0): g.scalar(value)}
    node = g.producer(value, *_ARITHMETIC)
    require(depth and len(node.inputs) == 2, "it is too long")
    a, b = (_expand(g, term, x, curve, depth - 1) for term in operands(node))
    number = b[0, 0] if b.keys() == {(0, 0)} else None
    match node.op_type:
        case "Mul":
            return _times(a, b)
        case "Div" if number:
            return _times(a, {(0, 0): 1 / number})
        case "Pow" if number in (2, 3):
            return _times(_times(a, a), a) if number == 3 else _times(a, a)
        case "Add" | "Sum" | "Sub":
            sign = -1 if node.op_type == "Sub" else 1
            return {powers: a.get(powers, 0) + sign * b.get(powers, 0) for powers in a | b}
    raise Refused("not a polynomial")


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    require(len(a) * len(b) <= 16, "it is too long")
    result: Polynomial = defaultdict(float)
    for (i, j), left in a.items():
        for (k, m), right in b.items():
            result[i + k, j + m] += left * right
    return dict(result)
