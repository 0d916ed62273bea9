"""The two weights of an LSTM, GRU or RNN. The runtime has an integer kernel for the LSTM alone."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from np_cli.formats.integer_arrays import quantize_weight
from np_cli.formats.precision import Precision
from np_cli.models.onnx.constants import float_constant
from np_cli.models.onnx.layers import OnnxLayer
from np_cli.models.onnx.splice import Splice, integers
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.targets.onnxruntime.lower_weights import as_type, int8_weight

_WEIGHTS = {1: "weight", 2: "recurrent_weight"}  # by operand; each is [directions, gates * hidden, inputs]
_LSTM_OPERANDS = 8


def lower_dynamic_lstm(splice: Splice, layer: OnnxLayer, precision: Precision, settings: QuantizeSettings) -> None:
    lstm = layer.head
    operands = [*lstm.inputs, *[None] * (_LSTM_OPERANDS - len(lstm.inputs))]
    for index, role in _WEIGHTS.items():
        floats = _read(lstm, index)
        weight = int8_weight(floats.reshape(-1, floats.shape[2]), precision, settings)
        scales = np.broadcast_to(weight.scales, (len(weight.values), 1)).reshape(floats.shape[:2])
        operands[index] = splice.constant(weight.values.reshape(floats.shape).swapaxes(1, 2), role)
        operands += (
            splice.constant(scales, f"{role}_scale"),
            splice.constant(np.zeros(scales.shape, np.int8), f"{role}_zero_point"),
        )
    attributes = {name: value for name, value in lstm.attributes.items() if name != "layout"}
    splice.replace_outputs(lstm, splice.runtime_node("DynamicQuantizeLSTM", operands, 3, **attributes).outputs)


def lower_recurrent_weights(splice: Splice, layer: OnnxLayer, precision: Precision) -> None:
    """Integers in the file, which the runtime expands at load."""
    assert layer.weight is not None
    for index, role in _WEIGHTS.items():
        floats = _read(layer.head, index)
        weight = quantize_weight(floats.reshape(-1, floats.shape[2]), precision.weights, precision.weight_range)
        values = splice.constant(weight.values.astype(ml_dtypes.int4 if weight.format.bits == 4 else np.int8), role)
        scales = splice.constant(weight.scales, f"{role}_scale")
        if size := weight.format.group_size:
            scales = splice.op("Gather", scales, np.arange(floats.shape[2], dtype=np.int32) // size, axis=1)
        rows = splice.op("Mul", splice.op("Cast", values, to=ir.DataType.FLOAT), scales)
        expanded = splice.op("Reshape", rows, integers(floats.shape))
        layer.head.replace_input_with(index, as_type(splice, expanded, layer.weight.dtype))


def _read(node: ir.Node, index: int) -> np.ndarray:
    constant = float_constant(node.inputs[index])
    assert constant is not None
    return constant.read()
