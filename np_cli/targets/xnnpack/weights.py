"""A layer's weight and bias, rounded for XNNPACK's kernels."""

from dataclasses import replace

import numpy as np

from np_cli.formats.format import ScaleType
from np_cli.formats.integer_arrays import IntegerWeight, QuantParams, quantize_weight
from np_cli.formats.precision import Precision
from np_cli.models.operators import Operator
from np_cli.quantize.graph.calibrate import Calibration
from np_cli.quantize.graph.gptq import round_with_feedback
from np_cli.quantize.graph.settings import Techniques
from np_cli.quantize.graph.smoothing import Balance
from np_cli.targets.xnnpack.calibrate import correlated_input
from np_cli.targets.xnnpack.kernels import tap
from np_cli.targets.xnnpack.layers import Layer

_ACCUMULATOR = 2.0**30  # half of an int32 is for the bias, and the rest for the products


def round_layer(
    layer: Layer,
    precision: Precision,
    seen: Calibration,
    techniques: Techniques,
    before: Balance,
    after: Balance,
    grids: tuple[QuantParams, QuantParams] | None = None,
) -> tuple[IntegerWeight, np.ndarray]:
    """`before` and `after` balance its input and its output, and `grids` are theirs under a static scheme."""
    factors = np.ones((), np.float32) if before.factors is None else before.factors
    rows = layer.rows() * factors
    bias = layer.bias_values(len(rows))
    if after.factors is not None:
        rows, bias = rows / after.factors[:, None], bias / after.factors
    floor = grids and np.maximum(np.abs(bias), grids[1].scale) / (grids[0].scale * _ACCUMULATOR)
    scale_type = ScaleType.BFLOAT16 if precision.weights.group_size else ScaleType.FLOAT32  # as the kernels keep them
    format = replace(precision.weights, signed_scales=False, scale_type=scale_type)
    weight = quantize_weight(rows, format, precision.weight_range, floor)

    windows = correlated_input(layer)
    if windows and (correlations := seen.correlations.get(windows)) and correlations.is_usable:
        weight = round_with_feedback(rows, weight, correlations.products / np.outer(factors, factors))
    channels = seen.statistics.get(tap(layer, layer.inputs[0]))
    if techniques.bias_correction and channels and channels.is_usable and layer.operator is not Operator.CONV_TRANSPOSE:
        means = (channels.mean / factors).reshape(layer.groups, -1).repeat(len(rows) // layer.groups, axis=0)
        errors = (rows - weight.dequantized()).reshape(len(rows), -1, means.shape[1])
        bias = bias + np.einsum("owc,oc->o", errors, means.astype(np.float32))
    return weight, bias.astype(np.float32)
