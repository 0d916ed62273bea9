"""Gathers whose indices follow a pattern."""

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx.tensors import SIZE_LIMIT
from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import attribute, known, operand, operands, require
from np_cli.optimize.rewrite.rules import Phase, rule
from np_cli.optimize.rewrite.sizes import END, LAST, fixed


@rule("ReplaceGatherWithSliceReshape", Phase.NORMALIZE, "Gather")
def replace_gather_with_slice(g: Editor, node: ir.Node) -> ir.Value:
    """Turns a `Gather` of one constant index, or of an evenly spaced run, into a `Slice`."""
    x, indices = operands(node)
    require(not g.is_constant(x), "it looks up a table")
    axis, run = _run(g, node)
    end = run[-1] + 1 if run.step > 0 else run[-1] - 1
    if (end < 0) != (run[-1] < 0):
        end = LAST if run.step > 0 else -LAST
    cut = g.op("Slice", x, [run.start], [end], [axis], [run.step])
    if g.rank(indices) <= 1:
        return cut if g.rank(indices) == 1 else g.squeeze(cut, [axis])
    return g.reshape(cut, g.shape(node.outputs[0]))


def _run(g: Editor, node: ir.Node) -> tuple[int, range]:
    """A `Gather`'s axis and its indices, all counted from the same end."""
    x, indices = operand(node), g.array(operand(node, 1)).ravel().astype(np.int64)
    axis, shape = g.axis(attribute(node, "axis", 0), x), g.facts(x).shape
    require(indices.size, "there is no index")
    if shape is not None and isinstance(size := shape[axis], int):
        require(-size <= indices.min() and indices.max() < size, "an index is out of range")
        indices = indices % size
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    require(step and (np.diff(indices) == step).all(), "the indices are not evenly spaced")
    require((indices[0] < 0) == (indices[-1] < 0), "the indices count from both ends")
    return axis, range(int(indices[0]), int(indices[-1]) + step, step)


@rule("ReplaceGatherWithConv", Phase.NORMALIZE, "Concat")
def replace_gather_with_conv(g: Editor, node: ir.Node) -> ir.Value:
    """Turns strided gathers or slices that move space into channels into one strided convolution."""
    result = node.outputs[0]
    require(g.rank(result) >= 3 and g.axis(attribute(node, "axis"), result) == 1, "it does not join channels")
    require(g.dtype(result) in (ir.DataType.FLOAT, ir.DataType.FLOAT16), "the runtime has no such convolution")
    sources, offsets, steps = zip(*(_subsampling(g, value) for value in operands(node)), strict=True)
    require(len(set(sources)) == 1 and len(set(steps)) == 1 and max(steps[0]) > 1, "the branches differ")
    x, strides = sources[0], steps[0]
    (channels,) = known(fixed(g.shape(x)[1:2]), "the channels are dynamic")
    for size, stride, starts in zip(g.shape(x)[2:], strides, zip(*offsets, strict=True), strict=True):
        # On a dynamic axis, the first and the last offset can only be joined if the stride divides it.
        divides = size % stride == 0 if isinstance(size, int) else {0, stride - 1} <= set(starts)
        require(divides, "a last, partial window would be lost")

    require(4 * len(offsets) * channels**2 * np.prod(strides) <= SIZE_LIMIT, "the weight would be large")
    weight = np.zeros((len(offsets), channels, channels, *strides))
    for branch, offset in enumerate(offsets):
        weight[branch][(..., *offset)] = np.eye(channels)
    picker = g.constant_like(weight.reshape(-1, channels, *strides), x)
    return g.op("Conv", x, picker, kernel_shape=list(strides), strides=list(strides))


def _subsampling(g: Editor, value: ir.Value) -> tuple[ir.Value, tuple[int, ...], tuple[int, ...]]:
    """A value as `x[:, :, offset::step, offset::step]`."""
    found: dict[int, tuple[int, int]] = {}
    while (node := g.made_by(value, ("Slice", "Gather"))) is not None:
        picks = _strided_picks(g, node)
        if picks is None or picks.keys() & found.keys():
            break
        found |= picks
        value = operand(node)
    offsets, steps = zip(*(found.get(axis, (0, 1)) for axis in range(2, g.rank(value))), strict=True)
    return value, offsets, steps


def _strided_picks(g: Editor, node: ir.Node) -> dict[int, tuple[int, int]] | None:
    """The offset and step on each axis, if a node takes every step-th element to the end of spatial axes."""
    shape = g.shape(operand(node))
    if node.op_type == "Gather":
        if g.rank(operand(node, 1)) != 1 or not g.is_constant(operand(node, 1)):
            return None
        axis, run = _run(g, node)
        cuts = {axis: [run.start, run[-1] + 1, run.step]}
    else:
        cuts = {axis: known(fixed(cut), "the slice is dynamic") for axis, cut in g.cuts(node).items()}
    for axis, (start, end, step) in cuts.items():
        size = shape[axis]
        if axis < 2 or not 0 <= start < step:
            return None
        if end < END and not (isinstance(size, int) and range(size)[start:end:step] == range(start, size, step)):
            return None
    return {axis: (start, step) for axis, (start, _, step) in cuts.items()}
