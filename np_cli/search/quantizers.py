"""Fake quantization under each mode. The export rounds with the same formats, so it holds the same numbers.

A weight is [outputs, inputs], or [experts, outputs, inputs] with scales of its own for each expert.
"""

from collections.abc import Iterable

import torch

from np_cli.formats.floats import FP8_TENSOR
from np_cli.formats.format import Granularity
from np_cli.formats.precision import Precision
from np_cli.search.modes import PRECISIONS, Mode


def shared_scale(weights: Iterable[torch.Tensor], mode: Mode) -> torch.Tensor | None:
    """The scale that fused weights share under a per-tensor mode. Under other modes it is None, and none is read."""
    if mode is Mode.NATIVE or (format := PRECISIONS[mode].weights).granularity is not Granularity.TENSOR:
        return None
    return format.scale_for(torch.stack([format.amax(weight) for weight in weights]).amax(0))


def emulate_weight(weight: torch.Tensor, mode: Mode, scale: torch.Tensor | None = None) -> torch.Tensor:
    """The rounded weight, in its own type. `scale` is from `shared_scale`, where it is part of a larger weight."""
    if mode is Mode.NATIVE:
        return weight
    format, exact = PRECISIONS[mode].weights, weight.float()
    return format.rounded(exact, format.scales(exact) if scale is None else scale).to(weight.dtype)


def static_scale(amax: float) -> float:
    """The scale of an input or of the KV cache, from the largest magnitude that calibration saw."""
    return FP8_TENSOR.scale_for(torch.tensor(amax)).item()


def emulate_activation(values: torch.Tensor, precision: Precision | None, scale: float | None = None) -> torch.Tensor:
    """A layer's input, rounded as the kernel rounds it. A static precision needs its `static_scale`."""
    if precision is None or (format := precision.activations) is None:
        return values
    if precision.is_static:
        return format.rounded_inputs(values, values.new_full((), scale, dtype=torch.float32))
    width = values.shape[-1]
    if padding := -width % (format.group_size or 1):  # an FP8 model's last block may be short
        return format.rounded_inputs(torch.nn.functional.pad(values, (0, padding)))[..., :width].contiguous()
    return format.rounded_inputs(values)
