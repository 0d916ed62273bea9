"""A graph cut into consecutive segments, so that a trial rebuilds one of them and reruns only what follows it."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from np_cli.data.samples import Tensors
from np_cli.models.onnx.blocks import with_bodies
from np_cli.models.onnx.layers import OnnxLayer, attention_after
from np_cli.models.session import Session

MOST_SEGMENTS = 16
FEWEST_LAYERS = 3


class Segments:
    def __init__(self, model: ir.Model, layers: Sequence[OnnxLayer]) -> None:
        self._model = model
        nodes = list(model.graph)
        self._place = {inner: index for index, node in enumerate(nodes) for inner in with_bodies(node)}
        # Each activation lives from the node that gives it to the last that reads it.
        self._lives: dict[ir.Value, tuple[int, int]] = {}
        given = [(-1, value) for value in model.graph.inputs if not value.is_initializer()]
        activations = {value for _, value in given}  # a segment computes for itself what comes from constants alone
        for index, node in enumerate(nodes):
            if any(value in activations for inner in with_bodies(node) for value in inner.inputs):
                activations.update(node.outputs)
            given += [(index, value) for value in node.outputs]
        for born, value in given:
            if value.is_graph_output():
                self._lives[value] = born, len(nodes)
            elif value.uses() and value in activations:
                self._lives[value] = born, max(self._place.get(use.node, born) for use in value.uses())
        self._cuts = [0, *self._choose_cuts(layers), len(nodes)]

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def index_of(self, layer: OnnxLayer) -> int:
        return next(index for index, (_, end) in enumerate(pairwise(self._cuts)) if self._place[layer.head] < end)

    def model(self, first: int, last: int) -> ir.Model:
        """The segments from `first` to `last`, as a model that shares the whole one's weights."""
        start, end = self._cuts[first], self._cuts[last + 1]
        inputs = [
            value for value in self._crossing(start) if any(start <= self._place[n] < end for n in value.consumers())
        ]
        outputs = [value for value in self._crossing(end) if self._lives[value][0] >= start]
        graph = ir.convenience.extract(self._model.graph, inputs, outputs)
        return ir.Model(graph, ir_version=self._model.ir_version, functions=list(self._model.functions.values()))

    def advance(self, tensors: Tensors, session: Session, last: int) -> dict[str, np.ndarray]:
        """Runs the model of some segments, and returns what is still needed after the last of them."""
        known = {**tensors, **session.run({spec.name: tensors[spec.name] for spec in session.inputs})}
        return {str(value.name): known[str(value.name)] for value in self._crossing(self._cuts[last + 1])}

    def _crossing(self, cut: int) -> list[ir.Value]:
        return [value for value, (born, dies) in self._lives.items() if born < cut <= dies]

    def _choose_cuts(self, layers: Sequence[OnnxLayer]) -> list[int]:
        weighted = [layer for layer in layers if layer.weight]
        inside: set[int] = set()  # a cut here would part nodes that become one kernel
        for layer in layers:
            places = [self._place[node] for node in (*layer.nodes, *attention_after(layer))]
            inside.update(range(min(places) + 1, max(places) + 1))
        step = max(FEWEST_LAYERS, -(-len(weighted) // MOST_SEGMENTS))
        heads = [self._place[layer.head] for layer in weighted]
        cuts = set(heads[step::step]) - inside - set(heads[:1])
        return sorted(cut for cut in cuts if all(map(_can_cross, self._crossing(cut))))


def _can_cross(value: ir.Value) -> bool:
    """Whether numpy can carry it from one session to the next."""
    return isinstance(value.type, ir.TensorType) and value.type.dtype.numpy().kind in "biuf"
