"""Convolutions and what lies between them, as Q/DQ pairs that the runtime fuses into integers from end to end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from np_cli.formats.integer_arrays import QuantParams, quantize_weight
from np_cli.formats.integers import BoundedPairs
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import RangeMethod
from np_cli.machine.instruction_set import InstructionSet
from np_cli.models.onnx.layers import Layer
from np_cli.models.onnx.splice import Splice, Splicer, integers
from np_cli.models.operators import Operator
from np_cli.quantize.graph.calibrate import Calibration
from np_cli.quantize.graph.kernels import INTEGERS_IN_AND_OUT, Assignments, Kernel
from np_cli.quantize.graph.observe import Tap
from np_cli.quantize.graph.precision import static_range
from np_cli.targets.onnxruntime.lower_weights import Target

LARGEST_BIAS = 2.0**30  # in steps of the accumulator, which is int32 and must hold the products too


@dataclass(frozen=True)
class _Rounded:
    value: ir.Value  # after the Q/DQ pair
    grid: QuantParams


def lower_convolutions(
    splicer: Splicer, layers: Sequence[Layer], assignments: Assignments, calibration: Calibration, target: Target
) -> None:
    rounded: dict[tuple[str, RangeMethod], _Rounded] = {}
    for layer in layers:
        kernel, precision = assignments[layer.key].kernel, assignments[layer.key].precision
        if kernel not in INTEGERS_IN_AND_OUT or precision is None:
            continue
        splice, method = splicer.before(layer.head, layer.name), static_range(precision, layer.operator)
        sources = []
        for value in layer.inputs:
            if (name := str(value.name), method) not in rounded:
                rounded[name, method] = _round(
                    splice, value, QuantParams.covering(calibration.range(Tap(name, 1), method))
                )
            sources.append(rounded[name, method])
        operands, input_grid, name = [source.value for source in sources], sources[0].grid, str(layer.output.name)
        if kernel is Kernel.INTEGER_CONVOLUTION:
            if (padding := _channel_padding(layer, target)).any():
                padded = splice.op("Pad", layer.inputs[0], integers(padding.T.flat))
                operands[0] = _round(splice, padded, input_grid).value
            operands += _integer_parameters(splice, layer, precision, input_grid, padding, calibration, target)
        selects = layer.head.op_type == "MaxPool"  # and so has a kernel only on its input's grid
        grid = input_grid if selects else QuantParams.covering(calibration.range(Tap(name, 1), method))
        # Saturating at the grid's ends does the work of a Relu or Clip, which is dropped.
        twin = splice.op(layer.head.op_type, *operands, **layer.head.attributes)
        rounded[name, method] = _round(splice, twin, grid)
        splice.replace(layer.nodes, rounded[name, method].value)
    if rounded:
        _shield_float_layers(splicer, [layer for layer in layers if layer.head.graph is not None])


def _round(splice: Splice, value: ir.Value, grid: QuantParams) -> _Rounded:
    parameters = splice.constant(grid.scale, "scale"), splice.constant(grid.zero_point, "zero_point")
    return _Rounded(splice.op("DequantizeLinear", splice.op("QuantizeLinear", value, *parameters), *parameters), grid)


def _channel_padding(layer: Layer, target: Target) -> np.ndarray:
    """The zeros before and after each axis, of the input and the weight alike. On x86 the runtime's direct kernel takes
    input channels in fours, and 16 or more outputs in eights; other shapes go through a copy of every window."""
    assert layer.weight is not None
    outputs, inputs = layer.weight.shape[:2]
    padding = np.zeros((len(layer.weight.shape), 2), np.int64)
    wanted = (
        target.techniques.padded_channels and not target.portable and target.instruction_set is not InstructionSet.ARM
    )
    fits = outputs >= 16 and outputs % 8 == 0 and layer.head.attributes.get_int("group", 1) == 1
    if wanted and fits and inputs % 4 == 3:
        padding[1, 1] = 1
    return padding


def _integer_parameters(
    splice: Splice,
    layer: Layer,
    precision: Precision,
    input_grid: QuantParams,
    padding: np.ndarray,
    calibration: Calibration,
    target: Target,
) -> list[ir.Value]:
    """The weight and the bias, each behind its DequantizeLinear."""
    rows, groups = layer.rows(), layer.head.attributes.get_int("group", 1)
    assert layer.weight is not None
    bias = layer.bias_values(len(rows)).astype(np.float64)
    depthwise = groups > 1 and layer.weight.shape[:2] == (groups, 1)  # its kernel sums in 32 bits
    format = precision.weights
    if target.saturates and not depthwise:
        format = replace(format, element=BoundedPairs(run=layer.weight.shape[1] if padding.any() else None))
    weight = quantize_weight(
        rows, format, precision.weight_range, np.abs(bias) / (LARGEST_BIAS * float(input_grid.scale))
    )
    weight = calibration.rounded(layer, rows, weight)
    if target.techniques.bias_correction:
        means = calibration.statistics[Tap(str(layer.inputs[0].name), 1)].mean
        # Each output channel meets its group's input channels, at every position of the window.
        error = (rows - weight.dequantized()).reshape(groups, len(rows) // groups, -1, layer.weight.shape[1])
        bias += np.einsum("gowc,gc->go", error, means.reshape(groups, -1)).reshape(-1)
    scales = weight.scales.squeeze()
    bias_scales = scales * input_grid.scale
    steps = np.rint(bias / bias_scales).clip(-1.5 * LARGEST_BIAS, 1.5 * LARGEST_BIAS).astype(np.int32)
    padded = np.pad(layer.as_weight(weight.values), padding)
    parameters = []
    for role, values, scale in (("weight", padded, scales), ("bias", steps, bias_scales)):
        constants = splice.constant(values, role), splice.constant(scale, f"{role}_scale")
        zero_point = splice.constant(np.zeros(np.shape(scale), values.dtype), f"{role}_zero_point")
        parameters.append(splice.op("DequantizeLinear", *constants, zero_point, axis=0))
    return parameters


def _shield_float_layers(splicer: Splicer, layers: Sequence[Layer]) -> None:
    """The runtime quantizes, unasked, a float layer that it finds between a DQ and a Q. A copy stops it."""
    for layer in layers:
        weighted = layer.weight and layer.head.op_type in ("Conv", "ConvTranspose", "Gemm")
        if weighted or (layer.operator is Operator.POOL and layer.obstacle):
            layer.head.replace_input_with(0, splicer.before(layer.head, layer.name).op("Sum", layer.inputs[0]))
