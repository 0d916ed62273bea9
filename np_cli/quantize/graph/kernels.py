"""The kind of kernel that runs each layer, and the rules for choosing one that hold on every target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from np_cli.formats.precision import Precision
from np_cli.formats.ranges import ChannelStatistics
from np_cli.summaries.graph_quantize import Kernel

STATIC_KERNELS = (Kernel.STATIC_MATMUL, Kernel.STATIC_CONVOLUTION, Kernel.INTEGER_OPERATOR)
INTEGERS_IN_AND_OUT = (Kernel.STATIC_CONVOLUTION, Kernel.INTEGER_OPERATOR)
CONVOLUTIONS = (Kernel.STATIC_CONVOLUTION, Kernel.DYNAMIC_CONVOLUTION)
PER_TENSOR_MATMULS = (Kernel.STATIC_MATMUL, Kernel.DYNAMIC_MATMUL)
MATMULS = (*PER_TENSOR_MATMULS, Kernel.PER_TOKEN_MATMUL, Kernel.BLOCKWISE_MATMUL)
WEIGHTS_ONLY = (Kernel.WEIGHT_ONLY, Kernel.EMBEDDING)
LARGEST_BIAS = 2.0**30  # in steps of the accumulator, which is int32 and must hold the sums too
UNEQUAL_RANGES = 16  # under one scale, a part this much narrower than the whole keeps only 4 bits
UNUSABLE_RANGE = "calibration gave it no values, or values that no integer range holds"


@dataclass(frozen=True)
class Assignment:
    kernel: Kernel
    precision: Precision | None = None  # None with Kernel.FLOAT
    reason: str | None = None  # why it is in float, or differs from what was asked

    @property
    def lowered_form(self) -> object:
        """Equal for precisions that lower a layer to the same thing, as static and dynamic ones do an embedding."""
        if self.precision and self.kernel in WEIGHTS_ONLY:
            return self.precision.weights, self.precision.weight_range
        return self.precision


Assignments = Mapping[str, Assignment]
"""By `Layer.key`."""


def range_widths(tensors: Sequence[ChannelStatistics]) -> np.ndarray:
    return np.array([tensor.extremes.with_zero().width for tensor in tensors])
