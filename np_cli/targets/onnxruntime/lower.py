"""What ONNX Runtime adds to the standard lowering: its own operators, and ways around its optimizer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from np_cli.formats.integer_arrays import IntegerWeight, QuantParams, in_groups, pack_unsigned, quantize_weight
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import GROUP_SIZES, ActivationMode
from np_cli.machine.instruction_set import InstructionSet
from np_cli.models.onnx.layers import OnnxLayer
from np_cli.models.onnx.splice import Splice, Splicer, integers
from np_cli.models.operators import Operator
from np_cli.quantize.graph.kernels import INTEGERS_IN_AND_OUT
from np_cli.quantize.graph.onnx.lower import Lowering
from np_cli.quantize.graph.onnx.lower_linear import IntegerMatmul
from np_cli.quantize.graph.onnx.lower_weights import RECURRENT_WEIGHTS, as_type, int8_weight, read_operand
from np_cli.quantize.graph.precision import is_blocked
from np_cli.quantize.graph.qdq import lower_convolutions
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.summaries.graph_quantize import Kernel
from np_cli.targets.onnxruntime.lower_linear import Levels, quantize_input, write_matmul

_LSTM_OPERANDS = 8
_NORM_STARTS = ("LayerNormalization", "ReduceMean")  # before opset 17 a norm is written out, and the runtime finds it


@dataclass
class OrtLowering(Lowering):
    # The layers that read one tensor quantize it once.
    _levels: dict[tuple[ir.Value, ir.Graph | None, QuantParams], Levels] = field(default_factory=dict)

    def write_matmul(self, splicer: Splicer, matmul: IntegerMatmul) -> ir.Value | None:
        if matmul.params is None:
            return write_matmul(splicer, matmul, None, self.settings)
        if (key := (matmul.source, matmul.layer.head.graph, matmul.params)) not in self._levels:
            self._levels[key] = quantize_input(matmul.splice, matmul.source, matmul.params)
        return write_matmul(splicer, matmul, self._levels[key], self.settings)

    def lower_layer(self, splicer: Splicer, layer: OnnxLayer, kernel: Kernel, precision: Precision) -> None:
        splice = splicer.before(layer.head, layer.name)
        match kernel:
            case Kernel.BLOCKWISE_MATMUL:
                _lower_blockwise_matmul(splice, layer, precision)
            case Kernel.DYNAMIC_LSTM:
                _lower_dynamic_lstm(splice, layer, precision, self.settings)
            case Kernel.EMBEDDING if is_blocked(precision):
                _lower_blockwise_embedding(splice, layer, precision)
            case _:
                super().lower_layer(splicer, layer, kernel, precision)

    def finish(self, splicer: Splicer, layers: Sequence[OnnxLayer]) -> None:
        padded = {layer for layer in layers if layer.weight and _gains_from_padding(layer, self.settings)}
        lower_convolutions(splicer, layers, self.assignments, self.calibration, self.settings, padded)
        if any(self.assignments[layer.key].kernel in INTEGERS_IN_AND_OUT for layer in layers):
            _shield_float_layers(splicer, [layer for layer in layers if layer.head.graph is not None])
        if self.settings.techniques.separate_norms:
            _separate_norms(splicer.model)


def _lower_blockwise_matmul(splice: Splice, layer: OnnxLayer, precision: Precision) -> None:
    weight = quantize_weight(layer.rows(), precision.weights, precision.weight_range)
    blocks, scales, block_size = _packed_blocks(weight)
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


def _lower_blockwise_embedding(splice: Splice, layer: OnnxLayer, precision: Precision) -> None:
    assert layer.weight is not None
    table = quantize_weight(layer.rows(), precision.weights, precision.weight_range)
    blocks, scales, size = _packed_blocks(table)
    packed = splice.constant(blocks.reshape(len(blocks), -1), "weight")
    scale = splice.constant(scales, "weight_scale")
    layout = {"bits": table.format.bits, "block_size": size, "gather_axis": 0, "quantize_axis": 1}
    result = splice.runtime_op("GatherBlockQuantized", packed, layer.head.inputs[1], scale, **layout)
    if (width := table.values.shape[1]) % size:
        result = splice.op("Slice", result, integers([0]), integers([width]), integers([-1]))
    splice.replace(layer.nodes, as_type(splice, result, layer.weight.dtype))


def _packed_blocks(weight: IntegerWeight) -> tuple[np.ndarray, np.ndarray, int]:
    """The block kernels' layout: [rows, blocks, bytes], [rows, blocks] scales, and the block size.
    They know only groups, so a scale for a row or for the tensor is repeated in each of its blocks."""
    size = weight.format.group_size or GROUP_SIZES[-1]
    blocks = in_groups(weight.values, size)
    return pack_unsigned(blocks, weight.format.bits), np.broadcast_to(weight.scales, blocks.shape[:2]), size


def _lower_dynamic_lstm(splice: Splice, layer: OnnxLayer, precision: Precision, settings: QuantizeSettings) -> None:
    lstm = layer.head
    operands = [*lstm.inputs, *[None] * (_LSTM_OPERANDS - len(lstm.inputs))]
    for index, role in RECURRENT_WEIGHTS.items():
        floats = read_operand(lstm, index)
        weight = int8_weight(floats.reshape(-1, floats.shape[2]), precision, settings)
        scales = np.broadcast_to(weight.scales, (len(weight.values), 1)).reshape(floats.shape[:2])
        operands[index] = splice.constant(weight.values.reshape(floats.shape).swapaxes(1, 2), role)
        operands += (
            splice.constant(scales, f"{role}_scale"),
            splice.constant(np.zeros(scales.shape, np.int8), f"{role}_zero_point"),
        )
    attributes = {name: value for name, value in lstm.attributes.items() if name != "layout"}
    splice.replace_outputs(lstm, splice.runtime_node("DynamicQuantizeLSTM", operands, 3, **attributes).outputs)


def _gains_from_padding(layer: OnnxLayer, settings: QuantizeSettings) -> bool:
    """On x86 the runtime's direct convolution takes input channels in fours, and 16 or more outputs in eights.
    Other shapes go through a copy of every window."""
    outputs, inputs = (layer.weight_shape or ())[:2]
    is_wanted = settings.techniques.padded_channels and not settings.portable
    fits = outputs >= 16 and outputs % 8 == 0 and layer.groups == 1 and inputs % 4 == 3
    return is_wanted and fits and settings.quantized_for is not InstructionSet.ARM


def _shield_float_layers(splicer: Splicer, layers: Sequence[OnnxLayer]) -> None:
    """The runtime quantizes, unasked, a float layer that it finds between a DQ and a Q. A copy stops it."""
    for layer in layers:
        weighted = layer.weight and layer.head.op_type in ("Conv", "ConvTranspose", "Gemm")
        if weighted or (layer.operator is Operator.POOL and layer.obstacle):
            layer.head.replace_input_with(0, splicer.before(layer.head, layer.name).op("Sum", layer.inputs[0]))


def _separate_norms(model: ir.Model) -> None:
    """The runtime fuses Add and LayerNormalization into a kernel that takes three times as long as the two.
    It leaves Sum alone, which is the same addition."""
    for node in model.graph.all_nodes():
        shapes = [None if value is None else value.shape for value in node.inputs]
        residual = node.op_type == "Add" and not node.domain and all(shape and len(shape) == 3 for shape in shapes)
        if residual and any(reader.op_type in _NORM_STARTS for reader in node.successors()):
            node.op_type = "Sum"
