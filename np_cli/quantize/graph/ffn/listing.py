"""What `np ffn list` shows."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import onnx_ir as ir

from np_cli.errors import SettingError, nearest
from np_cli.models.onnx.files import load_graph
from np_cli.models.onnx.modules import label_modules, members
from np_cli.quantize.graph.ffn.blocks import BlockType, find_blocks
from np_cli.quantize.graph.ffn.layers import Linear, find_matmuls, node_names
from np_cli.quantize.graph.ffn.stream import find_joins
from np_cli.summaries.ffn_quantize import FfnBlockRow, FfnListing, FfnRow

T = TypeVar("T")


def describe_listing(listing: FfnListing) -> list[str]:
    blocks = Counter(block.type for block in listing.blocks)
    kinds = ", ".join(f"{blocks[kind]} {kind}" for kind in BlockType)
    lines = [
        f"FFNs: {len(listing.ffns)}, in blocks: {kinds}",
        f"Linear layers with no bias, which are not FFNs: {len(listing.without_bias)}",
        f"Matmuls of two activations, excluded: {listing.excluded_products}",
        f"Residual Adds: {len(listing.residual_adds)}",
    ]
    if listing.other_products:
        lines.append(f"Matmuls whose constant is not a 2-D weight: {listing.other_products}")
    return lines


def list_ffns(source: Path, layer_filter: str | None = None) -> FfnListing:
    model = load_graph(source)
    label_modules(model)
    matmuls = find_matmuls(model)
    joins = find_joins(model.graph, matmuls.layers)
    shown = filter_layers(matmuls.layers, layer_filter, "linear layer")
    wanted = {layer for layer in shown if layer.bias}
    blocks, block_of, counts = [], dict[Linear, str](), Counter[BlockType]()
    for block in find_blocks(matmuls, joins):
        name = f"{block.type}_{counts[block.type]}"
        counts[block.type] += 1
        if inside := [layer for layer in block.layers if layer in wanted]:
            blocks.append(FfnBlockRow(name, block.type, [layer.name for layer in inside]))
            block_of |= dict.fromkeys(inside, name)
    ffns = [
        FfnRow(
            layer.name,
            layer.head.name,
            next((member.id for member in members(layer.head)), None),
            layer.weight.parameter.source.name,
            layer.bias.parameter.source.name,
            layer.shape,
            layer.activation,
            layer.weight.parameter.precision,
            block_of[layer],
        )
        for layer in shown
        if layer.bias
    ]
    unbiased = [layer.name for layer in shown if not layer.bias]
    names = [join.name for join in joins]
    return FfnListing(ffns, blocks, unbiased, len(matmuls.at_run_time), len(matmuls.others), names)


def filter_layers(layers: Sequence[Linear], pattern: str | None, noun: str) -> list[Linear]:
    return matching({layer: layer.head for layer in layers}, pattern, "layer_filter", noun)


def matching(nodes: dict[T, ir.Node], pattern: str | None, key: str, noun: str) -> list[T]:
    """The items whose node, or whose node's module, has the pattern anywhere in its name."""
    if pattern is None:
        return list(nodes)
    names = {item: node_names(node) for item, node in nodes.items()}
    if found := [item for item in nodes if any(re.search(pattern, name) for name in names[item])]:
        return found
    known = [each[0] for each in names.values()]
    hint = f"The nearest names are {', '.join(nearest(pattern, known) or known[:3])}." if known else "There are none."
    raise SettingError(f"`{pattern}` matches no {noun}.", f"{hint} `np ffn list` shows them all.", key=(key,))
