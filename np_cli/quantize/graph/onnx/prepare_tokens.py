"""Computing only the token that is read. A classifier reads one of hundreds, so most of its last block is wasted.

The `Slice` that picks the token moves up past every operator that treats tokens apart, until it meets attention's
keys and values, which need them all.
"""

import math

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx import modules
from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import attribute, known, operand, operands, require
from np_cli.optimize.rewrite.sizes import END, fixed

_ELEMENTWISE = (
    "Add", "Cast", "Div", "Erf", "Gelu", "IsNaN", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Sigmoid", "Sqrt", "Sub",
    "Tanh", "Where",
)  # fmt: skip
_ALONG_LATER_AXES = ("LayerNormalization", "RMSNormalization", "Softmax")
_MOVES_KEY = "np.moves"
_MOST_MOVES = 48  # two blocks' worth; the engine takes a longer chain of rewrites for a loop


def hoist_token_slice(g: Editor, node: ir.Node) -> ir.Value | dict[ir.Value, ir.Value]:
    source, cuts = operand(node), g.cuts(node)
    require(len(cuts) == 1 and node.meta.get(_MOVES_KEY, 0) < _MOST_MOVES, "not along one axis")
    ((axis, cut),) = cuts.items()
    start, end, step = known(fixed(cut), "the bounds vary")
    require(step == 1 and (end >= END if start == -1 else end == start + 1), "more than one position")
    require(0 < axis < g.rank(source) - 1 and g.is_private(source), "not a token that alone is read")
    before = g.producer(
        source, *_ELEMENTWISE, *_ALONG_LATER_AXES, "MatMul", "ReduceMean", "Reshape", "Split", "Transpose"
    )

    def pick(value: ir.Value, along: int = axis) -> ir.Value:
        picking = g.node("Slice", value, [start], [end], [along])
        picking.meta[_MOVES_KEY] = node.meta.get(_MOVES_KEY, 0) + 1
        return picking.outputs[0]

    def pick_broadcast(value: ir.Value) -> ir.Value:
        along = axis - (g.rank(source) - g.rank(value))
        if along < 0 or g.shape(value)[along] == 1:
            return value
        require(g.shape(value)[along] == g.shape(source)[axis], "it may be broadcast along the tokens")
        return pick(value, along)

    first, *others = operands(before)
    if before.op_type == "Split":
        require(g.axis(attribute(before, "axis", 0), source) == g.rank(source) - 1, "not a split of channels")
        x, replacements = _without_part(g, before, source)
        return replacements | {node.outputs[0]: _part_of(g, before, [source], pick(x))}
    require(len(before.outputs) == 1, "it has other outputs")
    require(g.shape(source)[axis] != 1, "there is one token only")
    if before.op_type in _ELEMENTWISE:
        return g.copy(before, *map(pick_broadcast, (first, *others)))
    if before.op_type == "Transpose":
        along = g.permutation(before)[axis]
        require(0 < along < g.rank(source) - 1, "the tokens were not rows")
        return g.copy(before, pick(first, along))
    if before.op_type == "Reshape":
        require(g.shape(first)[: axis + 1] == g.shape(source)[: axis + 1], "it mixes tokens")
        return g.op("Reshape", pick(first), [0] * (axis + 1) + known(fixed(g.shape(source)[axis + 1 :]), "dynamic"))
    if before.op_type == "MatMul":
        rows_apart = axis == g.rank(source) - 2 or g.rank(others[0]) == 2
        require(rows_apart and g.rank(first) == g.rank(source) and g.rank(others[0]) >= 2, "it mixes tokens")
    elif before.op_type == "ReduceMean":
        axes = g.ints(before, "axes", 1) or [0]
        require(attribute(before, "keepdims", 1) and all(g.axis(a, first) > axis for a in axes), "it mixes tokens")
    else:
        require(g.axis(attribute(before, "axis", -1), first) > axis, "it mixes tokens")
        require(all(g.rank(each) < g.rank(first) - axis for each in others), "its parameters vary by token")
    return g.copy(before, pick(first), *others)


def split_before_heads(g: Editor, split: ir.Node) -> list[ir.Value]:
    """Moves the split of a joined q, k, v layer up to that layer, where lowering can fuse the two with attention."""
    joined, axis = operand(split), g.axis(attribute(split, "axis", 0), operand(split))
    move = g.private_producer(joined, "Reshape", "Transpose")
    origin = joined
    while earlier := g.made_by(origin, ("Reshape", "Transpose")):
        origin = operand(earlier)
    joined_linear(g, origin)
    shapes, x = [g.shape(value) for value in split.outputs], operand(move)
    require(len(shapes) == 3, "not q, k and v")
    if move.op_type == "Transpose":
        sizes = known(fixed(shape[axis] for shape in shapes), "the parts are dynamic")
        return [g.copy(move, piece) for piece in g.split(x, sizes, g.permutation(move)[axis])]
    require(g.shape(x)[:-1] == g.shape(joined)[:axis], "not a split of the channels")
    tails = [known(fixed(shape[axis:]), "the parts are dynamic") for shape in shapes]
    pieces = g.split(x, [math.prod(tail) for tail in tails], -1)
    return [g.op("Reshape", piece, [0] * axis + tail) for piece, tail in zip(pieces, tails, strict=True)]


def joined_linear(g: Editor, value: ir.Value) -> tuple[ir.Node, ir.Value | None]:
    """The `MatMul` by a constant that gives a value, and its bias."""
    bias = None
    if add := g.made_by(value, ["Add"]):
        require(g.is_private(value), "it has other readers")
        value, bias = g.with_constant(add)
    matmul = g.private_producer(value, "MatMul")
    weight = operand(matmul, 1)
    require(g.is_constant(weight) and g.rank(weight) == 2, "not a linear layer")
    require(bias is None or g.shape(bias) == g.shape(weight)[1:], "not a bias")
    return matmul, bias


def _without_part(g: Editor, split: ir.Node, part: ir.Value) -> tuple[ir.Value, dict[ir.Value, ir.Value]]:
    """A joined linear layer's input, and its other parts, computed without one."""
    x = operand(joined_linear(g, operand(split))[0])
    rest = [value for value in split.outputs if value is not part]
    require(rest, "it is the only part")
    pieces = g.split(_part_of(g, split, rest, x), [_width(g, value) for value in rest], axis=-1)
    return x, dict(zip(rest, pieces, strict=True))


def _part_of(g: Editor, split: ir.Node, wanted: list[ir.Value], x: ir.Value) -> ir.Value:
    """Some of the parts into which a linear layer's output is split, as a layer of their own."""
    matmul, bias = joined_linear(g, operand(split))
    widths, chosen = [_width(g, value) for value in split.outputs], [value in wanted for value in split.outputs]
    columns = np.repeat(chosen, widths)
    weight = operand(matmul, 1)
    nodes = [g.node("MatMul", x, g.constant(g.array(weight)[:, columns], weight.name), origin=[matmul])]
    if bias is not None:
        nodes.append(g.node("Add", nodes[0].outputs[0], g.constant(g.array(bias)[columns]), origin=[matmul]))
    if [part.width for part in modules.parts(matmul)] == widths:
        modules.set_parts(nodes[0], [part for part, keep in zip(modules.parts(matmul), chosen, strict=True) if keep])
    return nodes[-1].outputs[0]


def _width(g: Editor, value: ir.Value) -> int:
    return known(fixed(g.shape(value)[-1:]), "the width is dynamic")[0]
