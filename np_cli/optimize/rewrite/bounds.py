"""The smallest and largest element that a value can hold: enough to see that a mask is all true, or all zero."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx.tensors import SIZE_LIMIT, read
from np_cli.optimize.rewrite.inference import Inference
from np_cli.optimize.rewrite.nodes import FLOATS, RESHAPES, attribute, operands, operator

_MAX_DEPTH = 32
_REARRANGING = frozenset({*RESHAPES, "Expand", "Gather", "GatherND", "Identity", "Slice", "Tile", "Transpose"})
_LONGEST_AXIS = 2**48


class Bounds(NamedTuple):
    low: float
    high: float

    def is_always(self, number: float) -> bool:
        return self.low == self.high == number


UNBOUNDED = Bounds(-math.inf, math.inf)
_EITHER = Bounds(0, 1)


class BoundsFinder:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._found: dict[ir.Value, Bounds] = {}

    def forget(self) -> None:
        """Rewrites never make a bound false, but they can make a tighter one visible."""
        self._found = {value: found for value, found in self._found.items() if value in self._inference.tensors}

    def find(self, value: ir.Value, depth: int = 0) -> Bounds:
        if value not in self._found:
            if depth > _MAX_DEPTH:
                return UNBOUNDED
            found = self._of_constant(value) or self._of_result(value, depth + 1)
            if found == UNBOUNDED and self._dtype(value) == ir.DataType.BOOL:
                found = _EITHER
            self._found[value] = found
        return self._found[value]

    def _dtype(self, value: ir.Value) -> ir.DataType | None:
        facts = self._inference.facts.get(value)
        return facts.dtype if facts else None

    def _of_constant(self, value: ir.Value) -> Bounds | None:
        tensor = self._inference.tensors.get(value)
        if tensor is None:
            return None
        return _of_array(read(tensor)) if tensor.nbytes <= SIZE_LIMIT else UNBOUNDED

    def _of_result(self, value: ir.Value, depth: int) -> Bounds:
        node, dtype = value.producer(), self._dtype(value)
        if node is None:
            return UNBOUNDED

        def of(index: int) -> Bounds:
            return self.find(operands(node)[index], depth)

        match operator(node):
            case name if name in _REARRANGING:
                return of(0)
            case "Relu":
                return Bounds(0, math.inf)
            case "Shape" | "Size":
                return Bounds(0, _LONGEST_AXIS)
            case "ConstantOfShape":
                fill = attribute(node, "value")
                return Bounds(0, 0) if fill is None else _of_array(fill.numpy())
            case "Range" if of(2).low > 0:
                return Bounds(of(0).low, max(of(0).high, of(1).high))
            case "Cast" if dtype == ir.DataType.BOOL:
                return _truth(of(0).low > 0 or of(0).high < 0, of(0).is_always(0))
            case "Cast" if self._dtype(operands(node)[0]) in (dtype, ir.DataType.BOOL):
                return of(0)
            case "Cast" if of(0).is_always(0) or of(0).is_always(1):
                return of(0) if dtype in FLOATS or dtype in (ir.DataType.INT32, ir.DataType.INT64) else UNBOUNDED
            case "Add" | "Sub" | "Mul" if dtype == ir.DataType.INT64 or dtype in FLOATS:
                return _arithmetic(node.op_type, of(0), of(1), dtype == ir.DataType.INT64)
            case "GreaterOrEqual" | "Less" | "LessOrEqual" | "Greater" if self._dtype(operands(node)[0]) not in FLOATS:
                a, b = (of(0), of(1)) if node.op_type in ("GreaterOrEqual", "Less") else (of(1), of(0))
                at_least, below = a.low >= b.high, a.high < b.low
                return _truth(at_least, below) if node.op_type.endswith("Equal") else _truth(below, at_least)
            case "Not":
                return _truth(of(0).is_always(0), of(0).is_always(1))
            case "And":
                return _truth(of(0).is_always(1) and of(1).is_always(1), of(0).is_always(0) or of(1).is_always(0))
            case "Or":
                return _truth(of(0).is_always(1) or of(1).is_always(1), of(0).is_always(0) and of(1).is_always(0))
            case "Where" if of(0).low == of(0).high:
                return of(1) if of(0).low else of(2)
            case "Where":
                return Bounds(min(of(1).low, of(2).low), max(of(1).high, of(2).high))
        return UNBOUNDED


def _of_array(array: np.ndarray) -> Bounds:
    if array.size == 0 or array.dtype.kind not in "biuf" or np.isnan(array).any():
        return UNBOUNDED
    return Bounds(array.min().item(), array.max().item())


def _truth(always: bool, never: bool) -> Bounds:
    return Bounds(1, 1) if always else Bounds(0, 0) if never else _EITHER


def _arithmetic(op_type: str, a: Bounds, b: Bounds, is_integer: bool) -> Bounds:
    if not all(map(math.isfinite, (*a, *b))):
        return UNBOUNDED
    results = [x + y if op_type == "Add" else x - y if op_type == "Sub" else x * y for x in a for y in b]
    if is_integer:
        exact = max(map(abs, results)) < 2**63
    else:  # floats round, so only the arithmetic of masks is followed: zeros, ones and multiples of them
        exact = all(x in (0, 1) or (op_type == "Mul" and y in (0, 1)) for x in a for y in b)
        exact = exact and (op_type == "Mul" or all(y in (0, 1) for y in b))
    return Bounds(min(results), max(results)) if exact else UNBOUNDED
