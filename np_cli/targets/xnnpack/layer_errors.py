"""Each layer's error, emulated in PyTorch, since XNNPACK keeps its inner tensors to itself."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import fx

from np_cli.data.samples import Samples
from np_cli.models.program.flat import is_float32
from np_cli.progress import Progress
from np_cli.quantize.graph.layer_errors import TRACED_SAMPLES, LayerRow, record, rows_with, snrs_between
from np_cli.quantize.graph.listing import ModuleRow
from np_cli.quantize.graph.observe import Observer
from np_cli.targets.xnnpack.capture import Captured
from np_cli.targets.xnnpack.kernels import tap
from np_cli.targets.xnnpack.lower import QUANTIZE, STANDS_FOR
from np_cli.targets.xnnpack.quantizer import ProgramQuantizer


def with_errors(
    rows: Sequence[ModuleRow], quantizer: ProgramQuantizer, lowered: fx.Graph, samples: Samples, progress: Progress
) -> list[LayerRow]:
    """`lowered` is what the quantizer built."""
    surviving = {node.meta[STANDS_FOR]: node for node in lowered.nodes if STANDS_FOR in node.meta}
    weighted = [layer for layer in quantizer.layers if layer.weight and is_float32(layer.output)]
    taps = {layer: tap(layer, layer.output) for layer in weighted if layer.output.name in surviving}
    nodes = {each.tensor: surviving[each.tensor] for each in taps.values()}
    sessions = quantizer.source.session(quantizer.graph, nodes), _InFloat(quantizer.source, lowered, nodes)
    traced = samples.take(TRACED_SAMPLES)
    by_tap = snrs_between(*(record(Observer(each, traced, progress), list(taps.values())) for each in sessions))
    return rows_with(rows, {member.id: by_tap[each] for layer, each in taps.items() for member in layer.members})


class _InFloat:
    """Gives some nodes of a lowered graph in float, under the names that they have in the float graph."""

    def __init__(self, source: Captured, lowered: fx.Graph, nodes: Mapping[str, fx.Node]) -> None:
        self._nodes, self._session = nodes, source.session(lowered, {node.name for node in nodes.values()})

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        found = self._session.run(inputs)
        return {name: _expanded(node, found[node.name]) for name, node in self._nodes.items()}


def _expanded(node: fx.Node, values: np.ndarray) -> np.ndarray:
    if node.target is not QUANTIZE:
        return values
    scale, zero_point = node.args[1:3]
    return (values.astype(np.float32) - zero_point) * scale
