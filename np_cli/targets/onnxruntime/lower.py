"""Rewriting a float graph to run on the kernels that its layers were assigned."""

from collections import defaultdict

import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateHashedInitializersPass, RemoveUnusedNodesPass

from np_cli.models.onnx.layers import Layer, find_layers
from np_cli.models.onnx.opset import raise_opset
from np_cli.models.onnx.splice import Splicer
from np_cli.progress import Progress
from np_cli.quantize.graph.calibrate import Calibration
from np_cli.quantize.graph.kernels import ONE_INPUT_RANGE, Assignments, Kernel
from np_cli.targets.onnxruntime.lower_convolution import lower_convolutions
from np_cli.targets.onnxruntime.lower_linear import lower_block_product, lower_products, lower_token_product
from np_cli.targets.onnxruntime.lower_weights import Target, lower_lookup, lower_stored

INT4_OPSET = 21
_NORM_STARTS = ("LayerNormalization", "ReduceMean")  # before opset 17 a norm is written out, and the runtime finds it


def lower(
    model: ir.Model, assignments: Assignments, calibration: Calibration, target: Target, progress: Progress
) -> ir.Model:
    """Returns a new model. The float one is left as it is, so that a search can lower it again."""
    model = model.clone()
    layers, splicer = find_layers(model), Splicer(model)
    # Planned first, because lowering a layer detaches its nodes.
    work = [(layer, assignments[layer.key]) for layer in layers if layer.weight is not None]
    readers: defaultdict[tuple[ir.Value, ir.Graph | None], list[Layer]] = defaultdict(list)
    for layer, assignment in work:
        if assignment.kernel in ONE_INPUT_RANGE:
            readers[layer.inputs[0], layer.head.graph].append(layer)
    sharing_input = {group[0]: group for group in readers.values()}

    for done, (layer, assignment) in enumerate(work):
        progress("Quantizing weights", done, len(work))
        precision = assignment.precision
        if precision is None or layer.head.graph is None:
            continue
        splice = splicer.before(layer.head, layer.name)
        match assignment.kernel:
            case Kernel.STATIC_PRODUCT | Kernel.DYNAMIC_PRODUCT:
                lower_products(splicer, sharing_input[layer], assignments, calibration, target)
            case Kernel.TOKEN_PRODUCT:
                lower_token_product(splice, layer, precision, target)
            case Kernel.BLOCK_PRODUCT:
                lower_block_product(splice, layer, precision)
            case Kernel.LOOKUP:
                lower_lookup(splice, layer, precision)
            case Kernel.STORED:
                lower_stored(splice, layer, precision)
    lower_convolutions(splicer, layers, assignments, calibration, target)
    if target.techniques.separate_norms:
        _separate_norms(model)

    RemoveUnusedNodesPass()(model)
    sources = [layer.weight.source for layer, _ in work if layer.weight is not None]
    if len(set(sources)) < len(sources):  # a shared weight stays shared where its copies came out equal
        DeduplicateHashedInitializersPass()(model)
    has_int4 = any(value.dtype is ir.DataType.INT4 for value in model.graph.initializers.values())
    return raise_opset(model, INT4_OPSET) if has_int4 else model


def _separate_norms(model: ir.Model) -> None:
    """The runtime fuses Add and LayerNormalization into a kernel that takes three times as long as the two.
    It leaves Sum alone, which is the same addition."""
    for node in model.graph.all_nodes():
        shapes = [None if value is None else value.shape for value in node.inputs]
        residual = node.op_type == "Add" and not node.domain and all(shape and len(shape) == 3 for shape in shapes)
        if residual and any(reader.op_type in _NORM_STARTS for reader in node.successors()):
            node.op_type = "Sum"
