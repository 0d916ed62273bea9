"""torch's operators in ONNX. Each function takes the arguments of its operator's schema, in order.

An operator that is not here is broken into others where torch knows how, and is refused otherwise.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from np_cli.models.onnx.splice import integers
from np_cli.targets.onnxruntime.decoder.tracing.traced import Matrix, Traced, Write, unexportable
from np_cli.targets.onnxruntime.decoder.tracing.writer import Writer, onnx_type
from np_cli.targets.onnxruntime.integers import kept

OPERATORS: dict[str, Write] = {}

_ELEMENTWISE = {
    "abs": "Abs", "bitwise_not": "Not", "cos": "Cos", "erf": "Erf", "exp": "Exp", "log": "Log", "logical_not": "Not",
    "floor": "Floor", "maximum": "Max", "minimum": "Min", "mul": "Mul", "neg": "Neg", "pow": "Pow", "relu": "Relu",
    "reciprocal": "Reciprocal", "sigmoid": "Sigmoid", "sin": "Sin", "sqrt": "Sqrt", "tanh": "Tanh",
}  # fmt: skip
_COMPARISONS = {"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"}
_REDUCTIONS = {"amax": "ReduceMax", "mean": "ReduceMean", "sum": "ReduceSum"}


def operator(*names: str) -> Callable[[Write], Write]:
    """A name is an ATen operator's, such as `sum`, or one overload's, such as `max.default`."""

    def register(write: Write) -> Write:
        OPERATORS.update(dict.fromkeys(names, write))
        return write

    return register


def unknown(name: str) -> Write:
    def refuse(w: Writer, result: Traced, *args: Any) -> ir.Value:
        raise unexportable(result.scope, f"uses the operator {name}, which np does not write for a cached decoder")

    return refuse


def _elementwise(op_type: str) -> Write:
    return lambda w, result, *operands: w.op(op_type, *(w.value(each, result.dtype) for each in operands))


def _comparison(op_type: str) -> Write:
    return lambda w, result, left, right: w.op(op_type, left, w.value(right, left.dtype))


def _reduction(op_type: str) -> Write:
    def write(w: Writer, result: Traced, x: Traced, axes: Any = None, keep: bool = False, *_: Any) -> ir.Value:
        along = [w.fixed_axis(x, axis) for axis in (axes if isinstance(axes, list) and axes else range(len(x.shape)))]
        return w.op(op_type, w.value(x, result.dtype), integers(along), keepdims=int(keep))

    return write


OPERATORS |= {name: _elementwise(op_type) for name, op_type in _ELEMENTWISE.items()}
OPERATORS |= {name: _comparison(op_type) for name, op_type in _COMPARISONS.items()}
OPERATORS |= {name: _reduction(op_type) for name, op_type in _REDUCTIONS.items()}
OPERATORS |= {f"div.{overload}": _elementwise("Div") for overload in ("Tensor", "Scalar")}
OPERATORS["max.default"] = OPERATORS["amax"]


def _signed_sum(w: Writer, op_type: str, result: Traced, left: Any, right: Any, alpha: float) -> ir.Value:
    left, right = w.value(left, result.dtype), w.value(right, result.dtype)
    return w.op(op_type, left, right if alpha == 1 else w.op("Mul", right, w.value(alpha, result.dtype)))


@operator("add")
def _add(w: Writer, result: Traced, left: Any, right: Any, alpha: float) -> ir.Value:
    return _signed_sum(w, "Add", result, left, right, alpha)


@operator("sub")
def _sub(w: Writer, result: Traced, left: Any, right: Any, alpha: float) -> ir.Value:
    return _signed_sum(w, "Sub", result, left, right, alpha)


@operator("rsub")
def _rsub(w: Writer, result: Traced, left: Any, right: Any, alpha: float) -> ir.Value:
    return _signed_sum(w, "Sub", result, right, left, alpha)


@operator("rsqrt")
def _rsqrt(w: Writer, result: Traced, x: Traced) -> ir.Value:
    return w.op("Reciprocal", w.op("Sqrt", x))


@operator("silu")
def _silu(w: Writer, result: Traced, x: Traced) -> ir.Value:
    return w.op("Mul", x, w.op("Sigmoid", x))


@operator("gelu")
def _gelu(w: Writer, result: Traced, x: Traced, approximate: str) -> ir.Value:
    return w.op("Gelu", x, approximate=approximate)


@operator("clamp")
def _clamp(w: Writer, result: Traced, x: Traced, low: Any, high: Any) -> ir.Value:
    return w.op("Clip", x, w.value(low, x.dtype), w.value(high, x.dtype))


@operator("where.self")
def _where(w: Writer, result: Traced, condition: Any, if_true: Any, if_false: Any) -> ir.Value:
    return w.op("Where", condition, w.value(if_true, result.dtype), w.value(if_false, result.dtype))


@operator("masked_fill")
def _masked_fill(w: Writer, result: Traced, x: Any, mask: Any, filling: Any) -> ir.Value:
    return _where(w, result, mask, filling, x)


@operator("_softmax")
def _softmax(w: Writer, result: Traced, x: Traced, axis: int, _: bool) -> ir.Value:
    return w.op("Softmax", x, axis=w.fixed_axis(x, axis))


@operator("topk")
def _topk(w: Writer, result: Traced, x: Traced, count: int, axis: int, largest: bool, _: bool) -> list[ir.Value]:
    return w.node("TopK", [x, integers([count])], 2, axis=w.fixed_axis(x, axis), largest=int(largest))


@operator("gather")
def _gather(w: Writer, result: Traced, x: Traced, axis: int, indices: Traced, _: bool) -> ir.Value:
    return w.op("GatherElements", x, indices, axis=w.fixed_axis(x, axis))


@operator("scatter.src", "scatter.value")
def _scatter(w: Writer, result: Traced, x: Traced, axis: int, indices: Traced, updates: Any) -> ir.Value:
    updates = w.op("Expand", w.value(updates, x.dtype), w.op("Shape", indices))
    return w.op("ScatterElements", x, indices, updates, axis=w.fixed_axis(x, axis))


@operator("zeros_like")
def _zeros_like(w: Writer, result: Traced, x: Traced, *_: Any) -> ir.Value:
    return w.op("ConstantOfShape", w.op("Shape", x), value=ir.tensor(torch.zeros(1, dtype=result.dtype).numpy()))


@operator("_to_copy")
def _cast(w: Writer, result: Traced, x: Traced, *_: Any) -> ir.Value:
    return w.op("Cast", x, to=onnx_type(result.dtype))


@operator("copy")
def _copy(w: Writer, result: Traced, _: Any, source: Any, *__: Any) -> ir.Value:
    return _expand(w, result, w.value(source, result.dtype))


@operator("expand")
def _expand(w: Writer, result: Traced, x: Any, *_: Any) -> ir.Value:
    return w.op("Expand", x, w.sizes(result.shape))


@operator("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "flatten")
def reshape(w: Writer, result: Traced, x: Traced, *_: Any) -> ir.Value:
    while x.write is reshape:
        x = x.args[0]
    if x.shape == result.shape:
        return w.value(x)
    # 0 keeps an axis of the input, and -1 is what is left.
    sizes = [
        (0 if x.shape[: axis + 1] == result.shape[: axis + 1] else -1) if w.varies(size) else size
        for axis, size in enumerate(result.shape)
    ]
    return w.op("Reshape", x, integers(sizes) if sizes.count(-1) < 2 else w.sizes(result.shape))


@operator("transpose")
def transpose(w: Writer, result: Traced, x: Traced, first: int, second: int) -> ir.Value:
    axes = list(range(len(x.shape)))
    axes[first], axes[second] = axes[second], axes[first]
    return w.op("Transpose", x, perm=axes)


@operator("permute")
def _permute(w: Writer, result: Traced, x: Traced, axes: Sequence[int]) -> ir.Value:
    return w.op("Transpose", x, perm=[axis % len(axes) for axis in axes])


@operator("slice")
def _slice(w: Writer, result: Traced, x: Traced, axis: int, start: int | None, end: int | None, step: int) -> ir.Value:
    start, end, _ = slice(start, end).indices(x.shape[w.fixed_axis(x, axis)])
    return w.op("Slice", x, *(integers([each]) for each in (start, end, axis, step)))


@operator("select")
def _select(w: Writer, result: Traced, x: Traced, axis: int, index: int) -> ir.Value:
    return w.op("Gather", x, index, axis=w.fixed_axis(x, axis))


@operator("split.Tensor", "split_with_sizes")
def _split(w: Writer, result: Traced, x: Traced, sizes: int | list[int], axis: int) -> list[ir.Value]:
    whole = x.shape[w.fixed_axis(x, axis)]
    widths = sizes if isinstance(sizes, list) else [min(sizes, whole - start) for start in range(0, whole, sizes)]
    return w.node("Split", [x, integers(widths)], len(widths), axis=axis)


def pick(w: Writer, result: Traced, several: Traced, index: int) -> ir.Value:
    return w.value(several)[index]


@operator("cat")
def _concat(w: Writer, result: Traced, pieces: Sequence[Any], axis: int) -> ir.Value:
    operands = [w.value(piece, result.dtype) for piece in pieces if 0 not in piece.shape]
    return w.op("Concat", *operands, axis=w.fixed_axis(result, axis)) if operands[1:] else operands[0]


@operator("stack")
def _stack(w: Writer, result: Traced, pieces: Sequence[Any], axis: int) -> ir.Value:
    return w.op("Concat", *(w.op("Unsqueeze", piece, integers([axis])) for piece in pieces), axis=axis)


@operator("matmul")
def _matmul(w: Writer, result: Traced, left: Any, right: Any) -> ir.Value:
    if isinstance(left, Traced):
        w.fixed_axis(left, -1)
    return w.op("MatMul", left, right)


@operator("layer_norm")
def layer_norm(
    w: Writer, result: Traced, x: Traced, shape: list[int], gain: Any, bias: Any, epsilon: float, *_: Any
) -> ir.Value:
    gain = torch.ones(shape) if gain is None else gain
    return w.op("LayerNormalization", x, gain, *([] if bias is None else [bias]), axis=-len(shape), epsilon=epsilon)


def rms_norm(w: Writer, result: Traced, x: Traced, gain: torch.Tensor, epsilon: float) -> ir.Value:
    """Not joined to the residual Add before it: the runtime's kernel for both takes twice as long as the two."""
    return w.op("RMSNormalization", x, gain, axis=-1, epsilon=epsilon)


def lookup(w: Writer, result: Traced, table: Matrix, indices: Traced) -> ir.Value:
    return w.op("Gather", table, indices)


def linear(w: Writer, result: Traced, x: Any, rows: Matrix, bias: torch.Tensor | None) -> ir.Value:
    """`rows` is [outputs, inputs]. A head that is tied to the embedding reads that table, which is then stored once."""
    if w.has_made(rows.name):
        weight: ir.Value | Matrix = kept(w.op("Transpose", rows, perm=[1, 0]))
    else:
        weight = Matrix(f"{rows.name}_transposed", rows.shape[::-1], lambda: rows.read().T)
    matmul = w.op("MatMul", x, weight)
    return matmul if bias is None else w.op("Add", matmul, bias)
