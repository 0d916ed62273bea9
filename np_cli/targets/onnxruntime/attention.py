"""Written-out attention as the runtime's one operator, which its own optimizer finds in few of today's exports.

Nothing here matches an exporter's way of arranging heads. The rule adds the moves that undo it, whatever it was,
and the handler that shortens chains of reshapes and transposes then removes both.
"""

import math
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx.layers import ATTENTION
from np_cli.models.onnx.splice import MICROSOFT
from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import Refused, attribute, known, operand, operands, require
from np_cli.optimize.rewrite.rules import Phase, RewriteRule
from np_cli.optimize.rewrite.sizes import Shape, fixed, product
from np_cli.targets.onnxruntime.masks import hidden_score

HIDING = -1e4  # a score this low has no weight beside an ordinary one
ABSORBING = -1e9  # adding a score to this leaves it as it is, in float32
_SWAP_HEADS = [0, 2, 1, 3]


def fuse_attention(g: Editor, mixing: ir.Node) -> ir.Value:
    weights, values = operands(mixing)
    softmax, guarded = _softmax_behind(g, weights)
    scores, added = operand(softmax), []
    while add := g.made_by(scores, ["Add"]):  # a mask, a bias for relative positions, or both
        require(g.is_private(scores), "the scores have other readers")
        scores, term = sorted(operands(add), key=lambda value: not _are_scores(g, value))
        added.append(term)
    scores, scale = _unscaled(g, scores)
    (queries, query_scale), (keys, key_scale) = (
        _unscaled(g, x) for x in operands(g.private_producer(scores, "MatMul"))
    )
    scale *= query_scale * key_scale

    require(g.rank(queries) == g.rank(keys) == g.rank(values) == 4, "not [batch, heads, tokens, width]")
    require(g.dtype(queries) == ir.DataType.FLOAT and 0 < scale < math.inf, "not float32 with a plain scale")
    require(not _is_cached(g, keys), "the operator would copy the whole cache twice in every step")
    (batch, heads, rows, width), columns = g.shape(queries), g.shape(keys)[3]
    require(g.shape(keys)[:3] == (batch, heads, width), "keys are shared between heads")
    require(g.shape(values) == (batch, heads, columns, width), "values differ from keys in shape")
    heads, width = known(fixed([heads, width]), "the heads are dynamic")

    def as_tokens(x: ir.Value, order: list[int]) -> ir.Value:
        return g.op("Reshape", g.transpose(x, order), [0, 0, heads * width])

    q, k, v = as_tokens(queries, _SWAP_HEADS), as_tokens(keys, [0, 3, 1, 2]), as_tokens(values, _SWAP_HEADS)
    visible, bias, fill = None, None, None
    if added:
        require(all(g.fits_into(term, scores) for term in added), "the mask adds axes")
        mask = reduce(partial(g.op, "Add"), added)
        visible, bias, fill = _mask_operands(g, mask, (batch, heads, rows, columns), q, k)
    require(not guarded or (visible is not None and fill == -math.inf), "a guard against NaN that may act")
    lowest = None if fill is None else max(fill, float(np.finfo(np.float32).min))
    fused = g.foreign(
        MICROSOFT,
        ATTENTION,
        q,
        k,
        v,
        None,
        visible,
        bias,
        like=q,
        num_heads=heads,
        scale=scale,
        mask_filter_value=lowest,
    )
    if guarded:  # a query that sees no key gives zeros
        assert visible is not None
        seen = g.listing("ReduceMax", g.op("Cast", visible, to=ir.DataType.FLOAT), [-1], keepdims=1).outputs[0]
        fused = g.op("Mul", fused, seen if g.rank(visible) == 3 else g.unsqueeze(seen, [1]))
    return g.transpose(g.op("Reshape", fused, [0, 0, heads, width]), _SWAP_HEADS)


def add_mask(g: Editor, where: ir.Node) -> ir.Value:
    """Turns `scores.masked_fill(hidden, lowest)` into the addition of a mask, which is the form that fuses."""
    condition, *branches = operands(where)
    scores, fill = sorted(branches, key=g.is_constant)
    require(g.dtype(scores) == ir.DataType.FLOAT and g.scalar(fill) <= ABSORBING, "the scores would show through")
    require(_are_scores(g, scores) and g.fits_into(condition, scores), "not a mask on scores")
    g.only_reader(where.outputs[0], "Softmax", "Add")
    while expand := g.made_by(condition, ["Expand"]):
        condition = operand(expand)
    zero = g.constant_like(0, scores)
    return g.op("Add", scores, g.op("Where", condition, *(zero if each is scores else each for each in branches)))


ATTENTION_RULES = (
    RewriteRule("fused_attention", Phase.FUSE, ("Where",), add_mask, False),
    RewriteRule("fused_attention", Phase.FUSE_LAST, ("MatMul",), fuse_attention, False),
)


def _softmax_behind(g: Editor, weights: ir.Value) -> tuple[ir.Node, bool]:
    """The softmax, and whether a guard turns its NaNs into zeros."""
    require(g.is_private(weights), "the weights have other readers")
    guard = g.made_by(weights, ["Where"])
    if guard is not None:
        is_nan, zero, weights = operands(guard)
        require(operand(g.private_producer(is_nan, "IsNaN")) is weights and g.scalar(zero) == 0, "not a guard")
        require(len(weights.uses()) == 2 and not weights.is_graph_output(), "the weights have other readers")
    softmax = g.producer(weights, "Softmax")
    require(g.axis(attribute(softmax, "axis", -1), weights) == 3, "the softmax is not over the keys")
    return softmax, guard is not None


def _is_cached(g: Editor, keys: ir.Value) -> bool:
    """Whether a caller hands in the keys already in heads, alone or to be joined with new ones."""
    while move := g.made_by(keys, ["Transpose"]):
        keys = operand(move)
    join = g.made_by(keys, ["Concat"])
    return keys.is_graph_output() or any(part.is_graph_input() for part in (operands(join) if join else [keys]))


def _are_scores(g: Editor, value: ir.Value, steps: int = 3) -> bool:
    """Whether a value is a matmul of activations, but for a few steps of arithmetic."""
    if steps and (step := g.made_by(value, ["Add", "Div", "Mul"])):
        return any(_are_scores(g, each, steps - 1) for each in operands(step))
    multiplied = g.made_by(value, ["MatMul"])
    return multiplied is not None and not g.is_constant(operand(multiplied, 1))


def _unscaled(g: Editor, value: ir.Value) -> tuple[ir.Value, float]:
    """A value without the constant factor just before it, and that factor."""
    try:
        scaling = g.private_producer(value, "Mul", "Div")
        x, constant = g.with_constant(scaling)
        factor = g.scalar(constant)
        require(factor and g.fits_into(constant, x) and (scaling.op_type == "Mul" or x is operand(scaling)), "no scale")
    except Refused:
        return value, 1.0
    return x, factor if scaling.op_type == "Mul" else 1 / factor


def _mask_operands(
    g: Editor, mask: ir.Value, scores: Shape, q: ir.Value, k: ir.Value
) -> tuple[ir.Value | None, ir.Value | None, float | None]:
    """Which keys are visible and the score of those that are not; or else a bias, which the integer kernel lacks."""
    if g.rank(mask) == 4 and g.shape(mask)[1] != 1 and (expand := g.made_by(mask, ["Expand"])):
        mask = operand(expand)  # torch's own attention copies its mask for each head
    shape = (1,) * (4 - g.rank(mask)) + g.shape(mask)
    fill, mask = hidden_score(g, mask), g.unsqueeze(mask, range(4 - g.rank(mask)))
    batch, rows, columns = (g.op("Gather", g.op("Shape", x), [axis]) for x, axis in ((q, 0), (q, 1), (k, 1)))
    if fill is None or fill > HIDING or shape[1] != 1:
        spread = mask if shape[2:] == scores[2:] else g.op("Expand", mask, g.op("Concat", rows, columns, axis=0))
        return None, spread, None
    visible = g.op("Cast", g.op("Equal", mask, g.constant_like(0, mask)), to=ir.DataType.INT32)
    by_key = shape[2] == 1
    visible = g.squeeze(visible, [1, 2] if by_key else [1])
    if product(shape) != product((scores[0], 1 if by_key else scores[2], scores[3])):
        visible = g.op("Expand", visible, g.op("Concat", batch, *(() if by_key else (rows,)), columns, axis=0))
    return visible, None, fill
