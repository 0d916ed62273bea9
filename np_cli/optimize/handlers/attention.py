"""The `Attention` operator, written out."""

import math

import numpy as np
import onnx_ir as ir

from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import FLOATS, attribute, known, operand, optional, require
from np_cli.optimize.rewrite.rules import Phase, rule
from np_cli.optimize.rewrite.sizes import fixed

_UNDERSTOOD = {"is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode", "scale", "softcap"}
_SWAP_HEADS = [0, 2, 1, 3]


@rule("DecomposeScaledDotProductAttention", Phase.NORMALIZE, "Attention")
def decompose_attention(g: Editor, node: ir.Node) -> list[ir.Value]:
    """Turns `Attention` into matmul, scale, mask, softmax, matmul."""
    q, k, v = (operand(node, index) for index in range(3))
    dtype, packed = g.dtype(q), g.rank(q) == 3
    require(dtype in FLOATS and g.dtype(v) == dtype, "mixed or unusual types")
    require(set(node.attributes) - {"softmax_precision"} <= _UNDERSTOOD, "it has an attribute with no plain form")
    require(attribute(node, "softmax_precision", dtype) == dtype, "its softmax has another precision")
    require(not any(node.inputs[6:]), "it has padded keys")
    if packed:
        q = _split_heads(g, q, attribute(node, "q_num_heads"))
        k, v = (_split_heads(g, x, attribute(node, "kv_num_heads")) for x in (k, v))
    past = optional(node, 4)
    if past is not None:
        k, v = g.op("Concat", past, k, axis=2), g.op("Concat", operand(node, 5), v, axis=2)
    heads, width, groups = known(fixed([g.shape(q)[1], g.shape(q)[3], g.shape(k)[1]]), "the heads are dynamic")

    keys, values = (_repeat_heads(g, x, groups, heads) for x in (k, v))
    scale = g.constant_like(attribute(node, "scale", 1 / math.sqrt(width)), q)
    if dtype == ir.DataType.FLOAT16:  # scaled first, or the matmul may overflow
        scores = g.op("MatMul", g.op("Mul", q, scale), g.transpose(keys, [0, 1, 3, 2]))
    else:
        scores = g.op("Mul", g.op("MatMul", q, g.transpose(keys, [0, 1, 3, 2])), scale)
    if (softcap := attribute(node, "softcap", 0.0)) > 0:
        cap = g.constant_like(softcap, q)
        scores = g.op("Mul", g.op("Tanh", g.op("Div", scores, cap)), cap)
    result = g.op("MatMul", _masked_softmax(g, node, scores, q, k), values)
    if packed:
        (value_width,) = known(fixed(g.shape(v)[3:]), "the heads are dynamic")
        result = g.op("Reshape", g.transpose(result, _SWAP_HEADS), [0, 0, heads * value_width])
    return [result, k, v] if past is not None else [result]


def _split_heads(g: Editor, x: ir.Value, heads: int) -> ir.Value:
    (hidden,) = known(fixed(g.shape(x)[2:]), "the heads are dynamic")
    return g.transpose(g.op("Reshape", x, [0, 0, heads, hidden // heads]), _SWAP_HEADS)


def _repeat_heads(g: Editor, x: ir.Value, groups: int, heads: int) -> ir.Value:
    if groups in (1, heads):
        return x
    return g.op("Gather", x, np.arange(groups).repeat(heads // groups).tolist(), axis=1)


def _masked_softmax(g: Editor, node: ir.Node, scores: ir.Value, q: ir.Value, k: ir.Value) -> ir.Value:
    zero, never = g.constant_like(0, q), g.constant_like(-np.inf, q)
    mask = optional(node, 3)
    if mask is not None:
        require(g.shape(mask)[-1:] == g.shape(k)[2:3], "a shorter mask is padded, not broadcast")
        require(g.dtype(mask) in (ir.DataType.BOOL, g.dtype(q)), "the mask has another type")
    bias = g.op("Where", mask, zero, never) if mask is not None and g.dtype(mask) == ir.DataType.BOOL else mask
    if attribute(node, "is_causal", 0):
        past = optional(node, 4)
        size = g.op("Concat", _length(g, q), _length(g, k), axis=0)
        first_hidden = g.op("Add", _length(g, past), [1]) if past is not None else g.constant(np.array([1]))
        future = g.op("Trilu", g.op("Expand", never, size), g.squeeze(first_hidden, [0]))
        bias = future if bias is None else g.op("Add", bias, future)
    if bias is None:
        return g.op("Softmax", scores, axis=-1)
    weights = g.op("Softmax", g.op("Add", scores, bias), axis=-1)
    if mask is None:
        return weights
    # A query that may see no key gives zeros, where the softmax would give NaN.
    best = g.listing("ReduceMax", bias, [-1], keepdims=1).outputs[0]
    return g.op("Where", g.op("Equal", best, never), zero, weights)


def _length(g: Editor, x: ir.Value) -> ir.Value:
    return g.op("Shape", x, start=2, end=3)
