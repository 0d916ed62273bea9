"""Q/DQ pairs in standard ONNX: the lowering that any target can take.

A runtime fuses the pairs around convolutions, and around what lies between them, into integers from end to end.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from np_cli.formats.integer_arrays import QuantParams, quantize_weight
from np_cli.formats.integers import BoundedPairs
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import RangeMethod
from np_cli.models.onnx.layers import OnnxLayer
from np_cli.models.onnx.modules import label_modules
from np_cli.models.onnx.opset import allow_constants, raise_opset
from np_cli.models.onnx.splice import Splice, Splicer, integers
from np_cli.quantize.graph.calibrate import Calibration
from np_cli.quantize.graph.kernels import INTEGERS_IN_AND_OUT, LARGEST_BIAS, Assignments
from np_cli.quantize.graph.observe import input_taps, output_tap
from np_cli.quantize.graph.precision import static_range
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.summaries.graph_quantize import Kernel

PER_CHANNEL_OPSET = 13


def modernize(model: ir.Model) -> ir.Model:
    """Labelled, and in a version of ONNX that has the quantizing operators. Do not use the argument afterwards."""
    label_modules(model)
    allow_constants(model)
    return raise_opset(model, PER_CHANNEL_OPSET)


def qdq_pair(splice: Splice, value: ir.Value, params: QuantParams) -> ir.Value:
    constants = splice.constant(params.scale, "scale"), splice.constant(params.zero_point, "zero_point")
    return splice.op("DequantizeLinear", splice.op("QuantizeLinear", value, *constants), *constants)


def dequantized(splice: Splice, values: np.ndarray, scales: np.ndarray, axis: int, role: str = "weight") -> ir.Value:
    """Constant integers behind their DequantizeLinear."""
    constants = splice.constant(values, role), splice.constant(scales, f"{role}_scale")
    zero_point = splice.constant(np.zeros(np.shape(scales), values.dtype), f"{role}_zero_point")
    return splice.op("DequantizeLinear", *constants, zero_point, axis=axis)


def lower_convolutions(
    splicer: Splicer,
    layers: Sequence[OnnxLayer],
    assignments: Assignments,
    calibration: Calibration,
    settings: QuantizeSettings,
    padded: Container[OnnxLayer] = (),
) -> None:
    """Writes the integer convolutions and their joins. Layers in `padded` get one more input channel, of zeros."""
    pairs: dict[tuple[str, RangeMethod], tuple[ir.Value, QuantParams]] = {}  # one a tensor, for all its readers
    for layer in layers:
        kernel, precision = assignments[layer.key].kernel, assignments[layer.key].precision
        if kernel not in INTEGERS_IN_AND_OUT or precision is None:
            continue
        splice, method = splicer.before(layer.head, layer.name), static_range(precision, layer.operator)
        for value, tap in zip(layer.inputs, input_taps(layer), strict=True):
            if (tap.tensor, method) not in pairs:
                params = calibration.quant_params(tap, layer, precision)
                pairs[tap.tensor, method] = qdq_pair(splice, value, params), params
        operands = [pairs[name, method][0] for name in layer.input_names]
        input_params = pairs[layer.input_names[0], method][1]
        if kernel is Kernel.STATIC_CONVOLUTION:
            padding = np.zeros((len(layer.weight_shape or ()), 2), np.int64)  # of the input and the weight alike
            if layer in padded:
                padding[1, 1] = 1
                operands[0] = qdq_pair(
                    splice, splice.op("Pad", layer.inputs[0], integers(padding.T.ravel())), input_params
                )
            operands += _integer_parameters(splice, layer, precision, input_params, padding, calibration, settings)
        selects = layer.head.op_type == "MaxPool"  # and so has a kernel only at its input's scale
        params = input_params if selects else calibration.quant_params(output_tap(layer), layer, precision)
        # Saturating at the ends of the range does the work of a Relu or Clip, which is dropped.
        result = qdq_pair(splice, splice.op(layer.head.op_type, *operands, **layer.head.attributes), params)
        pairs[layer.output_name, method] = result, params
        splice.replace(layer.nodes, result)


def _integer_parameters(
    splice: Splice,
    layer: OnnxLayer,
    precision: Precision,
    input_params: QuantParams,
    padding: np.ndarray,
    calibration: Calibration,
    settings: QuantizeSettings,
) -> list[ir.Value]:
    """The weight and the bias, each behind its DequantizeLinear."""
    rows, groups = layer.rows(), layer.groups
    assert layer.weight is not None
    bias = layer.bias_values(len(rows)).astype(np.float64)
    depthwise = groups > 1 and layer.weight.shape[:2] == (groups, 1)  # its kernel sums in 32 bits
    format = precision.weights
    if settings.quantized_for.saturates and not depthwise:
        is_padded = padding.any() or settings.kernels.pads_channels
        format = replace(format, element=BoundedPairs(run=layer.weight.shape[1] if is_padded else None))
    weight = quantize_weight(
        rows, format, precision.weight_range, np.abs(bias) / (LARGEST_BIAS * float(input_params.scale))
    )
    weight = calibration.with_gptq(layer, rows, weight)
    if settings.techniques.bias_correction:
        means = calibration.statistics[input_taps(layer)[0]].mean
        # Each output channel meets its group's input channels, at every position of the window.
        error = (rows - weight.dequantized()).reshape(groups, len(rows) // groups, -1, layer.weight.shape[1])
        bias += np.einsum("gowc,gc->go", error, means.reshape(groups, -1)).reshape(-1)
    scales = weight.scales.squeeze()
    bias_scales = scales * input_params.scale
    steps = np.rint(bias / bias_scales).clip(-1.5 * LARGEST_BIAS, 1.5 * LARGEST_BIAS).astype(np.int32)
    padded = np.pad(layer.as_weight(weight.values), padding)
    return [dequantized(splice, padded, scales, 0), dequantized(splice, steps, bias_scales, 0, "bias")]
