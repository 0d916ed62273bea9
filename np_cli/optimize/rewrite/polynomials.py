"""Written-out arithmetic as a polynomial, so that a rule can recognize a formula in any order of its operands."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import Refused, operands, require

Polynomial = dict[tuple[int, ...], np.ndarray]
"""The coefficient of each term, by its powers of the variables. A coefficient is one number, or one a channel."""

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Reciprocal")
MAX_DEPTH = 6
_MOST_TERMS = 16


def polynomial(g: Editor, value: ir.Value, variables: Sequence[ir.Value]) -> Polynomial:
    """Empty if `value` is no polynomial of the variables, of which the first has the result's shape."""
    try:
        return _expand(g, value, variables, MAX_DEPTH)
    except Refused:
        return {}


def has_terms(found: Polynomial, wanted: dict[tuple[int, ...], float], tolerance: float = 0) -> bool:
    """Whether it has just these terms, each with that one number as its coefficient."""
    return found.keys() == wanted.keys() and all(np.allclose(found[k], wanted[k], tolerance, 0) for k in found)


def _expand(g: Editor, value: ir.Value, variables: Sequence[ir.Value], depth: int) -> Polynomial:
    constant_term = (0,) * len(variables)
    if value in variables:
        return {tuple(int(each is value) for each in variables): np.ones(())}
    if g.is_constant(value):
        require(g.fits_into(value, variables[0]) and all(size == 1 for size in g.shape(value)[:-1]), "it broadcasts")
        return {constant_term: g.array(value).astype(np.float64).squeeze()}
    node = g.producer(value, *ARITHMETIC)
    require(depth and len(node.inputs) == (1 if node.op_type == "Reciprocal" else 2), "it is too long")
    a, *others = (_expand(g, term, variables, depth - 1) for term in operands(node))
    if node.op_type == "Reciprocal":
        return _inverse(a)
    [b] = others
    match node.op_type:
        case "Mul":
            return _times(a, b)
        case "Div":
            return _times(a, _inverse(b))
        case "Pow" if has_terms(b, {constant_term: 2}):
            return _times(a, a)
        case "Pow" if has_terms(b, {constant_term: 3}):
            return _times(_times(a, a), a)
        case "Add" | "Sum" | "Sub":
            sign = -1 if node.op_type == "Sub" else 1
            return {powers: np.asarray(a.get(powers, 0) + sign * b.get(powers, 0)) for powers in a | b}
    raise Refused("not a polynomial")


def _inverse(divisor: Polynomial) -> Polynomial:
    require(len(divisor) == 1, "it divides by a sum")
    [(powers, coefficient)] = divisor.items()
    require(coefficient.all(), "it divides by zero")
    return {tuple(-power for power in powers): 1 / coefficient}


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    require(len(a) * len(b) <= _MOST_TERMS, "it is too long")
    result: Polynomial = defaultdict(lambda: np.zeros(()))
    for left_powers, left in a.items():
        for right_powers, right in b.items():
            powers = tuple(i + j for i, j in zip(left_powers, right_powers, strict=True))
            result[powers] = result[powers] + left * right
    return dict(result)
