"""Linear layers in ONNX Runtime's integer matmuls."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from np_cli.formats.integer_arrays import IntegerWeight, QuantParams
from np_cli.models.onnx.layers import OnnxLayer, attention_after
from np_cli.models.onnx.splice import Splice, Splicer
from np_cli.quantize.graph.onnx.lower_linear import IntegerMatmul, add_bias
from np_cli.quantize.graph.settings import QuantizeSettings


@dataclass(frozen=True)
class Levels:
    """An activation as unsigned bytes."""

    values: ir.Value
    scale: ir.Value
    zero_point: ir.Value


def write_matmul(
    splicer: Splicer, matmul: IntegerMatmul, levels: Levels | None, settings: QuantizeSettings
) -> ir.Value | None:
    layer, splice, weight, bias = matmul.layer, matmul.splice, matmul.weight, matmul.bias
    if matmul.is_whole and not settings.portable and (chain := attention_after(layer)):
        # Before the attention, not the layer, since its mask may be computed in between.
        _attend(splicer.before(chain[-1], layer.name), layer, chain, levels or matmul.source, weight, bias)
        return None
    if levels is not None:
        return _static_matmul(splice, levels, weight, bias, settings)
    return _dynamic_matmul(splice, _without_outliers(matmul), weight, bias, settings)


def _without_outliers(matmul: IntegerMatmul) -> ir.Value:
    """Zeroes those channels, which would otherwise widen a range found at run time."""
    if not matmul.outliers.size:
        return matmul.source
    kept = np.ones(matmul.weight.values.shape[1], np.float32)
    kept[matmul.outliers] = 0
    return matmul.splice.op("Mul", matmul.source, matmul.splice.constant(kept, "kept_channels"))


def quantize_input(splice: Splice, source: ir.Value, params: QuantParams) -> Levels:
    scale, zero_point = (
        splice.constant(params.scale, "input_scale"),
        splice.constant(params.zero_point, "input_zero_point"),
    )
    return Levels(splice.op("QuantizeLinear", source, scale, zero_point), scale, zero_point)


def _quantize_at_run_time(splice: Splice, source: ir.Value) -> Levels:
    return Levels(*splice.node("DynamicQuantizeLinear", [source], outputs=3).outputs)


def _static_matmul(
    splice: Splice, levels: Levels, weight: IntegerWeight, bias: np.ndarray, settings: QuantizeSettings
) -> ir.Value:
    values, scales = _weight_constants(splice, weight)
    if settings.portable:
        # Not Q/DQ pairs around a MatMul, which the runtime leaves in float for a matrix input or a shared weight.
        sums = splice.op("MatMulInteger", levels.values, values, levels.zero_point)
        matmul = splice.op("Mul", splice.op("Cast", sums, to=ir.DataType.FLOAT), splice.op("Mul", levels.scale, scales))
        return add_bias(splice, matmul, bias)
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
    source: Levels | ir.Value,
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
