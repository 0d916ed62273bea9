"""Rewriting a float graph to run on the kernels that its layers were assigned."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateHashedInitializersPass, RemoveUnusedNodesPass

from np_cli.machine.instruction_set import InstructionSet
from np_cli.models.onnx.layers import OnnxLayer, find_layers
from np_cli.models.onnx.opset import raise_opset
from np_cli.models.onnx.sharing import has_bodies, store_once
from np_cli.models.onnx.splice import Splicer
from np_cli.models.operators import Operator
from np_cli.progress import Progress
from np_cli.quantize.graph.calibrate import Calibration
from np_cli.quantize.graph.kernels import INTEGERS_IN_AND_OUT, PER_TENSOR_MATMULS, Assignment, Assignments
from np_cli.quantize.graph.observe import input_taps
from np_cli.quantize.graph.qdq import lower_convolutions
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.summaries.graph_quantize import Kernel
from np_cli.targets.onnxruntime.lower_linear import lower_blockwise_matmul, lower_matmuls, lower_per_token_matmul
from np_cli.targets.onnxruntime.lower_recurrent import lower_dynamic_lstm, lower_recurrent_weights
from np_cli.targets.onnxruntime.lower_weights import for_int8_kernels, lower_embedding, lower_weight_only

INT4_OPSET = 21
_NORM_STARTS = ("LayerNormalization", "ReduceMean")  # before opset 17 a norm is written out, and the runtime finds it


def lower(
    model: ir.Model, assignments: Assignments, calibration: Calibration, settings: QuantizeSettings, progress: Progress
) -> ir.Model:
    """Returns a new model. The float one is left as it is, so that a search can lower it again."""
    model = model.clone()
    layers, splicer = find_layers(model), Splicer(model)
    # Planned first, because lowering a layer detaches its nodes.
    work = [(layer, assignments[layer.key]) for layer in layers if layer.weight is not None]
    readers: defaultdict[tuple[ir.Value, ir.Graph | None], list[OnnxLayer]] = defaultdict(list)
    for layer, assignment in work:
        if assignment.kernel in PER_TENSOR_MATMULS:
            readers[layer.inputs[0], layer.head.graph].append(layer)
    sharing_input = {group[0]: group for group in readers.values()}
    tied = _tied_embeddings(work, calibration)

    for done, (layer, assignment) in enumerate(work):
        progress("Quantizing weights", done, len(work))
        precision = assignment.precision
        if precision is None or layer.head.graph is None:
            continue
        splice = splicer.before(layer.head, layer.name)
        match assignment.kernel:
            case Kernel.STATIC_MATMUL | Kernel.DYNAMIC_MATMUL:
                lower_matmuls(splicer, sharing_input[layer], assignments, calibration, settings)
            case Kernel.PER_TOKEN_MATMUL:
                lower_per_token_matmul(splice, layer, precision, settings)
            case Kernel.BLOCKWISE_MATMUL:
                lower_blockwise_matmul(splice, layer, precision)
            case Kernel.DYNAMIC_LSTM:
                lower_dynamic_lstm(splice, layer, precision, settings)
            case Kernel.EMBEDDING:
                lower_embedding(splice, layer, for_int8_kernels(precision, settings) if layer in tied else precision)
            case Kernel.WEIGHT_ONLY if layer.operator is Operator.RECURRENT:
                lower_recurrent_weights(splice, layer, precision)
            case Kernel.WEIGHT_ONLY:
                lower_weight_only(splice, layer, precision)
    padded = {layer for layer, _ in work if _gains_from_padding(layer, settings)}
    lower_convolutions(splicer, layers, assignments, calibration, settings, padded)
    if any(assignments[layer.key].kernel in INTEGERS_IN_AND_OUT for layer in layers):
        _shield_float_layers(splicer, [layer for layer in layers if layer.head.graph is not None])
    if settings.techniques.separate_norms:
        _separate_norms(model)

    RemoveUnusedNodesPass()(model)
    sources = [layer.weight.source for layer, _ in work if layer.weight is not None]
    if len(set(sources)) < len(sources):  # a shared weight stays shared where its copies came out equal
        DeduplicateHashedInitializersPass()(model)
    if tied or has_bodies(model):
        store_once(model)
    has_int4 = any(value.dtype is ir.DataType.INT4 for value in model.graph.initializers.values())
    return raise_opset(model, INT4_OPSET) if has_int4 else model


def _tied_embeddings(work: Sequence[tuple[OnnxLayer, Assignment]], calibration: Calibration) -> set[OnnxLayer]:
    """The tables that equal the weight of an uncalibrated INT8 head. Rounded as that is, they share its integers."""
    heads = [
        (layer, assignment.precision.weights)
        for layer, assignment in work
        if assignment.precision
        and assignment.kernel in (*PER_TENSOR_MATMULS, Kernel.PER_TOKEN_MATMUL)
        and input_taps(layer)[0] not in calibration.statistics
    ]
    return {
        table
        for table, assignment in work
        if assignment.precision and assignment.kernel is Kernel.EMBEDDING
        for head, format in heads
        if format == assignment.precision.weights
        and sorted(head.weight_shape or ()) == sorted(table.weight_shape or ())
        if np.array_equal(head.rows(), table.rows())
    }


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
