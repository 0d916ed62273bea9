"""Grouping layers into blocks, by what lies between a layer and those that feed it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from np_cli.quantize.graph.ffn.activations import ACTIVATIONS
from np_cli.quantize.graph.ffn.layers import Linear, MatMuls
from np_cli.quantize.graph.ffn.stream import ResidualAdd
from np_cli.quantize.graph.ffn.wiring import made_by, upstream

_ATTENDING = frozenset({"Attention", "Einsum", "GroupQueryAttention", "MultiHeadAttention"})
_NONLINEAR = ACTIVATIONS | {"Erf"}


class BlockType(StrEnum):
    MLP = "mlp"
    ATTENTION = "attention"
    TAIL = "tail"


@dataclass(frozen=True)
class Block:
    type: BlockType
    layers: tuple[Linear, ...]  # with or without a bias


def find_blocks(matmuls: MatMuls, joins: Sequence[ResidualAdd]) -> list[Block]:
    """Every layer is in exactly one block."""
    order = {layer: position for position, layer in enumerate(matmuls.layers)}
    by_output = {layer.output: layer for layer in matmuls.layers}
    ends = by_output.keys() | {join.output for join in joins}
    mixing = {node.outputs[0] for node in matmuls.at_run_time}
    in_stream = {layer for join in joins for layer in join.layers}
    blocks, alone = [], set[Linear]()
    for layer in matmuls.layers:
        between = upstream(layer.input.value, ends.__contains__)
        feeders = sorted({by_output[value] for value in between if value in by_output} & alone, key=order.__getitem__)
        operators = set(map(made_by, between))
        if feeders and (mixing.intersection(between) or operators & _ATTENDING):
            kind = BlockType.ATTENTION
        elif feeders and (operators & _NONLINEAR or any(feeder.activation for feeder in feeders)):
            is_head = joins and layer not in in_stream and layer.shape[1] != feeders[0].shape[0]
            kind = BlockType.TAIL if is_head else BlockType.MLP
        else:
            alone.add(layer)
            continue
        alone.difference_update(feeders)
        blocks.append(Block(kind, (*feeders, layer)))
    blocks += [Block(BlockType.TAIL, (layer,)) for layer in alone]
    return sorted(blocks, key=lambda block: order[block.layers[0]])
