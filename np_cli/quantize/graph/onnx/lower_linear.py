"""Linear layers as integer matmuls. Only the input is quantized: the output stays in float, outliers and all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from np_cli.formats.integer_arrays import SMALLEST_SCALE, IntegerWeight, QuantParams
from np_cli.formats.precision import Precision
from np_cli.models.onnx.constants import float_constant
from np_cli.models.onnx.layers import OUTLIER_WEIGHT, OnnxLayer
from np_cli.models.onnx.splice import Splice, Splicer, integers
from np_cli.quantize.graph.calibrate import Calibration
from np_cli.quantize.graph.kernels import Assignments
from np_cli.quantize.graph.observe import Tap
from np_cli.quantize.graph.onnx.lower_weights import int8_weight
from np_cli.quantize.graph.precision import static_range
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.quantize.graph.smoothing import NO_SMOOTHING, Smoothing
from np_cli.summaries.graph_quantize import Kernel


@dataclass(frozen=True)
class IntegerMatmul:
    """All the numbers of one linear layer. A target only writes them down."""

    layer: OnnxLayer
    splice: Splice
    source: ir.Value  # smoothed
    params: QuantParams | None  # None if the range is found at run time
    weight: IntegerWeight
    bias: np.ndarray
    outliers: np.ndarray  # the input channels that go through a float matmul, and whose weights here are zero
    is_whole: bool  # its result is the layer's, with nothing left to add or scale


WriteMatmul = Callable[[IntegerMatmul], ir.Value | None]
"""Gives the float result, or None once it has replaced the layer itself."""


def lower_matmuls(
    splicer: Splicer,
    layers: Sequence[OnnxLayer],
    assignments: Assignments,
    calibration: Calibration,
    settings: QuantizeSettings,
    write: WriteMatmul,
) -> None:
    """Lowers static and dynamic matmuls that read one tensor, which is then smoothed once for all."""
    source = layers[0].inputs[0]
    tap = Tap(str(source.name), -1)
    smoothing, statistics = calibration.smoothing(tap), calibration.statistics.get(tap)
    entry = splicer.before(layers[0].head, layers[0].name)
    smoothed = _smooth(entry, source, smoothing, layers)
    outliers = entry.op("Gather", smoothed, smoothing.outliers, axis=-1) if smoothing.outliers.size else None
    factors = np.float32(1) if smoothing.factors is None else smoothing.factors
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
        params = None
        if kernel is Kernel.STATIC_MATMUL:
            covered = calibration.range(tap, static_range(precision, layer.operator))
            if settings.generates and precision.activation_range is None:
                covered = calibration.range_with_headroom(tap)
            params = QuantParams.covering(covered)
        matmul = IntegerMatmul(layer, splice, smoothed, params, weight, bias, smoothing.outliers, outliers is None)
        if (result := write(matmul)) is None:
            continue
        if outliers is not None:
            outlier_weight = splice.constant((rows * factors)[:, smoothing.outliers].T, OUTLIER_WEIGHT)
            result = splice.op("Add", result, splice.op("MatMul", outliers, outlier_weight))
        splice.replace(layer.nodes, result)


def lower_per_token_matmul(
    splice: Splice, layer: OnnxLayer, precision: Precision, settings: QuantizeSettings, write: WriteMatmul
) -> None:
    """Each token is scaled to fill the 8 bits, and its row of the result is scaled back."""
    source = layer.inputs[0]
    weight = int8_weight(layer.rows(), precision, settings)
    magnitudes, bias = splice.op("Abs", source), layer.bias_values(len(weight.values))
    if splice.opset >= 18:
        amax = splice.op("ReduceMax", magnitudes, integers([-1]))
    else:
        amax = splice.op("ReduceMax", magnitudes, axes=[-1])
    amax = splice.op("Max", amax, SMALLEST_SCALE)
    scaled, params = splice.op("Div", source, amax), QuantParams(np.float32(1 / 127), np.uint8(128))
    matmul = write(
        IntegerMatmul(layer, splice, scaled, params, weight, np.zeros_like(bias), NO_SMOOTHING.outliers, False)
    )
    splice.replace(layer.nodes, add_bias(splice, splice.op("Mul", matmul, amax), bias))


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


def add_bias(splice: Splice, matmul: ir.Value, bias: np.ndarray) -> ir.Value:
    return splice.op("Add", matmul, splice.constant(bias, "bias")) if bias.any() else matmul
