"""A block: a layer whose inputs can be removed in units, together with the work that computes them.

The units are followed upstream from that layer, through any operator that treats them apart, to the weights that give
them. Where they cannot be followed further, as into a bias that all layers share, a Gather picks the kept ones.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx import modules
from np_cli.models.onnx.constants import float_constant
from np_cli.models.onnx.layers import OnnxLayer, only_reader
from np_cli.models.onnx.splice import integers
from np_cli.models.operators import Operator
from np_cli.optimize.rewrite.nodes import Refused, attribute, known, operand, operands, operator, require
from np_cli.optimize.rewrite.reader import GraphReader
from np_cli.optimize.rewrite.sizes import fixed, product
from np_cli.prune.axes import is_reshape, source_axes
from np_cli.prune.graph import Draft, FloatGraph
from np_cli.prune.settings import Method
from np_cli.quantize.graph.ffn.wiring import Edge, data_uses

_NO_UNIT = -1  # a position that always stays


@dataclass(frozen=True)
class Units:
    """The unit that each position along one axis belongs to."""

    axis: int
    of: tuple[int, ...]

    def staying(self, kept: np.ndarray) -> np.ndarray:
        return np.isin(self.of, [_NO_UNIT, *kept])

    @property
    def share(self) -> float:
        """Of the positions, those that belong to a unit."""
        return 1 - self.of.count(_NO_UNIT) / len(self.of)


@dataclass(frozen=True, eq=False)
class Block:
    method: Method
    reader: OnnxLayer
    count: int  # of units
    step: int  # the count that is kept is a multiple of it
    shrunk: Mapping[ir.Value, Units] = field(repr=False)
    picked: Mapping[Edge, Units] = field(repr=False)  # weights, and the tensors that stay whole
    join: ir.Node | None  # the residual Add that takes the reader's result

    @property
    def nodes(self) -> list[ir.Node]:
        return list(dict.fromkeys(node for value in self.shrunk if (node := value.producer())))

    @property
    def inputs_by_unit(self) -> np.ndarray:
        """[units, inputs of each], as columns of `reader.rows()`."""
        of = self.shrunk[self.reader.inputs[0]].of
        return np.argsort(np.tile(of, self.reader.fan_in // len(of)), kind="stable").reshape(self.count, -1)


def find_block(graph: FloatGraph, method: Method, reader: OnnxLayer, size: int, step: int) -> Block | None:
    """The block of a layer whose input channels come in units of `size`, if removing those saves work upstream."""
    g, x = graph.reader, reader.inputs[0]
    shape = g.facts(x).shape
    if not shape or attribute(reader.head, "transA", 0) or not isinstance(width := shape[reader.channel_axis], int):
        return None
    wanted = {Edge(reader.head, 0): Units(reader.channel_axis % len(shape), tuple(np.arange(width) // size))}
    shrunk: dict[ir.Value, Units] = {}
    for node in reversed(graph.nodes[: graph.nodes.index(reader.head)]):
        given = {value: units for value in node.outputs if (units := _agreed(value, wanted))}
        try:
            found = _through(g, node, given) if given else None
        except Refused:
            continue
        if found is not None:
            shrunk |= given
            wanted |= {Edge(node, index): units for index, units in found.items()}
    picked = {edge: units for edge, units in wanted.items() if edge.value not in shrunk}
    heads = {layer.head for layer in graph.weighted if layer.groups == 1}
    if not any(edge.node in heads and edge.idx == 1 for edge in picked):
        return None
    return Block(method, reader, width // size, step, shrunk, picked, _residual_join(g, reader))


def kernel_step(channels: int) -> int:
    """Integer kernels take 16 or 64 channels at a time. A narrow layer gets finer steps, or it would have few."""
    return next((step for step in (64, 16, 4) if channels >= 4 * step * (4 if step == 64 else 1)), 1)


def narrow(draft: Draft, block: Block, kept: np.ndarray) -> None:
    """Removes the other units from all that comes before the reader."""
    for (node, index), units in block.picked.items():
        staying, value = units.staying(kept), draft.node(node).inputs[index]
        if (constant := float_constant(value)) is not None and constant.dtype is ir.DataType.FLOAT:
            draft.set_operand(node, index, constant.read().compress(staying, units.axis), "kept")
        else:
            picked = draft.before(node).op("Gather", value, np.flatnonzero(staying), axis=units.axis)
            draft.node(node).replace_input_with(index, picked)
    for node in block.nodes:
        sizes = {each: int(block.shrunk[each].staying(kept).sum()) for each in node.outputs if each in block.shrunk}
        _correct_sizes(draft, block, node, sizes, kept)
    draft.forget_shapes(block.shrunk)


def remove(draft: Draft, block: Block, mean: np.ndarray) -> None:
    """Puts the mean of the reader's result in its place. Rules that name its modules then reach the residual Add."""
    assert block.join is not None
    reader, join = block.reader, draft.node(block.join)
    shape = (-1, *[1] * (len(reader.weight_shape or ()) - 2))
    last = reader.nodes[0 if reader.operator is Operator.CONV else -1]
    draft.node(last).outputs[0].replace_all_uses_with(draft.before(last).constant(mean.reshape(shape), "mean"))
    gone = [node for node in _only_for(reader) if modules.members(node)]
    modules.set_members(join, [*modules.members(join), *modules.members_of(gone)])
    draft.forget_shapes(value for node in reader.nodes for after in node.successors() for value in after.outputs)


def _only_for(reader: OnnxLayer) -> list[ir.Node]:
    """The layer's nodes, and those that serve nothing else."""
    found = dict.fromkeys(reader.nodes)
    for node in reversed(list(reader.head.graph or ())):
        uses = [use.node for value in node.outputs for use in data_uses(value)]
        if uses and all(each in found for each in uses) and not any(each.is_graph_output() for each in node.outputs):
            found[node] = None
    return list(found)


def _agreed(value: ir.Value, wanted: Mapping[Edge, Units]) -> Units | None:
    """The units that all of a value's readers want, if they all want the same."""
    asked = {wanted.get(use) for use in data_uses(value)}
    return asked.pop() if len(asked) == 1 and not value.is_graph_output() else None


def _through(g: GraphReader, node: ir.Node, given: Mapping[ir.Value, Units]) -> dict[int, Units]:
    """The units in each operand, by its index."""
    units = next(iter(given.values()))
    if operator(node) == "Split" and units.axis == g.axis(attribute(node, "axis", 0), operand(node)):
        require(all(each.axis == units.axis for each in given.values()), "its parts differ")
        widths = known(fixed(g.shape(value)[units.axis] for value in node.outputs), "its parts are dynamic")
        parts = zip(node.outputs, widths, strict=True)
        return {0: Units(units.axis, sum((given[v].of if v in given else (_NO_UNIT,) * n for v, n in parts), ()))}
    read = [value for value in node.outputs if data_uses(value) or value.is_graph_output()]
    require(all(given.get(value) == units for value in read), "its outputs differ")
    if is_reshape(node):
        return {0: _before_reshape(g, node, units)}
    if operator(node) == "Conv":
        groups, is_depthwise = attribute(node, "group", 1), g.shape(operand(node, 1))[1] == 1
        require(units.axis == 1 and (groups == 1 or (is_depthwise and groups == len(units.of))), "it has groups")
        weights = {index: Units(0, units.of) for index in range(1, len(operands(node)))}
        return weights | ({0: units} if groups > 1 else {})
    return {index: Units(axis, units.of) for index, axis in source_axes(g, node, units.axis).items()}


def _before_reshape(g: GraphReader, node: ir.Node, units: Units) -> Units:
    """The units must again lie along one axis: heads pass from [..., heads * width] to [..., heads, width]."""
    before, after = g.shape(operand(node)), g.shape(node.outputs[0])
    starts = ((i, j) for j in range(units.axis, -1, -1) for i in range(len(before)))
    ends = ((i, j) for j in range(units.axis + 1, len(after) + 1) for i in range(len(before), 0, -1))
    first, start = known(next((p for p in starts if product(before[: p[0]]) == product(after[: p[1]])), None), "no")
    last, end = known(next((p for p in ends if product(before[p[0] :]) == product(after[p[1] :])), None), "no")
    old, new = (known(fixed(sizes), "a dynamic axis") for sizes in (before[first:last], after[start:end]))
    require(old and math.prod(old) == math.prod(new), "the axes do not correspond")
    spread = np.broadcast_to(np.reshape(units.of, [-1] + [1] * (end - units.axis - 1)), new).reshape(old)
    varying = [axis for axis in range(len(old)) if np.diff(spread, axis=axis).any()]
    require(len(varying) == 1, "a unit lies across several axes")
    return Units(first + varying[0], tuple(np.moveaxis(spread, varying[0], 0).reshape(old[varying[0]], -1)[:, 0]))


def _correct_sizes(draft: Draft, block: Block, node: ir.Node, sizes: Mapping[ir.Value, int], kept: np.ndarray) -> None:
    """In the operators that state a size."""
    result, copy = next(iter(sizes)), draft.node(node)
    axis, rank = block.shrunk[result].axis, len(result.shape or ())
    if is_reshape(node):
        draft.resize(node, axis, sizes[result], rank)
    elif node.op_type == "Split" and attribute(node, "axis", 0) % rank == axis:
        draft.set_operand(node, 1, integers(sizes.get(each) or (each.shape or [])[axis] for each in node.outputs))  # type: ignore[misc]
        copy.attributes.pop("num_outputs", None)
    elif node.op_type == "Conv" and attribute(node, "group", 1) > 1:
        copy.attributes["group"] = ir.AttrInt64("group", sizes[result])
    elif parts := modules.parts(copy):
        ends = np.cumsum([part.width for part in parts])[:-1]
        widths = (int(each.sum()) for each in np.split(block.shrunk[result].staying(kept), ends))
        modules.set_parts(copy, [part._replace(width=width) for part, width in zip(parts, widths, strict=True)])


def _residual_join(g: GraphReader, reader: OnnxLayer) -> ir.Node | None:
    """Perhaps after a constant gain, as in LayerScale."""
    value = reader.output
    while (node := only_reader(value)) and node.op_type == "Mul" and any(map(g.is_constant, node.inputs)):
        value = node.outputs[0]
    if node is None or operator(node) != "Add" or any(map(g.is_constant, node.inputs)):
        return None
    shapes = {g.facts(each).shape for each in (*operands(node), node.outputs[0])}
    return node if len(shapes) == 1 and None not in shapes else None
