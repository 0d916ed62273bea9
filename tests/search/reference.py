"""The modes in NumPy and ml-dtypes, written from the formats' definitions and sharing nothing with np."""

import ml_dtypes
import numpy
import torch

ELEMENTS = {
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "mxfp4_fp8": ml_dtypes.float4_e2m1fn,
    "mxfp6_e2m3": ml_dtypes.float6_e2m3fn,
}


def rounded(values, element):
    largest = float(ml_dtypes.finfo(element).max)
    return numpy.clip(values, -largest, largest).astype(element).astype(numpy.float32)


def expected_weight(weight, mode):
    """Of a whole product: for `fp8`, all that vLLM fuses."""
    values = weight.float().cpu().numpy()
    if mode == "native":
        return values
    if mode in ELEMENTS:
        blocks = values.reshape(*values.shape[:-1], -1, 32)
        fraction, exponent = numpy.frexp(numpy.abs(blocks).max(-1, keepdims=True).astype(numpy.float64))
        rounds_up = fraction >= 1 - 2.0 ** -(ml_dtypes.finfo(ELEMENTS[mode]).nmant + 2)
        scale = numpy.exp2(numpy.maximum(exponent - 1 + rounds_up - 2, -127)).astype(numpy.float32)
        return (rounded(blocks / scale, ELEMENTS[mode]) * scale).reshape(values.shape)
    amax = numpy.abs(values).max((-2, -1) if mode == "fp8" else -1, keepdims=True)
    scale = numpy.where(amax > 0, amax / numpy.float32(448), numpy.float32(1))
    return rounded(values / scale, ml_dtypes.float8_e4m3fn) * scale


def decoded(codes, scale, mode):
    """A stored matrix's values. For FP8, `scale` has one value, or one for each row."""
    if mode not in ELEMENTS:
        values = codes.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn).astype(numpy.float32)
        return values * scale.float().numpy().reshape(-1, 1)
    width = ml_dtypes.finfo(ELEMENTS[mode]).bits
    bits = numpy.unpackbits(codes.numpy(), axis=-1, bitorder="little").reshape(len(codes), -1, width)
    values = numpy.packbits(bits, axis=-1, bitorder="little")[..., 0].view(ELEMENTS[mode]).astype(numpy.float32)
    return values * scale.numpy().view(ml_dtypes.float8_e8m0fnu).astype(numpy.float32).repeat(32, -1)
