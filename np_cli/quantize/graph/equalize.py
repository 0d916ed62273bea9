"""Cross-layer equalization (Nagel et al., 2019), by the activations' ranges.

ReLU and max pooling commute with a positive factor. So one convolution can divide an output channel by it, and the
next multiply it back, at no cost and with the same float result.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from np_cli.formats.ranges import ChannelStatistics
from np_cli.models.layers import AnyLayer

SAMPLES = 16
_STRENGTH = 0.6  # at 1, all the unevenness would move into the next layer's weights

Node = TypeVar("Node", bound=Hashable)


def convolutions_after(
    node: Node,
    convolutions: Mapping[Node, AnyLayer],
    readers_of: Callable[[Node], Iterable[Node | None]],
    is_max_pool: Callable[[Node], bool],
) -> Sequence[AnyLayer]:
    """The convolutions that read a node's output, if nothing else does. Among the readers, None is a graph output."""
    found, waiting = [], [node]
    while waiting:
        for reader in readers_of(waiting.pop()):
            if reader is not None and reader in convolutions:
                found.append(convolutions[reader])
            elif reader is not None and is_max_pool(reader):
                waiting.append(reader)
            else:
                return []
    return found


def channel_factors(statistics: ChannelStatistics) -> np.ndarray | None:
    """What to divide each channel by; None if the statistics cannot tell."""
    amax = statistics.second_amax
    if not statistics.is_usable or not amax.any():
        return None
    # The floor keeps a channel that calibration left near zero from being amplified into clipping.
    return np.maximum(amax / np.median(amax[amax > 0]), 0.5) ** _STRENGTH


def by_output_channel(factors: np.ndarray, reader: AnyLayer) -> np.ndarray:
    """As [outputs, inputs of a group]: the factors of the input channels that each of a convolution's outputs reads."""
    assert reader.weight_shape is not None
    return factors.reshape(reader.groups, -1).repeat(reader.weight_shape[0] // reader.groups, axis=0)
