"""Attention heads: the groups of a linear layer's inputs that a reshape joins after a softmax has mixed them."""

from np_cli.models.onnx.layers import OnnxLayer
from np_cli.models.operators import Operator
from np_cli.optimize.rewrite.nodes import operand
from np_cli.prune.axes import is_reshape
from np_cli.prune.blocks import Block, find_block
from np_cli.prune.graph import FloatGraph
from np_cli.prune.settings import Method


def find_heads(graph: FloatGraph) -> list[Block]:
    found = (
        find_block(graph, Method.HEADS, layer, width, step=1)
        for layer in graph.weighted
        if layer.operator is Operator.LINEAR and (width := _head_width(graph, layer))
    )
    return [block for block in found if block and any(node.op_type == "Softmax" for node in block.nodes)]


def _head_width(graph: FloatGraph, layer: OnnxLayer) -> int | None:
    value = layer.inputs[0]
    while (node := value.producer()) and is_reshape(node):
        width = (graph.reader.facts(value := operand(node)).shape or (None,))[-1]
        if isinstance(width, int) and width < layer.fan_in and layer.fan_in % width == 0:
            return width
    return None
