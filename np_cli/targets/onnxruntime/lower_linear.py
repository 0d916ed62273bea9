"""Linear layers as integer matmuls. Only the input is quantized: the output stays in float, outliers and all."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from np_cli.formats.integer_arrays import SMALLEST_SCALE, IntegerWeight, QuantParams, quantize_weight
from np_cli.formats.precision import Precision
from np_cli.formats.ranges import Range
from np_cli.formats.schemes import ActivationMode
from np_cli.models.onnx.constants import float_constant
from np_cli.models.onnx.layers import OUTLIER_WEIGHT, OnnxLayer, attention_after
from np_cli.models.onnx.splice import Splice, Splicer, integers
from np_cli.quantize.graph.calibrate import Calibration
from np_cli.quantize.graph.kernels import Assignments
from np_cli.quantize.graph.observe import Tap
from np_cli.quantize.graph.precision import static_range
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.quantize.graph.smoothing import Smoothing
from np_cli.summaries.graph_quantize import Kernel
from np_cli.targets.onnxruntime.lower_weights import int8_weight, packed_blocks


@dataclass(frozen=True)
class _Levels:
    """An activation as unsigned bytes."""

    values: ir.Value
    scale: ir.Value
    zero_point: ir.Value


def lower_matmuls(
    splicer: Splicer,
    layers: Sequence[OnnxLayer],
    assignments: Assignments,
    calibration: Calibration,
    settings: QuantizeSettings,
) -> None:
    """Lowers static and dynamic matmuls that read one tensor, which is then smoothed and quantized once for all."""
    source = layers[0].inputs[0]
    tap = Tap(str(source.name), -1)
    smoothing, statistics = calibration.smoothing(tap), calibration.statistics.get(tap)
    entry = splicer.before(layers[0].head, layers[0].name)
    smoothed = _smooth(entry, source, smoothing, layers)
    outliers = entry.op("Gather", smoothed, smoothing.outliers, axis=-1) if smoothing.outliers.size else None
    factors = np.float32(1) if smoothing.factors is None else smoothing.factors
    fixed: dict[Range, _Levels] = {}
    for layer in layers:
        kernel, precision = assignments[layer.key].kernel, assignments[layer.key].precision
        assert precision is not None
        splice, rows = splicer.before(layer.head, layer.name), layer.rows()
        integer_rows = smoothing.integer_rows(rows)
        weight = int8_weight(integer_rows, precision, settings)
        weight = calibration.with_gptq(layer, integer_rows, weight, smoothing)
        bias = layer.bias_values(len(rows))
        if statistics is not None and settings.techniques.bias_correction:
            bias = bias + weight.mean_error(integer_rows, (statistics.mean / factors).astype(np.float32))
        levels = None
        if kernel is Kernel.STATIC_MATMUL:
            covered = calibration.range(tap, static_range(precision, layer.operator))
            if settings.generates and precision.activation_range is None:
                covered = calibration.range_with_headroom(tap)
            if covered not in fixed:
                fixed[covered] = _quantize(splice, smoothed, QuantParams.covering(covered))
            levels = fixed[covered]
        if outliers is None and not settings.portable and (chain := attention_after(layer)):
            # Before the attention, not the layer, since its mask may be computed in between.
            _attend(splicer.before(chain[-1], layer.name), layer, chain, levels or smoothed, weight, bias)
            continue
        if levels is not None:
            result = _static_matmul(splice, levels, weight, bias, settings)
        else:
            result = _dynamic_matmul(splice, _without(splice, smoothed, smoothing, rows), weight, bias, settings)
        if outliers is not None:
            outlier_weight = splice.constant((rows * factors)[:, smoothing.outliers].T, OUTLIER_WEIGHT)
            result = splice.op("Add", result, splice.op("MatMul", outliers, outlier_weight))
        splice.replace(layer.nodes, result)


def lower_per_token_matmul(splice: Splice, layer: OnnxLayer, precision: Precision, settings: QuantizeSettings) -> None:
    """Each token is scaled to fill the 8 bits, and its row of the result is scaled back."""
    source = layer.inputs[0]
    weight = int8_weight(layer.rows(), precision, settings)
    magnitudes = splice.op("Abs", source)
    if splice.opset >= 18:
        amax = splice.op("ReduceMax", magnitudes, integers([-1]))
    else:
        amax = splice.op("ReduceMax", magnitudes, axes=[-1])
    amax = splice.op("Max", amax, SMALLEST_SCALE)
    levels = _quantize(splice, splice.op("Div", source, amax), QuantParams(np.float32(1 / 127), np.uint8(128)))
    matmul = _static_matmul(splice, levels, weight, np.zeros(len(weight.values), np.float32), settings)
    splice.replace(
        layer.nodes, _add_bias(splice, splice.op("Mul", matmul, amax), layer.bias_values(len(weight.values)))
    )


def lower_blockwise_matmul(splice: Splice, layer: OnnxLayer, precision: Precision) -> None:
    weight = quantize_weight(layer.rows(), precision.weights, precision.weight_range)
    blocks, scales, block_size = packed_blocks(weight)
    outputs, inputs = weight.values.shape
    bias = layer.bias_values(outputs)
    result = splice.runtime_op(
        "MatMulNBits",
        layer.inputs[0],
        splice.constant(blocks, "weight"),
        splice.constant(scales, "weight_scale"),
        *((None, None, splice.constant(bias, "bias")) if bias.any() else ()),
        K=inputs,
        N=outputs,
        bits=precision.weights.bits,
        block_size=block_size,
        # 4 quantizes each token's blocks to INT8 at run time; 1 computes in float32.
        accuracy_level=1 if precision.activation_mode is ActivationMode.FLOAT else 4,
    )
    splice.replace(layer.nodes, result)


def scalable_norm(value: ir.Value, readers: Sequence[OnnxLayer]) -> ir.Node | None:
    """The norm that gives a value, if only these layers read it, so that its gain can take a smoothing."""
    norm, heads = value.producer(), {layer.head for layer in readers}
    if norm is None or norm.domain or norm.op_type not in ("LayerNormalization", "RMSNormalization"):
        return None
    if value.is_graph_output() or any(use.node not in heads and use.node.op_type != "Shape" for use in value.uses()):
        return None
    parameters = [float_constant(each) for each in norm.inputs[1:] if each is not None]
    by_channel = all(each and len(each.shape) == 1 and each.dtype is ir.DataType.FLOAT for each in parameters)
    return norm if by_channel else None


def _smooth(splice: Splice, source: ir.Value, smoothing: Smoothing, readers: Sequence[OnnxLayer]) -> ir.Value:
    if smoothing.factors is None:
        return source
    norm = scalable_norm(source, readers)
    if norm is None:
        return splice.op("Mul", source, splice.constant(1 / smoothing.factors, "smoothing"))
    for index, value in enumerate(norm.inputs):
        if index > 0 and (parameter := float_constant(value)) is not None:  # a new constant: the old one may be shared
            norm.replace_input_with(index, splice.constant(parameter.read() / smoothing.factors, "smoothed_norm"))
    return source


def _without(splice: Splice, source: ir.Value, smoothing: Smoothing, rows: np.ndarray) -> ir.Value:
    """Zeroes the outlier channels, which would otherwise widen a range found at run time."""
    if not smoothing.outliers.size:
        return source
    kept = np.ones(rows.shape[1], np.float32)
    kept[smoothing.outliers] = 0
    return splice.op("Mul", source, splice.constant(kept, "kept_channels"))


def _quantize(splice: Splice, source: ir.Value, params: QuantParams) -> _Levels:
    scale, zero_point = (
        splice.constant(params.scale, "input_scale"),
        splice.constant(params.zero_point, "input_zero_point"),
    )
    return _Levels(splice.op("QuantizeLinear", source, scale, zero_point), scale, zero_point)


def _quantize_at_run_time(splice: Splice, source: ir.Value) -> _Levels:
    return _Levels(*splice.node("DynamicQuantizeLinear", [source], outputs=3).outputs)


def _static_matmul(
    splice: Splice, levels: _Levels, weight: IntegerWeight, bias: np.ndarray, settings: QuantizeSettings
) -> ir.Value:
    values, scales = _weight_constants(splice, weight)
    if settings.portable:
        # Not Q/DQ pairs around a MatMul, which the runtime leaves in float for a matrix input or a shared weight.
        sums = splice.op("MatMulInteger", levels.values, values, levels.zero_point)
        matmul = splice.op("Mul", splice.op("Cast", sums, to=ir.DataType.FLOAT), splice.op("Mul", levels.scale, scales))
        return _add_bias(splice, matmul, bias)
    operands = (levels.values, values, levels.scale, scales, levels.zero_point)
    return splice.runtime_op("MatMulIntegerToFloat", *operands, *_fused_bias(splice, bias))


def _dynamic_matmul(
    splice: Splice, source: ir.Value, weight: IntegerWeight, bias: np.ndarray, settings: QuantizeSettings
) -> ir.Value:
    if settings.portable:
        return _static_matmul(splice, _quantize_at_run_time(splice, source), weight, bias, settings)
    values, scales = _weight_constants(splice, weight)
    return splice.runtime_op("DynamicQuantizeMatMul", source, values, scales, *_fused_bias(splice, bias))


def _attend(
    splice: Splice,
    layer: OnnxLayer,
    chain: Sequence[ir.Node],
    source: _Levels | ir.Value,
    weight: IntegerWeight,
    bias: np.ndarray,
) -> None:
    """One kernel for a joined q, k, v layer and its attention, which writes each head where it will be read."""
    attention = chain[-1]
    splice.members += layer.members
    if isinstance(source, ir.Value):
        source = _quantize_at_run_time(splice, source)
    values, scales = _weight_constants(splice, weight)
    visible = attention.inputs[4] if len(attention.inputs) > 4 else None
    operands = source.values, values, splice.constant(bias, "bias"), source.scale, scales, visible, source.zero_point
    splice.replace([*layer.nodes, *chain], splice.runtime_op("QAttention", *operands, **attention.attributes))


def _weight_constants(splice: Splice, weight: IntegerWeight) -> tuple[ir.Value, ir.Value]:
    return splice.constant(weight.values.T, "weight"), splice.constant(weight.scales.squeeze(), "weight_scale")


def _fused_bias(splice: Splice, bias: np.ndarray) -> tuple[ir.Value | None, ...]:
    """The kernels' last two operands: the weight's zero point, which is zero, and the bias."""
    return (None, splice.constant(bias, "bias")) if bias.any() else ()


def _add_bias(splice: Splice, matmul: ir.Value, bias: np.ndarray) -> ir.Value:
    return splice.op("Add", matmul, splice.constant(bias, "bias")) if bias.any() else matmul
