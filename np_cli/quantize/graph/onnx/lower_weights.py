"""Integer weights: embedding tables, and weight-only layers, which still compute in float."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx_ir as ir

from np_cli.formats.integer_arrays import IntegerWeight, in_groups, quantize_weight
from np_cli.formats.integers import BoundedPairs
from np_cli.formats.precision import Precision
from np_cli.models.onnx.constants import float_constant
from np_cli.models.onnx.layers import OnnxLayer
from np_cli.models.onnx.splice import Splice, integers
from np_cli.models.operators import Operator
from np_cli.quantize.graph.settings import QuantizeSettings

RECURRENT_WEIGHTS = {1: "weight", 2: "recurrent_weight"}  # by operand; each is [directions, gates * hidden, inputs]


def for_int8_kernels(precision: Precision, settings: QuantizeSettings) -> Precision:
    """With weights that the integer kernels of the stated instruction set cannot overflow on."""
    bounded = replace(precision, weights=replace(precision.weights, element=BoundedPairs()))
    return bounded if settings.quantized_for.saturates else precision


def int8_weight(rows: np.ndarray, precision: Precision, settings: QuantizeSettings) -> IntegerWeight:
    return quantize_weight(rows, for_int8_kernels(precision, settings).weights, precision.weight_range)


def lower_embedding(splice: Splice, layer: OnnxLayer, precision: Precision) -> None:
    """Of INT8 rows. Only those that are looked up are ever turned back into floats."""
    assert layer.weight is not None
    table, indices = quantize_weight(layer.rows(), precision.weights, precision.weight_range), layer.head.inputs[1]
    rows = splice.op("Gather", splice.constant(table.values, "weight"), indices)
    if table.scales.size == 1:
        scale = splice.constant(table.scales.squeeze(), "weight_scale")
    else:
        scale = splice.op("Gather", splice.constant(table.scales, "weight_scale"), indices)
    result = splice.op("Mul", splice.op("Cast", rows, to=ir.DataType.FLOAT), scale)
    splice.replace(layer.nodes, as_type(splice, result, layer.weight.dtype))


def lower_recurrent_weights(splice: Splice, layer: OnnxLayer, precision: Precision) -> None:
    """Integers in the file, which the runtime expands at load."""
    assert layer.weight is not None
    for index, role in RECURRENT_WEIGHTS.items():
        floats = read_operand(layer.head, index)
        weight = quantize_weight(floats.reshape(-1, floats.shape[2]), precision.weights, precision.weight_range)
        values = splice.constant(weight.values.astype(ml_dtypes.int4 if weight.format.bits == 4 else np.int8), role)
        scales = splice.constant(weight.scales, f"{role}_scale")
        if size := weight.format.group_size:
            scales = splice.op("Gather", scales, np.arange(floats.shape[2], dtype=np.int32) // size, axis=1)
        rows = splice.op("Mul", splice.op("Cast", values, to=ir.DataType.FLOAT), scales)
        expanded = splice.op("Reshape", rows, integers(floats.shape))
        layer.head.replace_input_with(index, as_type(splice, expanded, layer.weight.dtype))


def read_operand(node: ir.Node, index: int) -> np.ndarray:
    constant = float_constant(node.inputs[index])
    assert constant is not None
    return constant.read()


def lower_weight_only(splice: Splice, layer: OnnxLayer, precision: Precision) -> None:
    """Cast and Mul, which the runtime folds at load. It would run a DequantizeLinear on every call."""
    assert layer.weight is not None
    weight = quantize_weight(layer.rows(), precision.weights, precision.weight_range)
    if weight.format.group_size is None:
        scales = splice.constant(_along_outputs(layer, weight.scales), "weight_scale")
        expanded = _scaled(splice, layer.as_weight(weight.values), weight, scales)
    elif layer.operator in (Operator.LINEAR, Operator.EMBEDDING):
        expanded = _rows_in_groups(splice, weight)
        expanded = splice.op("Transpose", expanded, perm=[1, 0]) if layer.operator is Operator.LINEAR else expanded
    else:
        expanded = _scaled(splice, layer.as_weight(weight.values), weight, _group_scales(splice, layer, weight))
    layer.head.replace_input_with(
        int(layer.operator is not Operator.EMBEDDING), as_type(splice, expanded, layer.weight.dtype)
    )
    for folded in ("alpha", "transB"):  # a Gemm's, which `rows` has applied
        layer.head.attributes.pop(folded, None)


def _scaled(splice: Splice, values: np.ndarray, weight: IntegerWeight, scales: ir.Value) -> ir.Value:
    stored = splice.constant(values.astype(ml_dtypes.int4 if weight.format.bits == 4 else np.int8), "weight")
    return splice.op("Mul", splice.op("Cast", stored, to=ir.DataType.FLOAT), scales)


def _rows_in_groups(splice: Splice, weight: IntegerWeight) -> ir.Value:
    """From [rows, groups, size]: the form in which a runtime can keep the integers packed."""
    assert weight.format.group_size is not None
    groups, (rows, columns) = in_groups(weight.values, weight.format.group_size), weight.values.shape
    scaled = _scaled(splice, groups, weight, splice.constant(weight.scales[..., None], "weight_scale"))
    flat = splice.op("Reshape", scaled, integers([rows, groups[0].size]))
    return flat if groups[0].size == columns else splice.op("Slice", flat, *map(integers, ([0], [columns], [1])))


def _along_outputs(layer: OnnxLayer, scales: np.ndarray) -> np.ndarray:
    assert layer.weight is not None
    shape = [1] * len(layer.weight.shape)
    shape[1 if layer.operator in (Operator.LINEAR, Operator.CONV_TRANSPOSE) else 0] = -1
    return scales.reshape(shape)


def _group_scales(splice: Splice, layer: OnnxLayer, weight: IntegerWeight) -> ir.Value:
    """Each weight's scale, gathered from its row's groups."""
    assert weight.format.group_size is not None
    rows, columns = weight.values.shape
    groups = layer.as_weight(np.broadcast_to(np.arange(columns) // weight.format.group_size, (rows, columns)))
    outputs_second = layer.operator is Operator.CONV_TRANSPOSE
    of_one_row = groups[:, 0] if outputs_second else groups[0]
    scales = splice.op("Gather", splice.constant(weight.scales, "weight_scale"), of_one_row.astype(np.int32), axis=1)
    return splice.op("Transpose", scales, perm=[1, 0, *range(2, groups.ndim)]) if outputs_second else scales


def as_type(splice: Splice, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    return value if dtype is ir.DataType.FLOAT else splice.op("Cast", value, to=dtype)
