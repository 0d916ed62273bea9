"""Linear layers as integer products. Only the input is quantized: the output stays in float, outliers and all."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from np_cli.formats.integer_arrays import SMALLEST_SCALE, IntegerWeight, QuantParams, quantize_weight
from np_cli.formats.precision import Precision
from np_cli.formats.ranges import Range
from np_cli.formats.schemes import ActivationMode
from np_cli.models.onnx.constants import stored
from np_cli.models.onnx.layers import OUTLIER_WEIGHT, Layer, attention_after
from np_cli.models.onnx.splice import Splice, Splicer, integers
from np_cli.quantize.graph.calibrate import Calibration, scalable_norm
from np_cli.quantize.graph.kernels import Assignments, Kernel
from np_cli.quantize.graph.observe import Tap
from np_cli.quantize.graph.precision import static_range
from np_cli.quantize.graph.smoothing import Balance
from np_cli.targets.onnxruntime.lower_weights import Target, packed_blocks, weight_format


@dataclass(frozen=True)
class _Levels:
    """An activation as unsigned bytes."""

    values: ir.Value
    scale: ir.Value
    zero_point: ir.Value


def lower_products(
    splicer: Splicer, layers: Sequence[Layer], assignments: Assignments, calibration: Calibration, target: Target
) -> None:
    """Lowers static and dynamic products that read one tensor, which is then balanced and quantized once for all."""
    source = layers[0].inputs[0]
    tap = Tap(str(source.name), -1)
    balance, statistics = calibration.balance(tap), calibration.statistics.get(tap)
    entry = splicer.before(layers[0].head, layers[0].name)
    balanced = _smooth(entry, source, balance, layers)
    outliers = entry.op("Gather", balanced, balance.outliers, axis=-1) if balance.outliers.size else None
    factors = np.float32(1) if balance.factors is None else balance.factors
    fixed: dict[Range, _Levels] = {}
    for layer in layers:
        kernel, precision = assignments[layer.key].kernel, assignments[layer.key].precision
        assert precision is not None
        splice, rows = splicer.before(layer.head, layer.name), layer.rows()
        integer_rows = balance.integer_rows(rows)
        weight = quantize_weight(
            integer_rows, weight_format(precision, bounded_pairs=target.saturates), precision.weight_range
        )
        weight = calibration.rounded(layer, integer_rows, weight, balance)
        bias = layer.bias_values(len(rows))
        if statistics is not None and target.techniques.bias_correction:
            bias = bias + weight.shortfall(integer_rows, (statistics.mean / factors).astype(np.float32))
        levels = None
        if kernel is Kernel.STATIC_PRODUCT:
            covered = calibration.range(tap, static_range(precision, layer.operator))
            if target.generates and precision.activation_range is None:
                covered = calibration.range_with_headroom(tap)
            if covered not in fixed:
                fixed[covered] = _quantize(splice, balanced, QuantParams.covering(covered))
            levels = fixed[covered]
        if outliers is None and not target.portable and (chain := attention_after(layer)):
            # Before the attention, not the layer, since its mask may be computed in between.
            _attend(splicer.before(chain[-1], layer.name), layer, chain, levels or balanced, weight, bias)
            continue
        if levels is not None:
            result = _static_product(splice, levels, weight, bias, target)
        else:
            result = _dynamic_product(splice, _without(splice, balanced, balance, rows), weight, bias, target)
        if outliers is not None:
            outlier_weight = splice.constant((rows * factors)[:, balance.outliers].T, OUTLIER_WEIGHT)
            result = splice.op("Add", result, splice.op("MatMul", outliers, outlier_weight))
        splice.replace(layer.nodes, result)


def lower_token_product(splice: Splice, layer: Layer, precision: Precision, target: Target) -> None:
    """Each token is scaled to fill the 8 bits, and its row of the result is scaled back."""
    source = layer.inputs[0]
    weight = quantize_weight(
        layer.rows(), weight_format(precision, bounded_pairs=target.saturates), precision.weight_range
    )
    magnitudes = splice.op("Abs", source)
    if splice.opset >= 18:
        reach = splice.op("ReduceMax", magnitudes, integers([-1]))
    else:
        reach = splice.op("ReduceMax", magnitudes, axes=[-1])
    reach = splice.op("Max", reach, SMALLEST_SCALE)
    levels = _quantize(splice, splice.op("Div", source, reach), QuantParams(np.float32(1 / 127), np.uint8(128)))
    product = _static_product(splice, levels, weight, np.zeros(len(weight.values), np.float32), target)
    splice.replace(
        layer.nodes, _add_bias(splice, splice.op("Mul", product, reach), layer.bias_values(len(weight.values)))
    )


def lower_block_product(splice: Splice, layer: Layer, precision: Precision) -> None:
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


def _smooth(splice: Splice, source: ir.Value, balance: Balance, readers: Sequence[Layer]) -> ir.Value:
    if balance.factors is None:
        return source
    norm = scalable_norm(source, readers)
    if norm is None:
        return splice.op("Mul", source, splice.constant(1 / balance.factors, "smoothing"))
    for index, value in enumerate(norm.inputs):
        if index > 0 and (parameter := stored(value)) is not None:  # a new constant: the old one may be shared
            norm.replace_input_with(index, splice.constant(parameter.read() / balance.factors, "smoothed_norm"))
    return source


def _without(splice: Splice, source: ir.Value, balance: Balance, rows: np.ndarray) -> ir.Value:
    """Zeroes the outlier channels, which would otherwise widen a range found at run time."""
    if not balance.outliers.size:
        return source
    kept = np.ones(rows.shape[1], np.float32)
    kept[balance.outliers] = 0
    return splice.op("Mul", source, splice.constant(kept, "kept_channels"))


def _quantize(splice: Splice, source: ir.Value, grid: QuantParams) -> _Levels:
    scale, zero_point = splice.constant(grid.scale, "input_scale"), splice.constant(grid.zero_point, "input_zero_point")
    return _Levels(splice.op("QuantizeLinear", source, scale, zero_point), scale, zero_point)


def _quantize_at_run_time(splice: Splice, source: ir.Value) -> _Levels:
    return _Levels(*splice.node("DynamicQuantizeLinear", [source], outputs=3).outputs)


def _static_product(
    splice: Splice, levels: _Levels, weight: IntegerWeight, bias: np.ndarray, target: Target
) -> ir.Value:
    values, scales = _weight_constants(splice, weight)
    if target.portable:
        # Not Q/DQ pairs around a MatMul, which the runtime leaves in float for a matrix input or a shared weight.
        sums = splice.op("MatMulInteger", levels.values, values, levels.zero_point)
        product = splice.op(
            "Mul", splice.op("Cast", sums, to=ir.DataType.FLOAT), splice.op("Mul", levels.scale, scales)
        )
        return _add_bias(splice, product, bias)
    operands = (levels.values, values, levels.scale, scales, levels.zero_point)
    return splice.runtime_op("MatMulIntegerToFloat", *operands, *_fused_bias(splice, bias))


def _dynamic_product(
    splice: Splice, source: ir.Value, weight: IntegerWeight, bias: np.ndarray, target: Target
) -> ir.Value:
    if target.portable:
        return _static_product(splice, _quantize_at_run_time(splice, source), weight, bias, target)
    values, scales = _weight_constants(splice, weight)
    return splice.runtime_op("DynamicQuantizeMatMul", source, values, scales, *_fused_bias(splice, bias))


def _attend(
    splice: Splice,
    layer: Layer,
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


def _add_bias(splice: Splice, product: ir.Value, bias: np.ndarray) -> ir.Value:
    return splice.op("Add", product, splice.constant(bias, "bias")) if bias.any() else product
