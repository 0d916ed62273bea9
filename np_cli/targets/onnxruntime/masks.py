"""What a graph's structure proves about an attention mask. An input's name, type and samples prove nothing:
an integer mask may hold segment numbers, or scores to add. Only the mask of a model with a tokenizer is known to hold
zeros and ones."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import FLOATS, Refused, operand, operands, require
from np_cli.quantize.graph.onnx.prepare import FROM_TOKENIZER

_REARRANGING = ("Expand", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def hidden_score(g: Editor, mask: ir.Value) -> float | None:
    """The one value besides zero that an additive mask holds (zero if there is none); None if that is not certain."""
    mask = _behind(g, mask, _REARRANGING)
    if g.is_constant(mask):
        return _only([float(each) for each in np.unique(g.array(mask))])
    if cast := g.made_by(mask, ["Cast"]):
        score = hidden_score(g, operand(cast)) if g.dtype(mask) in FLOATS else None
        with np.errstate(over="ignore"):
            return None if score is None else float(np.array(score).astype(g.dtype(mask).numpy()))
    if where := g.made_by(mask, ["Where"]):
        condition, chosen, otherwise = operands(where)
        rest = 0.0 if _is_truth_of(g, condition, otherwise) else hidden_score(g, otherwise)
        return _only([hidden_score(g, chosen), rest])
    try:  # `(1 - mask) * fill`
        hidden, factor = g.with_constant(g.producer(mask, "Mul"))
        require(_is_binary(g, hidden) and math.isfinite(g.scalar(factor)), "not a mask")
        return g.scalar(factor)
    except Refused:
        return None


def _is_binary(g: Editor, value: ir.Value) -> bool:
    """Whether it can hold only zeros and ones."""
    if g.dtype(value) == ir.DataType.BOOL or value.meta.get(FROM_TOKENIZER):
        return True
    if g.is_constant(value):
        return bool(np.isin(g.array(value), (0, 1)).all())
    if move := g.made_by(value, (*_REARRANGING, "Cast")):
        return _is_binary(g, operand(move))
    if complement := g.made_by(value, ["Sub"]):
        return g.bounds(operand(complement)).is_always(1) and _is_binary(g, operand(complement, 1))
    both = g.made_by(value, ["Mul"])
    return both is not None and all(_is_binary(g, each) for each in operands(both))


def _is_truth_of(g: Editor, condition: ir.Value, value: ir.Value) -> bool:
    """As in `x.masked_fill(x.bool(), fill)`, where what is not filled is zero."""
    value = _behind(g, value, ["Expand"])
    while condition is not value and g.dtype(condition) == ir.DataType.BOOL:
        if (step := g.made_by(condition, ["Cast", "Expand"])) is None:
            return False
        condition = operand(step)
    return _behind(g, condition, ["Expand"]) is value


def _only(values: list[float | None]) -> float | None:
    others = set(values) - {0.0}
    return others.pop() if len(others) == 1 else None if others else 0.0


def _behind(g: Editor, value: ir.Value, op_types: Sequence[str]) -> ir.Value:
    while node := g.made_by(value, op_types):
        value = operand(node)
    return value
