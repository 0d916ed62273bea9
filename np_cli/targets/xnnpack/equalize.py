"""Smoothing between a program's convolutions, at no cost: ReLU and max pooling commute with a positive factor."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import torch
from torch import fx

from np_cli.data.samples import Samples
from np_cli.formats.ranges import ChannelStatistics
from np_cli.models.program.flat import add_constant, set_weights
from np_cli.models.program.running import operator
from np_cli.models.session import Runnable
from np_cli.progress import Progress
from np_cli.quantize.graph.equalize import SAMPLES, channel_factors
from np_cli.quantize.graph.observe import Observer
from np_cli.targets.xnnpack.kernels import tap
from np_cli.targets.xnnpack.layers import Layer


def equalize_convolutions(
    open_tapped: Callable[[Collection[str]], Runnable],
    convolutions: Sequence[Layer],
    samples: Samples,
    progress: Progress,
) -> None:
    """Changes the layers' graph."""
    by_head = {layer.head: layer for layer in convolutions}
    readers = {layer: found for layer in convolutions if (found := _readers(layer, by_head))}
    if not readers:
        return
    statistics = {tap(layer, layer.output): ChannelStatistics() for layer in readers}
    observer = Observer(open_tapped({each.tensor for each in statistics}), samples.take(SAMPLES), progress)
    observer.run({each: [seen] for each, seen in statistics.items()}, "Measuring channels")
    for layer, seen in zip(readers, statistics.values(), strict=True):
        if (factors := channel_factors(seen)) is None:
            continue
        _replace(layer, layer.rows() / factors[:, None], layer.bias_values(len(factors)) / factors)
        for reader in readers[layer]:
            rows = reader.rows()
            by_row = factors.reshape(reader.groups, -1).repeat(len(rows) // reader.groups, axis=0)
            _replace(reader, rows * np.tile(by_row, rows.shape[1] // by_row.shape[1]), reader.bias_values(len(rows)))


def _readers(layer: Layer, convolutions: Mapping[fx.Node, Layer]) -> list[Layer]:
    """The convolutions that read a layer's output, if nothing else does."""
    if any(operator(node) != "relu" for node in layer.nodes[1:]):
        return []
    found, waiting = [], [layer.output]
    while waiting:
        for node in waiting.pop().users:
            if node in convolutions:
                found.append(convolutions[node])
            elif operator(node) in ("max_pool1d", "max_pool2d"):
                waiting.append(node)
            else:
                return []
    return found


def _replace(layer: Layer, rows: np.ndarray, bias: np.ndarray) -> None:
    """With new constants, as the old may be shared."""
    graph = layer.head.graph
    with graph.inserting_before(layer.head):
        arrays = (np.array(each, np.float32, order="C") for each in (layer.as_weight(rows), bias))
        set_weights(layer.head, *(add_constant(graph, torch.from_numpy(array)) for array in arrays))
