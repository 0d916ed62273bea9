"""Cross-layer equalization of a program's convolutions."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import fx

from np_cli.models.operators import Operator
from np_cli.models.program.flat import add_constant, set_weights
from np_cli.models.program.running import operator
from np_cli.quantize.graph.equalize import by_output_channel, convolutions_after
from np_cli.targets.xnnpack.layers import ProgramLayer


def equalizable(convolutions: Sequence[ProgramLayer]) -> Mapping[ProgramLayer, Sequence[ProgramLayer]]:
    by_head = {each.head: each for each in convolutions if each.operator is Operator.CONV and not each.shares_weight}
    unclipped = (layer for layer in by_head.values() if all(operator(node) == "relu" for node in layer.nodes[1:]))
    readers = {
        layer: convolutions_after(layer.output, by_head, lambda node: node.users, _is_max_pool) for layer in unclipped
    }
    return {layer: found for layer, found in readers.items() if found}


def rescale(layer: ProgramLayer, factors: np.ndarray, readers: Sequence[ProgramLayer]) -> None:
    _replace(layer, layer.rows() / factors[:, None], layer.bias_values(len(factors)) / factors)
    for reader in readers:
        rows, by_row = reader.rows(), by_output_channel(factors, reader)
        _replace(reader, rows * np.tile(by_row, rows.shape[1] // by_row.shape[1]), reader.bias_values(len(rows)))


def _is_max_pool(node: fx.Node) -> bool:
    return operator(node) in ("max_pool1d", "max_pool2d")


def _replace(layer: ProgramLayer, rows: np.ndarray, bias: np.ndarray) -> None:
    """With new constants, as the old may be shared."""
    graph = layer.head.graph
    with graph.inserting_before(layer.head):
        arrays = (np.array(each, np.float32, order="C") for each in (layer.as_weight(rows), bias))
        set_weights(layer.head, *(add_constant(graph, torch.from_numpy(array)) for array in arrays))
