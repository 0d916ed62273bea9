"""Smoothing between convolutions. ReLU and max pooling commute with a positive factor, so one layer can divide an
output channel by it and the next multiply it back, at no cost and with the same float result."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from np_cli.data.samples import Samples
from np_cli.formats.ranges import ChannelStatistics
from np_cli.models.onnx.constants import stored
from np_cli.models.onnx.layers import Layer
from np_cli.models.onnx.splice import Splicer
from np_cli.progress import Progress
from np_cli.quantize.graph.observe import Tap, observing

SAMPLES = 16
STRENGTH = 0.6  # at 1, all the unevenness would move into the next layer's weights


def equalize_convolutions(
    model: ir.Model, convolutions: Sequence[Layer], samples: Samples, device: str, progress: Progress
) -> None:
    """Changes the weights in place, so the layers must be found again."""
    by_head = {layer.head: layer for layer in convolutions}
    readers = {layer: found for layer in convolutions if (found := _readers(layer, by_head))}
    if not readers:
        return
    statistics = {Tap(str(layer.output.name), 1): ChannelStatistics() for layer in readers}
    with observing(model, list(statistics), samples.take(SAMPLES), device, progress) as observer:
        observer.run({tap: [seen] for tap, seen in statistics.items()}, "Measuring channels")
    splicer = Splicer(model)
    for layer, seen in zip(readers, statistics.values(), strict=True):
        if (factors := channel_factors(seen)) is None:
            continue
        _scale(splicer, layer, 1, 1 / factors[:, None])
        _scale(splicer, layer, 2, 1 / factors)
        for reader in readers[layer]:
            assert reader.weight is not None
            groups = reader.head.attributes.get_int("group", 1)
            _scale(splicer, reader, 1, factors.reshape(groups, -1).repeat(reader.weight.shape[0] // groups, axis=0))


def channel_factors(seen: ChannelStatistics) -> np.ndarray | None:
    if not seen.is_usable or not seen.second_reach.any():
        return None
    # The floor keeps a channel that calibration left nearly silent from being amplified into clipping.
    typical = np.median(seen.second_reach[seen.second_reach > 0])
    return np.maximum(seen.second_reach / typical, 0.5) ** STRENGTH


def _readers(layer: Layer, convolutions: dict[ir.Node, Layer]) -> list[Layer]:
    """The convolutions that read a layer's output, if nothing else does."""
    if layer.nodes[-1].op_type == "Clip":
        return []
    found, waiting = [], [layer.output]
    while waiting:
        if (value := waiting.pop()).is_graph_output():
            return []
        for node in value.consumers():
            if node in convolutions:
                found.append(convolutions[node])
            elif node.op_type == "MaxPool" and not node.domain:
                waiting.append(node.outputs[0])
            else:
                return []
    return found


def _scale(splicer: Splicer, layer: Layer, index: int, factors: np.ndarray) -> None:
    """Multiplies the weight or the bias along its first axes. It becomes a new constant, as the old may be shared."""
    constant = stored(layer.head.inputs[index]) if index < len(layer.head.inputs) else None
    if constant is not None:
        spread = factors.reshape(factors.shape + (1,) * (len(constant.shape) - factors.ndim))
        scaled = (constant.read() * spread).astype(np.float32)
        layer.head.replace_input_with(index, splicer.before(layer.head, layer.name).constant(scaled, "equalized"))
