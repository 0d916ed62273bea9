"""Rounding to FP8, FP6 and FP4, MX scales, and packing. In torch, with the same bits on every device."""

import torch

from np_cli.formats.float_formats import E4M3, E8M0_BIAS, FloatFormat

_MANTISSA = 23  # of float32
_EXPONENT_MASK = 0xFF << _MANTISSA


def round_to(values: torch.Tensor, format: FloatFormat) -> torch.Tensor:
    """The nearest values of the format, ties to even, saturating. Float32 in, and a new float32 tensor out."""
    clamped = values.clamp(-format.largest, format.largest)
    smallest_normal = 2.0 ** (2 - 2 ** (format.exponent_bits - 1))
    # The gap between a value's neighbours is its power of two, less the mantissa's bits.
    gap = (clamped.view(torch.int32) & _EXPONENT_MASK).view(torch.float32)
    gap.clamp_(min=smallest_normal).mul_(2.0**-format.mantissa_bits)
    return clamped.div_(gap).round_().mul_(gap)


def fp8_scale(amax: torch.Tensor) -> torch.Tensor:
    """Float32. Where everything is zero any scale serves, but 0 would divide by zero."""
    amax = amax.float()
    # Given a Python number, CUDA would multiply by its reciprocal, which can differ in the last bit.
    return (amax / amax.new_full((), E4M3.largest)).clamp_(min=torch.finfo(torch.float32).tiny)


def mx_exponent(amax: torch.Tensor, format: FloatFormat) -> torch.Tensor:
    """The E8M0 byte of each block's scale, from its largest magnitude rounded to the element's mantissa."""
    half_a_step = 1 << (_MANTISSA - format.mantissa_bits - 1)
    biased = (amax.float().view(torch.int32) + half_a_step) >> _MANTISSA
    return (biased - format.largest_exponent).clamp_(0, 2 * E8M0_BIAS).to(torch.uint8)


def mx_scale(exponent: torch.Tensor) -> torch.Tensor:
    """The float32 value of E8M0 bytes. Byte 0 is 2**-127, which float32 holds as a subnormal."""
    return (exponent.int() << _MANTISSA).clamp_(min=1 << (_MANTISSA - 1)).view(torch.float32)


def pack(rounded: torch.Tensor, format: FloatFormat) -> torch.Tensor:
    """FP4 or FP6 values as bytes. Along the last axis, codes fill a little-endian stream from its lowest bit."""
    magnitude, per_binade = rounded.abs(), 1 << format.mantissa_bits
    # With two exponent bits, codes count evenly up to 2, half as fast up to 4, and half as fast again beyond.
    steps = torch.minimum(torch.minimum(magnitude, magnitude / 2 + 1), magnitude / 4 + 2).mul_(per_binade)
    codes = steps.to(torch.uint8) | (rounded.signbit().to(torch.uint8) << (format.bits - 1))
    if format.bits == 4:
        return codes[..., 0::2] | (codes[..., 1::2] << 4)
    a, b, c, d = codes.unflatten(-1, (-1, 4)).unbind(-1)
    return torch.stack((a | (b << 6), (b >> 2) | (c << 4), (c >> 4) | (d << 2)), dim=-1).flatten(-2)


def unpack(packed: torch.Tensor, format: FloatFormat) -> torch.Tensor:
    """The float32 values that `pack` stored."""
    if format.bits == 4:
        codes = torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)
    else:
        x, y, z = packed.unflatten(-1, (-1, 3)).unbind(-1)
        codes = torch.stack((x, (x >> 6) | (y << 2), (y >> 4) | (z << 4), z >> 2), dim=-1).flatten(-2) & 63
    sign = 1 << (format.bits - 1)
    steps = (codes & (sign - 1)).float() / (1 << format.mantissa_bits)
    magnitude = torch.maximum(torch.maximum(steps, (steps - 1) * 2), (steps - 2) * 4)
    return torch.where(codes >= sign, -magnitude, magnitude)
