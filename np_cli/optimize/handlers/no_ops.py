"""Operators whose output is their input, in value, type and shape, at every size of the dynamic axes."""

import onnx_ir as ir

from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import attribute, operand, operands, require
from np_cli.optimize.rewrite.rules import Phase, rule
from np_cli.optimize.rewrite.sizes import END

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1, "Or": 0}
_COMMUTATIVE = ("Add", "Mul", "And", "Or")


def _if_same_shape(g: Editor, node: ir.Node) -> ir.Value:
    require(g.shape(operand(node)) == g.shape(node.outputs[0]), "the shape may change")
    return operand(node)


@rule("RemoveNoOpCast", Phase.FOLD, "Cast", "CastLike")
def remove_cast(g: Editor, node: ir.Node) -> ir.Value:
    """Drops a cast to the type that a value already has."""
    require(g.dtype(operand(node)) == g.dtype(node.outputs[0]), "the type changes")
    return operand(node)


@rule("RemoveNoOpConcat", Phase.FOLD, "Concat")
def remove_concat(g: Editor, node: ir.Node) -> ir.Value:
    """Drops a `Concat` of one tensor, and a `Concat`'s empty inputs."""
    axis = attribute(node, "axis")
    kept = [value for value in operands(node) if (shape := g.facts(value).shape) is None or shape[axis] != 0]
    if len(kept) <= 1:
        return kept[0] if kept else operand(node)
    require(len(kept) < len(node.inputs), "every input adds something")
    return g.copy(node, *kept)


@rule("RemoveNoOpExpand", Phase.FOLD, "Expand", "Tile")
def remove_expand(g: Editor, node: ir.Node) -> ir.Value:
    """Drops an `Expand` or a `Tile` that repeats nothing."""
    if node.op_type == "Expand":
        return _if_same_shape(g, node)
    require((g.array(operand(node, 1)) == 1).all(), "it repeats")
    return operand(node)


@rule("RemoveNoOpFlatten", Phase.FOLD, "Flatten")
def remove_flatten(g: Editor, node: ir.Node) -> ir.Value:
    """Drops a `Flatten` that leaves a matrix as it is."""
    return _if_same_shape(g, node)


@rule("RemoveNoOpMath", Phase.FOLD, *_NEUTRAL)
def remove_math(g: Editor, node: ir.Node) -> ir.Value:
    """Drops adding exactly zero, multiplying by exactly one and their kin, such as a mask that hides nothing."""
    x, other = operands(node)
    neutral = _NEUTRAL[node.op_type]
    if node.op_type in _COMMUTATIVE and not (g.bounds(other).is_always(neutral) and g.fits_into(other, x)):
        x, other = other, x
    require(g.bounds(other).is_always(neutral), "the operand is not neutral")
    require(g.fits_into(other, x), "it broadcasts")
    return x


@rule("RemoveNoOpPad", Phase.FOLD, "Pad")
def remove_pad(g: Editor, node: ir.Node) -> ir.Value:
    """Drops a `Pad` of width zero."""
    require(not any(g.ints(node, "pads", 1) or ()), "it pads")
    return operand(node)


@rule("RemoveNoOpReshape", Phase.FOLD, "Reshape", "Identity")
def remove_reshape(g: Editor, node: ir.Node) -> ir.Value:
    """Drops an `Identity`, or a `Reshape` to the same shape."""
    return operand(node) if node.op_type == "Identity" else _if_same_shape(g, node)


@rule("RemoveNoOpSlice", Phase.FOLD, "Slice")
def remove_slice(g: Editor, node: ir.Node) -> ir.Value:
    """Drops a `Slice` that takes everything, in order."""
    cuts = g.cuts(node).values()
    require(all(cut.step > 0 for cut in cuts), "it reverses")
    if all(start == 0 and step == 1 and isinstance(end, int) and end >= END for start, end, step in cuts):
        return operand(node)
    return _if_same_shape(g, node)


@rule("RemoveNoOpSplit", Phase.FOLD, "Split")
def remove_split(g: Editor, node: ir.Node) -> ir.Value:
    """Drops a `Split` into one part."""
    require(len(node.outputs) == 1, "it has several parts")
    return operand(node)


@rule("RemoveNoOpSqueeze", Phase.FOLD, "Squeeze")
def remove_squeeze(g: Editor, node: ir.Node) -> ir.Value:
    """Drops a `Squeeze` that finds no axis of size 1, or that only undoes an `Unsqueeze`."""
    unsqueeze = g.made_by(operand(node), ["Unsqueeze"])
    x = operand(unsqueeze or node)
    require(g.ints(node, "axes", 1) != [], "runtimes disagree on an empty list of axes")
    require(g.shape(x) == g.shape(node.outputs[0]), "the shape may change")
    return x


@rule("RemoveNoOpTranspose", Phase.FOLD, "Transpose")
def remove_transpose(g: Editor, node: ir.Node) -> ir.Value:
    """Drops a `Transpose` that moves no axis, or only swaps axes of size 1."""
    moved = [axis for position, axis in enumerate(g.permutation(node)) if axis != position]
    require(all(g.shape(operand(node))[axis] == 1 for axis in moved), "it moves data")
    return operand(node)
