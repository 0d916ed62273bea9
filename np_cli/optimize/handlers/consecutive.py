"""Two operators in a row that are one."""

import numpy as np
import onnx_ir as ir

from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import FLOATS, attribute, known, operand, operands, optional, require
from np_cli.optimize.rewrite.rules import Phase, rule
from np_cli.optimize.rewrite.sizes import END, LAST, Size, fixed

_IDEMPOTENT = ("Abs", "Ceil", "Clip", "Floor", "Relu", "Round", "Sign")
_INTEGERS = frozenset(ir.DataType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64))
_ORDINARY = FLOATS | _INTEGERS | {ir.DataType.BOOL}


@rule("FuseConsecutiveCast", Phase.FUSE, "Cast")
def fuse_casts(g: Editor, node: ir.Node) -> ir.Value:
    """Merges two casts when the first loses nothing."""
    x = operand(g.producer(operand(node), "Cast"))
    source, middle, target = g.dtype(x), g.dtype(operand(node)), g.dtype(node.outputs[0])
    require(_holds(middle, source), "the first cast loses something")
    if source == target:
        return x
    require(target in _ORDINARY, "the second cast has its own rounding")
    # An integer that does not fit wraps around, but a float that does not fit is undefined.
    narrows_through_float = source in _INTEGERS and middle in FLOATS and target in _INTEGERS
    require(not narrows_through_float or _holds(target, source), "it overflows differently")
    return g.copy(node, x)


def _holds(wide: ir.DataType, narrow: ir.DataType) -> bool:
    """Whether one type represents every value of another."""
    if narrow == ir.DataType.BFLOAT16:
        return wide in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    if wide not in _ORDINARY or narrow not in _ORDINARY:
        return False
    if narrow in _INTEGERS and wide in FLOATS:  # numpy calls int64 to float64 safe
        return narrow.bitwidth <= np.finfo(wide.numpy()).nmant + 1
    return np.can_cast(narrow.numpy(), wide.numpy(), "safe")


@rule("FuseConsecutiveConcat", Phase.FUSE, "Concat")
def fuse_concats(g: Editor, node: ir.Node) -> ir.Value:
    """Merges `Concat`s along the same axis."""

    def is_alike(other: ir.Node | None) -> bool:
        if other is None:
            return False
        a, b = attribute(node, "axis"), attribute(other, "axis")
        return a == b or ((shape := g.facts(node.outputs[0]).shape) is not None and (a - b) % len(shape) == 0)

    reader = g.read_by(node.outputs[0], ["Concat"])
    require(not (is_alike(reader) and g.made_by(reader.outputs[0], ["Concat"])), "the last of a run merges it")  # type: ignore[union-attr]
    pieces, pending = [], operands(node)[::-1]
    while pending:
        value = pending.pop()
        inner = g.made_by(value, ["Concat"])
        if inner is not None and g.is_private(value) and is_alike(inner):
            pending += operands(inner)[::-1]
        else:
            pieces.append(value)
    require(pieces != operands(node), "no input is such a Concat")
    return g.copy(node, *pieces)


@rule("FuseConsecutiveSlice", Phase.FUSE, "Slice")
def fuse_slices(g: Editor, node: ir.Node) -> ir.Value:
    """Merges two `Slice`s with constant bounds."""
    first = g.private_producer(operand(node), "Slice")
    x = operand(first)
    cuts, later = ({axis: known(fixed(cut), "dynamic") for axis, cut in g.cuts(n).items()} for n in (first, node))
    for axis, cut in later.items():
        shape = g.facts(x).shape
        cuts[axis] = _compose(cuts[axis], cut, shape[axis] if shape else None) if axis in cuts else cut
    starts, ends, steps = ([cut[index] for cut in cuts.values()] for index in range(3))
    return g.op("Slice", x, starts, ends, list(cuts), steps)


def _compose(first: list[int], second: list[int], size: Size | None) -> list[int]:
    require(first[2] > 0 and second[2] > 0, "one of them reverses")
    if not isinstance(size, int):
        require(min(first + second) >= 0, "it counts from the end of a dynamic axis")
        size = END
    taken = range(size)[slice(*first)][slice(*second)]
    return [taken.start, LAST if taken.stop >= END else taken.stop, min(taken.step, END)]


@rule("FuseConsecutiveUnsqueeze", Phase.FUSE, "Unsqueeze")
def fuse_unsqueezes(g: Editor, node: ir.Node) -> ir.Value:
    """Merges two `Unsqueeze`s."""
    first = g.producer(operand(node), "Unsqueeze")
    inner, outer = ([g.axis(a, n.outputs[0]) for a in known(g.ints(n, "axes", 1), "no axes")] for n in (first, node))
    places = [axis for axis in range(max(inner, default=0) + len(outer) + 1) if axis not in outer]
    return g.unsqueeze(operand(first), sorted(outer + [places[axis] for axis in inner]))


@rule("FuseConsecutiveIdempotent", Phase.FUSE, *_IDEMPOTENT)
def fuse_idempotent(g: Editor, node: ir.Node) -> ir.Value:
    """Turns `f(f(x))` into `f(x)` for `Relu`, `Abs`, `Sign`, the roundings, and a `Clip` with the same bounds."""
    first = g.producer(operand(node), node.op_type)
    for index in (1, 2):
        a, b = optional(first, index), optional(node, index)
        require(a is b or (a is not None and b is not None and g.scalar(a) == g.scalar(b)), "the bounds differ")
    return operand(node)


@rule("FuseConsecutiveLogSoftmax", Phase.FUSE, "Log")
def fuse_log_softmax(g: Editor, node: ir.Node) -> ir.Value:
    """Turns `Log(Softmax(x))` into `LogSoftmax`."""
    softmax = g.private_producer(operand(node), "Softmax")
    return g.op("LogSoftmax", operand(softmax), **softmax.attributes)


@rule("FuseReluPrefixToClamp", Phase.FUSE, "Clip")
def fuse_relu_before_clip(g: Editor, node: ir.Node) -> ir.Value:
    """Turns `Clip(Relu(x))` into one `Clip`."""
    x = operand(g.private_producer(operand(node), "Relu"))
    return g.copy(node, x, _at_least_zero(g, optional(node, 1), x), optional(node, 2))


@rule("FuseReluPostfixToClamp", Phase.FUSE, "Relu")
def fuse_relu_after_clip(g: Editor, node: ir.Node) -> ir.Value:
    """Turns `Relu(Clip(x))` into one `Clip`."""
    clip = g.private_producer(operand(node), "Clip")
    x, high = operand(clip), optional(clip, 2)
    low = _at_least_zero(g, optional(clip, 1), x)
    return g.copy(clip, x, low, None if high is None else _at_least_zero(g, high, x))


def _at_least_zero(g: Editor, bound: ir.Value | None, x: ir.Value) -> ir.Value:
    if bound is not None and g.scalar(bound) >= 0:
        return bound
    require(bound is None or g.scalar(bound) < 0, "the bound is NaN")
    return g.constant_like(0, x)
