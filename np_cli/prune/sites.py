"""The places in a graph where work can be removed, by each method."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from np_cli.errors import SettingError
from np_cli.models.onnx.layers import ALREADY_QUANTIZED
from np_cli.prune.blocks import Block
from np_cli.prune.channels import find_channels
from np_cli.prune.graph import FloatGraph
from np_cli.prune.heads import find_heads
from np_cli.prune.low_rank import Factorable, find_factorable
from np_cli.prune.neurons import find_neurons
from np_cli.prune.settings import Method
from np_cli.prune.tokens import MergePoint, Stream, find_stream

_REMOVE = "Remove the step."

Site = Block | Factorable | MergePoint
Plan = Mapping[Site, int]
"""How many units each block keeps, each layer's rank, and how many tokens are wanted after each merge point."""


@dataclass(frozen=True)
class Sites:
    blocks: list[Block]
    factorable: list[Factorable]
    stream: Stream | None

    @property
    def points(self) -> list[MergePoint]:
        return self.stream.points if self.stream else []

    def __bool__(self) -> bool:
        return bool(self.blocks or self.factorable or self.stream)


def find_sites(graph: FloatGraph, methods: Collection[Method]) -> Sites:
    if not (sites := _sites(graph, methods)):
        raise _nothing_to_prune(graph, methods)
    return sites


def _sites(graph: FloatGraph, methods: Collection[Method]) -> Sites:
    heads = find_heads(graph)
    blocks = _apart([*heads, *find_neurons(graph), *find_channels(graph)])
    by_reader = {block.reader: block for block in blocks if block.method in methods and block.count > block.step}
    return Sites(
        [by_reader[layer] for layer in graph.weighted if layer in by_reader],
        find_factorable(graph, by_reader) if Method.LOW_RANK in methods else [],
        find_stream(graph, [block for block in heads if block in blocks]) if Method.TOKENS in methods else None,
    )


def _apart(blocks: Sequence[Block]) -> list[Block]:
    """Those that narrow neither a residual stream nor a tensor that an earlier one does."""
    taken, apart = {block.join.outputs[0] for block in blocks if block.join}, []
    for block in blocks:
        if taken.isdisjoint(block.shrunk):
            taken.update(block.shrunk)
            apart.append(block)
    return apart


def _nothing_to_prune(graph: FloatGraph, methods: Collection[Method]) -> SettingError:
    if off := [method for method in Method if method not in methods and _sites(graph, [method])]:
        fix = f"Switch on {' or '.join(f'`{method}`' for method in off)} under `methods`."
        return SettingError("The methods that are switched on find nothing to prune.", fix, key=("methods",))
    if any(layer.obstacle == ALREADY_QUANTIZED for layer in graph.layers):
        reason, fix = "its weights are quantized already", "Give np the float model, and quantize it after this step."
    elif not graph.weighted:
        reason, fix = "it has no linear layer or convolution with float32 weights outside If and Loop", _REMOVE
    else:
        reason = "no layer feeds only another, no attention has several heads, and no layer is wide enough to factor"
        fix = _REMOVE
    return SettingError(f"Nothing in this model can be pruned: {reason}.", fix)
