"""The modes' arithmetic. The search evaluates it and the export stores it, so that the two hold the same numbers.

A weight is [outputs, inputs], or [experts, outputs, inputs] with scales of its own for each expert.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from np_cli.formats.float_formats import E4M3, MX_BLOCK
from np_cli.formats.floats import fp8_scale, mx_exponent, mx_scale, pack, round_to, unpack
from np_cli.search.modes import FP8_BLOCK, SCHEMES, Encoding, Mode, Scaling


@dataclass(frozen=True)
class Quantized:
    """A weight as files hold it."""

    encoding: Encoding
    codes: torch.Tensor  # float8_e4m3fn, or packed uint8
    scale: torch.Tensor  # float32, of a shape that broadcasts (or one for each block); for MX, E8M0 bytes

    def dequantize(self) -> torch.Tensor:
        """Float32."""
        if self.encoding.scaling is Scaling.MX:
            blocks = _blocks(unpack(self.codes, self.encoding.element))
            return blocks.mul_(mx_scale(self.scale)[..., None]).flatten(-2)
        scale = self.scale.float()
        if self.encoding.scaling is Scaling.BLOCK:
            rows, columns = self.codes.shape[-2:]
            scale = scale.repeat_interleave(FP8_BLOCK, -2)[..., :rows, :].repeat_interleave(FP8_BLOCK, -1)
            scale = scale[..., :columns]
        return self.codes.float().mul_(scale)


def weight_amax(weights: Iterable[torch.Tensor], mode: Mode) -> torch.Tensor | None:
    """The magnitudes that set the scales of one weight, or for `fp8` of several that vLLM fuses.

    Under tensor parallelism, take its maximum over the ranks: always for `fp8`, and for `ptpc_fp8` where the inputs
    are split. The MX modes have none, since no block crosses a shard.
    """
    scaling = SCHEMES[mode].weights.scaling
    if scaling is Scaling.MX:
        return None
    axes = (-2, -1) if scaling is Scaling.TENSOR else (-1,)
    return torch.stack([_amax(weight, axes) for weight in weights]).amax(0)


def quantize_weight(weight: torch.Tensor, mode: Mode, amax: torch.Tensor | None = None) -> Quantized:
    """`amax` is from `weight_amax`, where this weight is part of a larger one."""
    encoding = SCHEMES[mode].weights
    rounded, scale = _round_weight(weight, mode, amax)
    if encoding.scaling is Scaling.MX:
        return Quantized(encoding, pack(rounded.flatten(-2), encoding.element), scale)
    return Quantized(encoding, rounded.to(torch.float8_e4m3fn), scale)


def emulate_weight(weight: torch.Tensor, mode: Mode, amax: torch.Tensor | None = None) -> torch.Tensor:
    """`quantize_weight(...).dequantize()` without the packing, in the weight's own type."""
    if mode is Mode.NATIVE:
        return weight
    rounded, scale = _round_weight(weight, mode, amax)
    if SCHEMES[mode].weights.scaling is Scaling.MX:
        return rounded.mul_(mx_scale(scale)[..., None]).flatten(-2).to(weight.dtype)
    return rounded.mul_(scale).to(weight.dtype)


def static_scale(amax: float) -> float:
    """The scale of an input or of the KV cache, from the largest magnitude that calibration saw."""
    return fp8_scale(torch.tensor(amax)).item()


def emulate_activation(values: torch.Tensor, mode: Mode, scale: float | None = None) -> torch.Tensor:
    """A layer's input as the kernel sees it, with tokens along the leading axes. `Mode.FP8` serves the KV cache too.

    `scale` is from `static_scale`, for the modes that calibrate. vLLM's ranks each scale their own slice of a token.
    """
    if mode is Mode.NATIVE:
        return values
    encoding = SCHEMES[mode].activations
    if encoding.scaling is Scaling.MX:
        return emulate_weight(values, mode)
    if encoding.scaling is Scaling.ROW:
        scales = fp8_scale(_amax(values, (-1,)))
    elif scale is None:
        raise ValueError(f"`{mode}` needs a calibrated scale.")
    else:
        scales = torch.full((), scale, dtype=torch.float32, device=values.device)
    return round_to(values.float() / scales, E4M3).mul_(scales).to(values.dtype)


def _round_weight(weight: torch.Tensor, mode: Mode, amax: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    encoding = SCHEMES[mode].weights
    amax = weight_amax([weight], mode) if amax is None else amax
    if amax is not None:
        scale = fp8_scale(amax)
        return round_to(weight.float() / scale, E4M3), scale
    blocks = _blocks(weight.float())
    exponent = mx_exponent(blocks.abs().amax(-1), encoding.element)
    return round_to(blocks / mx_scale(exponent)[..., None], encoding.element), exponent


def _amax(values: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    """Without the copy that `abs` would make."""
    return torch.maximum(values.amax(axes, keepdim=True), -values.amin(axes, keepdim=True)).float()


def _blocks(values: torch.Tensor) -> torch.Tensor:
    return values.unflatten(-1, (-1, MX_BLOCK))
