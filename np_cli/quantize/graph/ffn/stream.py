"""Finding the residual stream from the wiring alone: each Add that joins a tensor to what layers made of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from np_cli.quantize.graph.ffn.layers import Linear, node_names
from np_cli.quantize.graph.ffn.parameters import parameter
from np_cli.quantize.graph.ffn.wiring import VIEWS, Edge, made_by, readers, source, upstream

# With the first operators of a norm that is written out as a formula.
_NORMALIZING = frozenset({
    "BatchNormalization", "Div", "GroupNormalization", "InstanceNormalization", "LayerNormalization", "Mul", "Pow",
    "ReduceL2", "ReduceMean", "RMSNormalization", "SimplifiedLayerNormalization", "Sub",
})  # fmt: skip


@dataclass(eq=False)
class ResidualAdd:
    """One Add of the stream."""

    node: ir.Node
    skip: list[Edge]  # the stream's way in, from this Add back through any reshapes
    update: Edge  # the layers' way in
    layers: list[Linear]
    first: "ResidualAdd | None" = None  # where its stream begins, if not here
    carrying: list[Edge] = field(default_factory=list)  # the edges that take the stream on
    normalizing: list[Edge] = field(default_factory=list)  # those into the next norm

    @property
    def name(self) -> str:
        return node_names(self.node)[0]

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]


def find_joins(graph: ir.Graph, layers: Sequence[Linear]) -> list[ResidualAdd]:
    by_matmul = {layer.head.outputs[0]: layer for layer in layers}
    joins: dict[ir.Value, ResidualAdd] = {}
    for node in graph:
        if node.op_type != "Add" or any(parameter(value) for value in node.inputs):
            continue
        if (join := _join(node, 0, joins, by_matmul) or _join(node, 1, joins, by_matmul)) is None:
            continue
        # After a post-norm block, it is the norm's output that carries the stream.
        behind = upstream(join.skip[-1].value, lambda value: value in joins or value in by_matmul)
        if previous := next((joins[value] for value in behind if value in joins), None):
            join.first = previous.first or previous
            previous.carrying += join.skip
        joins[join.output] = join

    for join in joins.values():
        for edge in readers(join.output):
            if edge not in join.carrying:
                into_layers = edge.node.op_type in _NORMALIZING or edge.node.outputs[0] in by_matmul
                (join.normalizing if into_layers else join.carrying).append(edge)
    return list(joins.values())


def _join(
    node: ir.Node, index: int, joins: Mapping[ir.Value, ResidualAdd], by_matmul: Mapping[ir.Value, Linear]
) -> ResidualAdd | None:
    skip = [Edge(node, index)]
    while made_by(value := source(skip[-1].value)) in VIEWS:
        skip.append(Edge(value.producer(), 0))  # type: ignore[arg-type]
    forks = {source(edge.value) for edge in skip}
    if value in joins:  # attention and MLP side by side: x + attention(x) + mlp(x)
        forks |= {source(edge.value) for edge in joins[value].skip}
    update = Edge(node, 1 - index)
    # Stopping at earlier joins keeps out an attention mask, which every later layer depends on.
    branch = upstream(update.value, lambda value: value in forks or value in joins)
    layers = [by_matmul[value] for value in branch if value in by_matmul and value not in forks]
    return ResidualAdd(node, skip, update, layers) if layers and forks.intersection(branch) else None
