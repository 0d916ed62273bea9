"""GELU, written out. Both sides of the `Erf` or `Tanh` are expanded as polynomials, so operand order never matters."""

import math

import numpy as np
import onnx_ir as ir

from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import Refused, operand, operands, require
from np_cli.optimize.rewrite.polynomials import ARITHMETIC, MAX_DEPTH, has_terms, polynomial
from np_cli.optimize.rewrite.rules import Phase, rule

_Terms = dict[tuple[int, ...], float]  # by the powers of x and of the Erf or Tanh

_ROUNDINGS = 4  # a coefficient is a product of a few constants, each rounded to the model's type
GELU_OPSET = 20
_OUTSIDE: _Terms = {(1, 0): 0.5, (1, 1): 0.5}


@rule("ComposeErfFormulaIntoGelu", Phase.FUSE, "Erf")
def compose_erf_gelu(g: Editor, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Turns `0.5 x (1 + erf(x / sqrt 2))`, in any operand order, into `Gelu`."""
    return _compose(g, node, {(1, 0): math.sqrt(0.5)}, approximate="none")


@rule("ComposeTanhFormulaIntoGelu", Phase.FUSE, "Tanh")
def compose_tanh_gelu(g: Editor, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Turns `0.5 x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3)))`, in any operand order, into `Gelu`."""
    slope = math.sqrt(2 / math.pi)
    return _compose(g, node, {(1, 0): slope, (3, 0): slope * 0.044715}, approximate="tanh")


def _compose(g: Editor, node: ir.Node, inside: _Terms, approximate: str) -> dict[ir.Value, ir.Value]:
    curve = node.outputs[0]
    require(g.dtype(curve) in (ir.DataType.FLOAT, ir.DataType.FLOAT16), "the runtime has no such Gelu")
    tolerance = _ROUNDINGS * float(np.finfo(g.dtype(curve).numpy()).eps)
    x = operand(node)
    for _ in range(MAX_DEPTH):
        x = next((value for value in operands(g.producer(x, *ARITHMETIC)) if not g.is_constant(value)), x)
        if has_terms(polynomial(g, operand(node), (x, curve)), inside, tolerance):
            break
    else:
        raise Refused("the argument is another function")
    end = curve
    for _ in range(MAX_DEPTH):
        end = g.only_reader(end, *ARITHMETIC).outputs[0]
        if has_terms(polynomial(g, end, (x, curve)), _OUTSIDE, tolerance):
            g.require_opset(GELU_OPSET)
            return {end: g.op("Gelu", x, approximate=approximate)}
    raise Refused("the result is another function")
