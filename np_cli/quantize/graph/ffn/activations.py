"""Naming the activation that follows a layer. A formula is known by its values, so its spelling never matters."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
import onnx_ir as ir

from np_cli.quantize.graph.ffn.pairs import grid_of
from np_cli.quantize.graph.ffn.parameters import parameter
from np_cli.quantize.graph.ffn.wiring import QUANTIZE, TRANSPARENT, VIEWS, constant, data_uses, readers, source

MOST_HOPS = 8
ACTIVATIONS = frozenset({
    "BiasGelu", "Celu", "Clip", "Elu", "FastGelu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu",
    "QuickGelu", "Relu", "Selu", "Sigmoid", "Silu", "Softplus", "Softsign", "Swish", "Tanh", "ThresholdedRelu",
})  # fmt: skip

_LONGEST_FORMULA = 16  # operators
_TOLERANCE = 0.01  # GELU's tanh form and rounded constants are within it; no two of the curves are
_PROBE = np.linspace(-4, 4, 17)
_erf = np.vectorize(math.erf)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


_CURVES = {
    "Gelu": _PROBE * (1 + _erf(_PROBE / math.sqrt(2))) / 2,
    "Silu": _PROBE * _sigmoid(_PROBE),
    "QuickGelu": _PROBE * _sigmoid(1.702 * _PROBE),
    "Mish": _PROBE * np.tanh(np.logaddexp(0, _PROBE)),
}
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power, "Neg": np.negative,
    "Sqrt": np.sqrt, "Reciprocal": np.reciprocal, "Exp": np.exp, "Erf": _erf, "Tanh": np.tanh, "Sigmoid": _sigmoid,
    "Softplus": lambda x: np.logaddexp(0, x), "Sum": lambda *terms: reduce(np.add, terms), "CastLike": lambda x: x,
}  # fmt: skip


def activation_after(output: ir.Value) -> str | None:
    value, rectified = output, False
    for _ in range(MOST_HOPS + 1):
        nodes = {use.node for use in data_uses(value)}
        only = next(iter(nodes)) if len(nodes) == 1 else None
        if only is not None and only.op_type in TRANSPARENT | VIEWS:
            value, rectified = only.outputs[0], rectified or rectifies(only)
        elif formula := _formula(source(value)):
            return formula
        elif only is not None and only.op_type in ACTIVATIONS:
            return only.op_type
        else:
            return "Relu" if rectified and only is not None and only.op_type in ("MatMul", "Gemm") else None
    return None


def rectifies(node: ir.Node) -> bool:
    """Whether a node quantizes to a range that starts at zero. Quantizers drop the Relu before such a node."""
    recorded = grid_of(node).range if node.op_type in QUANTIZE else None
    return recorded is not None and recorded.low == 0


def _formula(x: ir.Value) -> str | None:
    known: dict[ir.Value, np.ndarray | None] = {x: _PROBE}
    reached = [x]
    for value in reached:
        for use in readers(value):
            result = use.node.outputs[0]
            if result in reached or (curve := _evaluate(result, known, _LONGEST_FORMULA)) is None:
                continue
            for name, expected in _CURVES.items():
                if np.abs(curve - expected).max() < _TOLERANCE:
                    return name
            if len(reached) < _LONGEST_FORMULA:
                reached.append(result)
    return None


def _evaluate(value: ir.Value, known: dict[ir.Value, np.ndarray | None], depth: int) -> np.ndarray | None:
    """A value at the probe's points; None unless it is arithmetic on the probe and on single numbers."""
    if (number := parameter(value)) is not None:
        return number.read().reshape(()) if number.tensor.size == 1 else None
    if (value := source(value)) in known:
        return known[value]
    if (tensor := constant(value)) is not None:  # an integer, such as an exponent
        return tensor.numpy().reshape(()) if tensor.size == 1 else None
    node, known[value] = value.producer(), None
    if node is not None and node.op_type in _ARITHMETIC and depth:
        inputs = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        terms = [_evaluate(each, known, depth - 1) for each in inputs if each is not None]
        if all(term is not None for term in terms):
            with np.errstate(all="ignore"):
                known[value] = _ARITHMETIC[node.op_type](*(np.asarray(term, np.float64) for term in terms))
    return known[value]
