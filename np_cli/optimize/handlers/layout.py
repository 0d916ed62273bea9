"""Reshapes and transposes.

Any chain of them cuts a tensor's axes into parts ("runs"), reorders the runs and groups them again. So it equals
three nodes at most: a reshape, a transpose and a reshape.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import onnx_ir as ir

from np_cli.optimize.rewrite.editor import Editor, can_reshape
from np_cli.optimize.rewrite.nodes import RESHAPES, Refused, attribute, known, operand, require
from np_cli.optimize.rewrite.rules import Phase, rule
from np_cli.optimize.rewrite.sizes import Shape, Size, fixed, product, quotient

_MOVES = (*RESHAPES, "Transpose")
_LONGEST_CHAIN = 6  # a longer one is shortened from its start, as the sweep passes along it


@dataclass(frozen=True)
class _AxisRun:
    """Part of an axis. Sorting runs by `place` gives the order in which the chain's input stores them."""

    place: tuple[int, ...]
    size: Size


@dataclass(frozen=True)
class _MovePlan:
    """Reshape to `shape`, transpose by `order`, and reshape to the result's shape."""

    shape: Shape
    order: Sequence[int]

    @property
    def transposed(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    def length(self, before: Shape, after: Shape) -> int:
        return (self.shape != before) + (list(self.order) != sorted(self.order)) + (self.transposed != after)


@rule("FuseConsecutiveReshapeTranspose", Phase.FUSE, *_MOVES)
def fuse_moves(g: Editor, node: ir.Node) -> ir.Value:
    """Replaces a chain of reshapes, squeezes and transposes with the shortest equal one."""
    chain = [node]
    while len(chain) < _LONGEST_CHAIN and (earlier := g.made_by(operand(chain[0]), _MOVES)):
        chain.insert(0, earlier)
    for start in range(len(chain) - 1):
        try:
            return _shorten(g, chain[start:])
        except Refused:
            g.discard()
    raise Refused("no shorter chain is equal")


def _shorten(g: Editor, chain: Sequence[ir.Node]) -> ir.Value:
    x, last = operand(chain[0]), chain[-1]
    freed = 1
    while freed < len(chain) and g.is_private(chain[-1 - freed].outputs[0]):
        freed += 1
    longest = max(freed - 1, 1)  # one node for one is still a gain: the nodes before it may lose their last reader

    if all(node.op_type == "Transpose" for node in chain):
        order = g.permutation(chain[0])
        for node in chain[1:]:
            order = [order[axis] for axis in g.permutation(node)]
        return g.transpose(x, order)
    if last.op_type == "Reshape" and all(node.op_type != "Transpose" for node in chain) and _copies_no_axis(g, last):
        same = g.facts(x).shape is not None and g.facts(x).shape == g.facts(last.outputs[0]).shape
        return x if same else g.copy(last, x, operand(last, 1))

    before, after = g.shape(x), g.shape(last.outputs[0])
    require(0 not in before, "the tensor is empty")
    reuses_target = last.op_type == "Reshape" and _copies_no_axis(g, last)
    for plan in sorted(_plans(before, _reordered(g, chain), after), key=lambda plan: plan.length(before, after)):
        ends_well = can_reshape(plan.transposed, after)
        if plan.length(before, after) <= longest and can_reshape(before, plan.shape) and (ends_well or reuses_target):
            moved = g.transpose(g.reshape(x, plan.shape), plan.order)
            return g.reshape(moved, after) if ends_well else g.copy(last, moved, operand(last, 1))
    raise Refused("no shorter chain is equal")


def _copies_no_axis(g: Editor, reshape: ir.Node) -> bool:
    """Whether a `Reshape`'s target means the same whatever its input's shape."""
    target = fixed(g.facts(operand(reshape, 1)).contents)
    return bool(attribute(reshape, "allowzero", 0)) or (target is not None and 0 not in target)


def _reordered(g: Editor, chain: Sequence[ir.Node]) -> list[_AxisRun]:
    """The input's runs, in the order in which the chain's output stores them."""
    runs = [_AxisRun((0,), product(g.shape(operand(chain[0]))))]
    for node in chain:
        if node.op_type == "Transpose":
            axes = _grouped(_joined(runs), g.shape(operand(node)))
            runs = [run for axis in g.permutation(node) for run in axes[axis]]
    return _joined(runs)


def _grouped(runs: Sequence[_AxisRun], shape: Shape) -> list[list[_AxisRun]]:
    """The runs that make each axis of a shape. One that straddles two axes is cut."""
    pending, axes = [run for run in reversed(runs) if run.size != 1], []
    for size in shape:
        axis, missing = [], size
        while missing != 1:
            require(pending, "the sizes do not match")
            run = pending.pop()
            if (left := quotient(missing, run.size)) is None:
                rest = known(quotient(run.size, missing), "the axes do not line up")
                pending.append(_AxisRun((*run.place, 1), rest))
                run, left = _AxisRun((*run.place, 0), missing), 1
            axis.append(run)
            missing = left
        axes.append(axis)
    require(not pending, "the sizes do not match")
    return axes


def _joined(runs: Sequence[_AxisRun]) -> list[_AxisRun]:
    """The same order in the fewest runs: those that were neighbours in the input, and still are, become one."""
    rank = {run: index for index, run in enumerate(sorted(runs, key=lambda run: run.place))}
    segments = [[run for _, run in group] for _, group in groupby(enumerate(runs), lambda x: rank[x[1]] - x[0])]
    return [_AxisRun((rank[segment[0]],), product(run.size for run in segment)) for segment in segments]


def _plans(before: Shape, runs: list[_AxisRun], after: Shape) -> Iterator[_MovePlan]:
    """Ways to do it: transposing into the output's axes, transposing the input's own, or with the fewest axes."""
    if len(runs) <= 1:
        yield _MovePlan(before, range(len(before)))
        return
    if axes := _one_run_each(runs, after):
        yield _plan(axes)
    if axes := _one_run_each(sorted(runs, key=lambda run: run.place), before):
        yield from _input_plans(axes, runs, before, after)
    yield _plan([[run] for run in runs])


def _one_run_each(runs: Sequence[_AxisRun], shape: Shape) -> list[list[_AxisRun]] | None:
    try:
        axes = _grouped(runs, shape)
    except Refused:
        return None
    return axes if all(len(axis) <= 1 for axis in axes) else None


def _plan(output_axes: Sequence[Sequence[_AxisRun]]) -> _MovePlan:
    """The transpose whose result has these axes, of one run or none each."""
    places = [axis[0].place if axis else (-1, index) for index, axis in enumerate(output_axes)]
    stored = sorted(range(len(places)), key=places.__getitem__)
    shape = tuple(product(run.size for run in output_axes[index]) for index in stored)
    return _MovePlan(shape, [stored.index(index) for index in range(len(places))])


def _input_plans(
    axes: Sequence[Sequence[_AxisRun]], runs: list[_AxisRun], before: Shape, after: Shape
) -> Iterator[_MovePlan]:
    position = {run.place[0]: index for index, run in enumerate(runs)}
    units = [index for index, axis in enumerate(axes) if not axis]
    order = sorted((i for i, axis in enumerate(axes) if axis), key=lambda i: (position[axes[i][0].place[0]], i))
    yield _MovePlan(before, units + order)
    if len(before) == len(after) and after.count(1) == len(units):  # perhaps no reshape is needed after it either
        yield _MovePlan(before, [(units if size == 1 else order).pop(0) for size in after])


@rule("FuseMultiBranchReshapeTranspose", Phase.FUSE, "Split")
def fuse_branch_moves(g: Editor, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Moves a reshape or transpose that every branch of a `Split` has in front of the split."""
    require(len(node.outputs) > 1, "there is one branch")
    moves = [g.only_reader(value, *_MOVES) for value in node.outputs]
    require(all(operand(move) is value for move, value in zip(moves, node.outputs, strict=True)), "it splits shapes")
    x, results = operand(node), [move.outputs[0] for move in moves]
    axis = g.axis(attribute(node, "axis", 0), x)
    if any(move.op_type == "Transpose" for move in moves):
        require(all(move.op_type == "Transpose" for move in moves), "the branches differ")
        order = g.permutation(moves[0])
        require(all(g.permutation(move) == order for move in moves), "the branches differ")
        moved = g.transpose(x, order)
        attributes: dict[str, Any] = {**node.attributes, "axis": order.index(axis)}
        parts: Sequence[ir.Value] = g.node("Split", moved, *node.inputs[1:], outputs=len(moves), **attributes).outputs
    else:
        shapes = [g.shape(result) for result in results]
        require(all(0 not in shape for shape in shapes), "a branch is empty")
        new_axis = _joining_axis(shapes, product(g.shape(x)[:axis]))
        sizes = known(fixed(shape[new_axis] for shape in shapes), "the branches' sizes are dynamic")
        whole = (*shapes[0][:new_axis], sum(sizes), *shapes[0][new_axis + 1 :])
        parts = g.split(g.reshape(x, whole), sizes, new_axis)
    return dict(zip(results, parts, strict=True))


def _joining_axis(shapes: Sequence[Shape], outer: Size) -> int:
    """An axis that has `outer` elements before it, and is the only one on which the shapes differ."""
    for axis in range(len(shapes[0])):
        others = [(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes]
        if product(shapes[0][:axis]) == outer and all(a == b for a, b in pairwise(others)):
            return axis
    raise Refused("the branches differ")
