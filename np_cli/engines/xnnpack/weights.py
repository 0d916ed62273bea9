"""A layer's weight and bias, rounded for XNNPACK's kernels."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from np_cli.engines.graph.quantize.balance import Balance
from np_cli.engines.graph.quantize.calibrate import Calibration
from np_cli.engines.graph.quantize.lower_weights import weight_format
from np_cli.engines.graph.quantize.precision import Precision
from np_cli.engines.graph.quantize.settings import Operator, Techniques
from np_cli.engines.xnnpack.calibrate import correlated_input
from np_cli.engines.xnnpack.kernels import tap
from np_cli.engines.xnnpack.layers import Layer
from np_cli.numerics.feedback import round_with_feedback
from np_cli.numerics.integers import Grid, IntegerWeight, level_range, quantize_weight

_ACCUMULATOR = 2.0**30  # half of an int32 is for the bias, and the rest for the products


def round_layer(
    layer: Layer,
    precision: Precision,
    seen: Calibration,
    techniques: Techniques,
    before: Balance,
    after: Balance,
    grids: tuple[Grid, Grid] | None = None,
) -> tuple[IntegerWeight, np.ndarray]:
    """`before` and `after` balance its input and its output, and `grids` are theirs under a static scheme."""
    factors = np.ones((), np.float32) if before.factors is None else before.factors
    rows = layer.rows() * factors
    bias = layer.bias_values(len(rows))
    if after.factors is not None:
        rows, bias = rows / after.factors[:, None], bias / after.factors
    floor = grids and np.maximum(np.abs(bias), grids[1].scale) / (grids[0].scale * _ACCUMULATOR)
    weight = quantize_weight(rows, replace(weight_format(precision), positive_scales=True), floor)
    if weight.format.group_size:
        weight = _on_bfloat16_scales(rows, weight)

    windows = correlated_input(layer)
    if windows and (correlations := seen.correlations.get(windows)) and correlations.is_usable:
        weight = round_with_feedback(rows, weight, correlations.products / np.outer(factors, factors))
    channels = seen.statistics.get(tap(layer, layer.inputs[0]))
    if techniques.bias_correction and channels and channels.is_usable and layer.operator is not Operator.CONV_TRANSPOSE:
        means = (channels.mean / factors).reshape(layer.groups, -1).repeat(len(rows) // layer.groups, axis=0)
        errors = (rows - weight.dequantized()).reshape(len(rows), -1, means.shape[1])
        bias = bias + np.einsum("owc,oc->o", errors, means.astype(np.float32))
    return weight, bias.astype(np.float32)


def _on_bfloat16_scales(rows: np.ndarray, weight: IntegerWeight) -> IntegerWeight:
    """The block kernel keeps its scales in that type."""
    weight = replace(weight, scales=weight.scales.astype(ml_dtypes.bfloat16).astype(np.float32))
    levels = np.rint(rows / weight.element_scales()).clip(*level_range(weight.format.bits))
    return replace(weight, values=levels.astype(np.int8))
