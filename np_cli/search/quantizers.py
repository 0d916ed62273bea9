"""Fake quantization under each mode. The export rounds with the same formats, so it holds the same numbers."""

import torch

from np_cli.formats.floats import FP8_TENSOR
from np_cli.formats.format import Format
from np_cli.formats.precision import Precision
from np_cli.search.modes import PRECISIONS, Mode


def emulate_weight(weight: torch.Tensor, mode: Mode, peak: torch.Tensor | None = None) -> torch.Tensor:
    """The nearest values, in the weight's own type. `peak` is that of the fused layer, if this is a part of one."""
    if mode is Mode.NATIVE:
        return weight
    format, exact = PRECISIONS[mode].weights, weight.float()
    return format.rounded(exact, format.scales(exact, peak=peak)).to(weight.dtype)


def static_scale(amax: float, format: Format | None = None) -> float:
    """The scale of an input, or by default of the KV cache, from the largest magnitude that calibration saw."""
    return (format or FP8_TENSOR).scale_for(torch.tensor(amax)).item()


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
