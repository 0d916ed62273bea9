"""The neurons of an FFN, plain or gated: the inputs of one linear layer that are the outputs of others."""

from np_cli.models.operators import Operator
from np_cli.prune.blocks import Block, find_block, kernel_step
from np_cli.prune.graph import FloatGraph
from np_cli.prune.settings import Method


def find_neurons(graph: FloatGraph) -> list[Block]:
    linear = (layer for layer in graph.weighted if layer.operator is Operator.LINEAR)
    return [block for each in linear if (block := find_block(graph, Method.NEURONS, each, 1, kernel_step(each.fan_in)))]
