"""Shape arithmetic that ONNX's own inference does not follow.

Exporters compute shapes inside the graph (`Shape`, `Gather`, `Concat`, then `Reshape`). Following the contents of
those small tensors as symbols is what lets a rule prove that two dynamic axes are equal.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from np_cli.optimize.rewrite.nodes import RESHAPES, attribute, known, require
from np_cli.optimize.rewrite.sizes import END, Shape, Size, SymbolicSize, Symbols, fixed, product, quotient

MAX_CONTENTS = 64
COUNTING_TYPES = {ir.DataType.INT64: 2**63, ir.DataType.INT32: 2**31, ir.DataType.BOOL: 2}

Partial = tuple[Size | None, ...]


class ValueFacts(NamedTuple):
    """What holds of a value for every input."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    contents: Partial | None = None  # the elements of a small integer or boolean tensor


class Cut(NamedTuple):
    start: Size | None
    end: Size | None
    step: int


Inputs = Sequence[ValueFacts | None]
Rule = Callable[[ir.Node, Inputs, Symbols], Partial]


def _shape(inputs: Inputs, index: int = 0) -> Shape:
    return known(known(inputs[index], "no input").shape, "unknown rank")


def _contents(inputs: Inputs, index: int = 0) -> Partial:
    facts = known(inputs[index], "no input")
    if facts.contents is None and (length := fixed(facts.shape)) and len(length) == 1 and length[0] <= MAX_CONTENTS:
        return (None,) * length[0]
    return known(facts.contents, "unknown contents")


def _numbers(inputs: Inputs, index: int, default: Sequence[int]) -> Sequence[int]:
    if index >= len(inputs) or inputs[index] is None:
        return default
    return known(fixed(_contents(inputs, index)), "not constant")


def cuts(inputs: Inputs) -> dict[int, Cut]:
    """What a `Slice` does to each axis."""
    starts, ends = _contents(inputs, 1), _contents(inputs, 2)
    axes, steps = _numbers(inputs, 3, range(len(starts))), _numbers(inputs, 4, [1] * len(starts))
    if any(axis < 0 for axis in axes):
        axes = [axis % len(_shape(inputs)) for axis in axes]
    return dict(zip(axes, map(Cut, starts, ends, steps), strict=False))


def _cut_size(size: Size, cut: Cut, symbols: Symbols) -> Size | None:
    start, end, step = cut
    if start is None or end is None:
        return None
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        # Backwards, Python, ONNX and the runtime each clamp far-off bounds differently.
        agreed = step > 0 or (step < 0 and start >= -size and end < END)
        return len(range(size)[start:end:step]) if agreed else None
    if start == 0 and step == 1 and isinstance(end, SymbolicSize):
        return symbols.smaller(size, end)
    if start == 0 and step == 1 and isinstance(end, int) and end >= END:
        return size
    return symbols.named("slice", size, cut)


def _slice_shape(node: ir.Node, inputs: Inputs, symbols: Symbols) -> Partial:
    by_axis = cuts(inputs)
    return tuple(
        _cut_size(size, by_axis[axis], symbols) if axis in by_axis else size for axis, size in enumerate(_shape(inputs))
    )


def _reshape_shape(node: ir.Node, inputs: Inputs, symbols: Symbols) -> Partial:
    before = known(inputs[0], "no input").shape
    target = list(_contents(inputs, 1))
    if not attribute(node, "allowzero", 0):
        copied = before or ()
        target = [size if size != 0 else copied[i] if i < len(copied) else None for i, size in enumerate(target)]
    target = [None if size == -1 else size for size in target]
    if target.count(None) == 1 and before is not None:
        target[target.index(None)] = quotient(product(before), product(s for s in target if s is not None))
    return tuple(target)


def _flatten_shape(node: ir.Node, inputs: Inputs, symbols: Symbols) -> Partial:
    shape, axis = _shape(inputs), attribute(node, "axis", 1)
    return product(shape[:axis]), product(shape[axis:])


def _expand_shape(node: ir.Node, inputs: Inputs, symbols: Symbols) -> Partial:
    asked = tuple(symbols.named(node, axis) if size is None else size for axis, size in enumerate(_contents(inputs, 1)))
    return symbols.broadcast_shapes([_shape(inputs), asked])


def _broadcast_shape(node: ir.Node, inputs: Inputs, symbols: Symbols) -> Partial:
    return symbols.broadcast_shapes(_shape(inputs, index) for index in range(len(inputs)))


def _concat_shape(node: ir.Node, inputs: Inputs, symbols: Symbols) -> Partial:
    shapes = [_shape(inputs, index) for index in range(len(inputs))]
    axis = attribute(node, "axis")
    length: Size | None = 0
    for shape in shapes:
        length = None if length is None else symbols.add(length, shape[axis])
    result: list[Size | None] = [
        next((size for size in sizes if isinstance(size, int)), sizes[0]) for sizes in zip(*shapes, strict=False)
    ]
    result[axis] = length
    return tuple(result)


def _range_shape(node: ir.Node, inputs: Inputs, symbols: Symbols) -> Partial:
    (start,), (limit,), (step,) = (_contents(inputs, index) for index in range(3))
    require(start == 0 and step == 1 and isinstance(limit, SymbolicSize), "left to ONNX")
    return (limit,)


def _pool_shape(node: ir.Node, inputs: Inputs, symbols: Symbols) -> Partial:
    # ONNX and the runtime disagree on a last window that starts in the padding, and on dilated SAME padding.
    dilated_same = attribute(node, "auto_pad", "").startswith("SAME") and max(attribute(node, "dilations", [1])) > 1
    require(attribute(node, "ceil_mode", 0) or dilated_same, "left to ONNX")
    shape = _shape(inputs)
    return shape[:2] + (None,) * (len(shape) - 2)


_BROADCASTING = "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Or Pow Sub Sum Where Xor"
SHAPES: dict[str, Rule] = {
    **dict.fromkeys(_BROADCASTING.split(), _broadcast_shape),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool_shape),
    "Concat": _concat_shape,
    "ConstantOfShape": lambda node, inputs, symbols: _contents(inputs),
    "Expand": _expand_shape,
    "Flatten": _flatten_shape,
    "Range": _range_shape,
    "Reshape": _reshape_shape,
    "Slice": _slice_shape,
}


def _vector(inputs: Inputs, index: int = 0) -> Partial:
    require(len(_shape(inputs, index)) == 1, "not a vector")
    return _contents(inputs, index)


def _gathered(node: ir.Node, inputs: Inputs, symbols: Symbols) -> Partial:
    vector, indices = _vector(inputs), _numbers(inputs, 1, ())
    require(all(-len(vector) <= index < len(vector) for index in indices), "out of range")
    return tuple(vector[index] for index in indices)


def _sliced(node: ir.Node, inputs: Inputs, symbols: Symbols) -> Partial:
    vector, cut = _vector(inputs), known(cuts(inputs).get(0), "nothing is cut")
    require(isinstance(_cut_size(len(vector), cut, symbols), int), "unknown bounds")
    start, end, step = known(fixed(cut), "unknown bounds")
    return vector[start:end:step]


def _cast(node: ir.Node, inputs: Inputs, symbols: Symbols) -> Partial:
    require(attribute(node, "to") != ir.DataType.BOOL, "not the same numbers")
    return _contents(inputs)


def _combine(op_type: str, a: Size, b: Size, symbols: Symbols) -> Size | None:
    negative = any(isinstance(size, int) and size < 0 for size in (a, b))
    both_fixed = isinstance(a, int) and isinstance(b, int)
    match op_type:
        case "Add":
            return symbols.add(a, b)
        case "Sub":
            return symbols.add(a, -b) if isinstance(b, int) else None
        case "Mul":
            return product([a, b]) if both_fixed or not negative else None
        case "Div" if not negative and b != 0:
            return a // b if isinstance(a, int) and isinstance(b, int) else quotient(a, b)
        case "Equal" if a == b or both_fixed or negative:
            return int(a == b)
    return None


def _aligned(inputs: Inputs) -> list[Partial]:
    require(all(len(_shape(inputs, index)) <= 1 for index in range(len(inputs))), "not vectors")
    vectors = [_contents(inputs, index) for index in range(len(inputs))]
    length = max(map(len, vectors))
    return list(zip(*(vector * length if len(vector) == 1 else vector for vector in vectors), strict=False))


def _arithmetic(node: ir.Node, inputs: Inputs, symbols: Symbols) -> Partial:
    return tuple(None if a is None or b is None else _combine(node.op_type, a, b, symbols) for a, b in _aligned(inputs))


CONTENTS: dict[str, Rule] = {
    **dict.fromkeys((*RESHAPES, "Identity"), lambda node, inputs, symbols: _contents(inputs)),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Equal"), _arithmetic),
    "Cast": _cast,
    "Concat": lambda node, inputs, symbols: tuple(size for i in range(len(inputs)) for size in _vector(inputs, i)),
    "Gather": _gathered,
    "Shape": lambda node, inputs, symbols: _shape(inputs)[attribute(node, "start", 0) : attribute(node, "end")],
    "Size": lambda node, inputs, symbols: (product(_shape(inputs)),),
    "Slice": _sliced,
    "Where": lambda node, inputs, symbols: tuple({1: a, 0: b}.get(pick) for pick, a, b in _aligned(inputs)),  # type: ignore[arg-type]
}
