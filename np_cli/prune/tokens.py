"""Token merging (Bolya and others, 2023), in a transformer that always has the same number of tokens.

After an attention block, alternate tokens are matched by the cosine of their mean keys, and the closest pairs are
averaged. Later attention counts a token as often as it stands for. Whatever reads more than the class token gets each
merged token back in all its places.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx.ranking import ORDERS_NO_OUTPUT
from np_cli.models.onnx.splice import Splice, integers
from np_cli.optimize.rewrite.nodes import Refused, known, operand, operands, require
from np_cli.optimize.rewrite.reader import GraphReader
from np_cli.optimize.rewrite.sizes import fixed, product
from np_cli.prune.axes import is_reshape, source_axes
from np_cli.prune.blocks import Block
from np_cli.prune.graph import Draft, FloatGraph
from np_cli.prune.settings import Method
from np_cli.quantize.graph.ffn.wiring import Edge

_MOST_PROTECTED = 8  # leading tokens that a head may read, such as class and distillation tokens
_FEWEST_TOKENS = 8
_SHRINK = 7 / 8  # from one count on offer to the next


@dataclass(frozen=True, eq=False)
class MergePoint:
    attention: Block
    tokens: ir.Value  # [batch, tokens, channels], after the residual Add
    keys: ir.Value  # [batch, heads, width, tokens]

    method = Method.TOKENS


@dataclass(frozen=True)
class Carried:
    """A tensor's token axes, and the last merge point before it."""

    axes: tuple[int, ...]
    point: MergePoint


@dataclass
class Stream:
    """The part of a graph in which tokens may be fewer."""

    count: int
    protected: int = 0
    points: list[MergePoint] = field(default_factory=list)
    carried: dict[ir.Value, Carried] = field(default_factory=dict)
    softmaxes: list[ir.Node] = field(default_factory=list)
    exits: dict[ir.Value, list[Edge]] = field(default_factory=dict)  # where all tokens are needed again

    def counts(self) -> list[int]:
        """The numbers of tokens on offer, from all of them down."""
        counts = [self.count]
        while (fewer := int(counts[-1] * _SHRINK)) >= _FEWEST_TOKENS + self.protected:
            counts.append(fewer)
        return counts

    def reached(self, wanted: Mapping[MergePoint, int]) -> dict[MergePoint, int]:
        """The count after each point, since one point merges half of the tokens at most."""
        count, reached = self.count, {}
        for point in self.points:
            fewest = count - (count - self.protected) // 2
            reached[point] = count = max(min(wanted.get(point, count), count), fewest)
        return reached


def find_stream(graph: FloatGraph, attentions: Sequence[Block]) -> Stream | None:
    points = {point.tokens: point for block in attentions if (point := _merge_point(graph.reader, block))}
    if not points:
        return None
    try:
        stream = _follow(graph, points)
    except Refused:
        return None
    if not stream.exits:  # after the last attention only the class token is computed
        stream.points.pop()
    return stream if stream.points and len(stream.counts()) > 1 else None


def merging_errors(stream: Stream, tokens: np.ndarray, keys: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """To first order, the squared error that one sample has from being merged down to each of the counts."""
    effects = gradients @ tokens.T  # of each token's value, if it stood in each token's place
    features, groups = keys.mean(axis=0).T, np.eye(stream.count, dtype=np.float32)
    errors, first = [0.0], stream.protected
    for count in stream.counts()[1:]:
        units = features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-30)
        similarity = units[first::2] @ units[first + 1 :: 2].T
        closest = np.argsort(-similarity.max(axis=1))[: len(groups) - count]
        going, partners = first + 2 * closest, first + 1 + 2 * similarity.argmax(axis=1)[closest]
        for each in (features, groups):
            np.add.at(each, partners, each[going])
        features, groups = np.delete(features, going, axis=0), np.delete(groups, going, axis=0)
        own = groups[groups.argmax(axis=0)]
        errors.append(float(np.square((effects * own).sum(axis=1) / own.sum(axis=1) - effects.diagonal()).sum()))
    return np.maximum.accumulate(errors)


def merge(draft: Draft, stream: Stream, counts: Mapping[MergePoint, int]) -> None:
    """`counts` are those that `Stream.reached` gave."""
    count, states, state = stream.count, dict[MergePoint, _Merged](), None
    exits = {value: [Edge(draft.node(node), at) for node, at in edges] for value, edges in stream.exits.items()}
    current = {value: draft.value(value) for value in stream.carried}
    for point in stream.points:
        if counts[point] < count:
            tokens, readers = current[point.tokens], list(current[point.tokens].uses())
            splice = draft.splicer.before(readers[0].node, f"{point.attention.reader.name}/merge").apart()
            merged, state = _merge(splice, tokens, draft.value(point.keys), state, count, counts[point], stream)
            for node, index in readers:
                node.replace_input_with(index, merged)
            current[point.tokens], count = merged, counts[point]
        if state:
            states[point] = state
    for value, carried in stream.carried.items():
        if state := states.get(carried.point if carried.point in counts else stream.points[-1]):
            _follow_merge(draft, stream, value, state, current[value], exits.get(value))


@dataclass(frozen=True)
class _Merged:
    count: int
    sizes: ir.Value  # [batch, tokens]: how many each stands for
    bias: ir.Value  # [batch, 1, 1, tokens]: their logarithms
    places: ir.Value  # [batch, all tokens]: where each has gone


def _merge(
    s: Splice, tokens: ir.Value, keys: ir.Value, before: _Merged | None, count: int, wanted: int, stream: Stream
) -> tuple[ir.Value, _Merged]:
    first, going_count, last = stream.protected, count - wanted, integers([-1])
    evens, odds = np.arange(first, count, 2), np.arange(first + 1, count, 2)
    features = s.op("LpNormalization", s.op("ReduceSum", keys, integers([1]), keepdims=0), axis=1)
    queries = s.op("Transpose", s.op("Gather", features, evens, axis=2), perm=[0, 2, 1])
    similarity = s.op("MatMul", queries, s.op("Gather", features, odds, axis=2))
    partners = s.op("ArgMax", similarity, axis=2)
    closeness = s.op("Squeeze", s.op("GatherElements", similarity, partners, axis=2), last)
    ranking = s.node("TopK", [closeness, integers([len(evens)])], outputs=2)
    ranking.metadata_props[ORDERS_NO_OUTPUT] = "true"
    closest, others = s.node(
        "Split", [ranking.outputs[1], integers([going_count, wanted - first - len(odds)])], 2, axis=1
    ).outputs

    def for_each_sample(row: np.ndarray) -> ir.Value:
        batch = s.op("Gather", s.op("Shape", tokens), integers([0]))
        return s.op("Expand", row[None], s.op("Concat", batch, integers([len(row)]), axis=0))

    def rows(x: ir.Value, indices: ir.Value) -> ir.Value:
        return s.op("GatherND", x, s.op("Unsqueeze", indices, last), batch_dims=1)

    # The protected tokens and the partners come first, and then the tokens that found no partner close enough.
    going = s.op("Gather", evens, closest)
    staying = s.op("Concat", for_each_sample(np.r_[:first, odds]), s.op("Gather", evens, others), axis=1)
    targets = s.op("Add", s.op("GatherElements", s.op("Squeeze", partners, last), closest, axis=1), np.int64(first))
    sizes = before.sizes if before else for_each_sample(np.ones(count, np.float32))
    own = s.op("Unsqueeze", s.op("GatherElements", sizes, staying, axis=1), last)
    joins = s.op("Equal", s.op("Unsqueeze", targets, integers([1])), np.arange(wanted)[:, None])
    added = s.op(
        "Mul",
        s.op("Cast", joins, to=ir.DataType.FLOAT),
        s.op("Unsqueeze", s.op("GatherElements", sizes, going, axis=1), integers([1])),
    )
    total = s.op("Add", own, s.op("ReduceSum", added, last))
    stayed = s.op("Mul", rows(tokens, staying), s.op("Div", own, total))
    merged = s.op("Add", stayed, s.op("MatMul", s.op("Div", added, total), rows(tokens, going)))

    old, new = (
        s.op("Concat", staying, going, axis=1),
        s.op("Concat", for_each_sample(np.arange(wanted)), targets, axis=1),
    )
    places = s.op("ScatterElements", old, old, new, axis=1)
    places = s.op("GatherElements", places, before.places, axis=1) if before else places
    sizes = s.op("Squeeze", total, last)
    return merged, _Merged(wanted, sizes, s.op("Unsqueeze", s.op("Log", sizes), integers([1, 2])), places)


def _follow_merge(
    draft: Draft, stream: Stream, original: ir.Value, state: _Merged, value: ir.Value, exits: Sequence[Edge] | None
) -> None:
    """Adapts the operator that gives one tensor of merged tokens, and its readers outside the stream."""
    node = known(original.producer(), "it is computed")
    draft.forget_shapes([original])
    for axis in stream.carried[original].axes if is_reshape(node) else ():
        draft.resize(node, axis, state.count, len(original.shape or ()))
    if node in stream.softmaxes:
        softmax = draft.node(node)
        softmax.replace_input_with(0, draft.before(node).op("Add", softmax.inputs[0], state.bias))
    if exits is not None:
        s = draft.before(node)
        whole = s.op("GatherND", value, s.op("Unsqueeze", state.places, integers([-1])), batch_dims=1)
        for reader, index in exits:
            reader.replace_input_with(index, whole)
        if (output := draft.value(original)).is_graph_output():
            output.name, whole.name = whole.name, output.name
            whole.type, whole.shape, output.shape = output.type, output.shape, None
            draft.model.graph.outputs[:] = [whole if each is output else each for each in draft.model.graph.outputs]


def _merge_point(g: GraphReader, block: Block) -> MergePoint | None:
    scores = [node for node in block.nodes if node.op_type == "MatMul" and not g.is_constant(node.inputs[1])]
    if block.join is None or len(scores) != 2 or block.join.outputs[0].is_graph_output():
        return None
    tokens, keys = block.join.outputs[0], operand(scores[-1], 1)  # the nodes run backward
    stream, heads = g.shape(tokens), g.shape(keys)
    fits = len(stream) == 3 and len(heads) == 4 and isinstance(stream[1], int) and stream[:2] == (heads[0], heads[3])
    return MergePoint(block, tokens, keys) if fits and keys in block.shrunk and block.shrunk[keys].axis == 1 else None


def _follow(graph: FloatGraph, points: Mapping[ir.Value, MergePoint]) -> Stream:
    """Raises Refused if some layer after the first point needs the tokens in their places."""
    g, first = graph.reader, next(iter(points))
    stream = Stream(known(fixed(g.shape(first)[1:2]), "the tokens vary")[0])
    for node in graph.nodes:
        carried = {at: stream.carried[value] for at, value in enumerate(node.inputs) if value in stream.carried}
        if carried and node.op_type != "Shape":
            try:
                stream.carried |= dict.fromkeys(node.outputs, _through(g, node, carried, stream))
            except Refused:
                _leave(g, node, carried, stream)
        for point in (points[value] for value in node.outputs if value in points):
            require(point.tokens is first or point.tokens in stream.carried, "a later block is outside the stream")
            stream.carried[point.tokens] = Carried((1,), point)
            stream.points.append(point)
    for value in (value for value in graph.model.graph.outputs if value in stream.carried):
        stream.exits.setdefault(value, [])
    require(all(stream.carried[value].axes == (1,) for value in stream.exits), "the tokens cannot be put back")
    require(all(use.node.graph is graph.model.graph for each in stream.carried for use in each.uses()), "a body")
    return stream


def _through(g: GraphReader, node: ir.Node, carried: Mapping[int, Carried], stream: Stream) -> Carried:
    require(len({each.point for each in carried.values()}) == 1, "it joins two depths")
    result, point = node.outputs[0], next(iter(carried.values())).point
    waiting = {(index, axis) for index, each in carried.items() for axis in each.axes}
    if is_reshape(node):
        before, after = g.shape(operand(node)), g.shape(result)
        alike = {(product(after[:axis]), size): axis for axis, size in enumerate(after)}
        moved = (alike.get((product(before[:axis]), stream.count)) for axis in carried[0].axes)
        return Carried(tuple(known(axis, "it regroups the tokens") for axis in moved), point)
    if node.op_type == "Softmax" and waiting == {(0, 2), (0, 3)} and node.attributes.get_int("axis", -1) in (-1, 3):
        stream.softmaxes.append(node)
        return carried[0]
    if node.op_type == "MatMul" and {(0, 3), (1, 2)} <= waiting and g.rank(result) == 4:
        waiting -= {(0, 3), (1, 2)}  # attention's sum over the values
    axes: list[int] = []
    for axis in (axis for axis, size in enumerate(g.shape(result)) if size == stream.count):
        try:
            sources = set(source_axes(g, node, axis).items())
        except Refused:
            continue
        if sources & waiting:
            require(sources <= waiting, "another operand depends on a token's place")
            waiting, axes = waiting - sources, [*axes, axis]
    require(not waiting and all(g.rank(each) == g.rank(result) for each in node.outputs), "it mixes the tokens")
    return Carried(tuple(axes), point)


def _leave(g: GraphReader, node: ir.Node, carried: Mapping[int, Carried], stream: Stream) -> None:
    """A node that reads only leading tokens gets them unmerged. Any other gets all the tokens back."""
    if node.op_type == "Slice" and carried[0].axes == (1,) and (cut := fixed(g.cuts(node).get(1))):
        start, end, step = cut
        if 0 <= start < end <= _MOST_PROTECTED and step == 1:
            stream.protected = max(stream.protected, end)
            return
    for index in carried:
        stream.exits.setdefault(operands(node)[index], []).append(Edge(node, index))
