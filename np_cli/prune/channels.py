"""The channels between two convolutions, as inside a ResNet's bottleneck. Those of a residual stream stay."""

from np_cli.models.operators import Operator
from np_cli.prune.blocks import Block, find_block, kernel_step
from np_cli.prune.graph import FloatGraph
from np_cli.prune.settings import Method

_MOST_INPUTS = 8192  # of one output; the Gram matrix grows with the square


def find_channels(graph: FloatGraph) -> list[Block]:
    found = (
        find_block(graph, Method.CHANNELS, layer, 1, kernel_step(layer.weight.shape[1]))
        for layer in graph.weighted
        if layer.weight and layer.operator is Operator.CONV and layer.groups == 1 and layer.fan_in <= _MOST_INPUTS
    )
    return list(filter(None, found))
