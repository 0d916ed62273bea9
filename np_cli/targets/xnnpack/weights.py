"""A layer's weight and bias, rounded for XNNPACK's kernels."""

from dataclasses import replace

import numpy as np

from np_cli.formats.format import ScaleType
from np_cli.formats.integer_arrays import IntegerWeight, QuantParams, quantize_weight
from np_cli.formats.precision import Precision
from np_cli.models.operators import Operator
from np_cli.quantize.graph.calibrate import Calibration
from np_cli.quantize.graph.gptq import gptq_round
from np_cli.quantize.graph.kernels import LARGEST_BIAS
from np_cli.quantize.graph.observe import input_taps
from np_cli.quantize.graph.settings import Techniques
from np_cli.quantize.graph.smoothing import Smoothing
from np_cli.targets.xnnpack.layers import ProgramLayer


def round_layer(
    layer: ProgramLayer,
    precision: Precision,
    calibration: Calibration,
    techniques: Techniques,
    before: Smoothing,
    after: Smoothing,
    params: tuple[QuantParams, QuantParams] | None = None,
) -> tuple[IntegerWeight, np.ndarray]:
    """`before` and `after` smooth its input and its output, and `params` are theirs under a static scheme."""
    factors = np.ones((), np.float32) if before.factors is None else before.factors
    rows = layer.rows() * factors
    bias = layer.bias_values(len(rows))
    if after.factors is not None:
        rows, bias = rows / after.factors[:, None], bias / after.factors
    floor = params and np.maximum(np.abs(bias), params[1].scale) / (params[0].scale * LARGEST_BIAS)
    scale_type = ScaleType.BFLOAT16 if precision.weights.group_size else ScaleType.FLOAT32  # as the kernels keep them
    format = replace(precision.weights, signed_scales=False, scale_type=scale_type)
    weight = quantize_weight(rows, format, precision.weight_range, floor)

    if not layer.shares_weight and (hessian := calibration.hessian(layer)) is not None:
        weight = gptq_round(rows, weight, hessian / np.outer(factors, factors))
    channels = calibration.statistics.get(input_taps(layer)[0])
    if techniques.bias_correction and channels and channels.is_usable and layer.operator is not Operator.CONV_TRANSPOSE:
        means = (channels.mean / factors).reshape(layer.groups, -1).repeat(len(rows) // layer.groups, axis=0)
        errors = (rows - weight.dequantized()).reshape(len(rows), -1, means.shape[1])
        bias = bias + np.einsum("owc,oc->o", errors, means.astype(np.float32))
    return weight, bias.astype(np.float32)
