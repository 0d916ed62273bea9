"""Operators that hold a weight among other work, taken apart so that the weight is in an ordinary layer.

They come from ONNX Runtime's own optimizer. A runtime fuses the float parts again when it loads the result.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx.constants import float_constant
from np_cli.models.onnx.layers import ATTENTION
from np_cli.models.onnx.splice import MICROSOFT, Splice, Splicer, integers
from np_cli.optimize.handlers.matmul import einsum_labels
from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import attribute, operands, optional, require

Results = Sequence[ir.Value | None] | None
"""What stands for each of a node's outputs; None leaves the node as it is."""

_ACTIVATION_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}
_PLAIN_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign")


def separate_fused_operators(model: ir.Model) -> None:
    splicer = Splicer(model)
    for node in [node for node in model.graph.all_nodes() if node.domain == MICROSOFT and node.op_type in _SEPARATORS]:
        splice = splicer.before(node)
        if (results := _SEPARATORS[node.op_type](splice, node)) is not None:
            splice.replace_outputs(node, results)


def einsum_as_linear(g: Editor, node: ir.Node) -> ir.Value:
    """An `Einsum` of an activation and a weight, with any number of axes on either side, as one `MatMul`."""
    require(len(node.inputs) == 2, "not two operands")
    x, weight = g.with_constant(node)
    *terms, result = einsum_labels(attribute(node, "equation"), *map(g.rank, operands(node)))
    x_labels, weight_labels = terms if x is node.inputs[0] else terms[::-1]
    summed = [label for label in x_labels if label in weight_labels]
    rows, columns = ([label for label in each if label not in summed] for each in (x_labels, weight_labels))
    require(all(len(set(term)) == len(term) for term in terms), "it takes a diagonal")
    require(summed and rows and columns and sorted(rows + columns) == sorted(result), "not a linear layer")
    sizes = dict(zip(weight_labels, g.fixed_shape(weight), strict=True))
    require(all(g.shape(x)[x_labels.index(label)] == sizes[label] for label in summed), "an axis may broadcast")

    inputs, outputs = (math.prod(sizes[label] for label in each) for each in (summed, columns))
    matrix = g.array(weight).transpose([weight_labels.index(label) for label in summed + columns])
    x = g.transpose(x, [x_labels.index(label) for label in rows + summed])
    flat = g.op("Reshape", x, [0] * len(rows) + [inputs])
    product = g.op("MatMul", flat, g.constant(matrix.reshape(inputs, outputs), weight.name))
    spread = g.op("Reshape", product, [0] * len(rows) + [sizes[label] for label in columns])
    return g.transpose(spread, [(rows + columns).index(label) for label in result])


def _matmul(splice: Splice, node: ir.Node) -> Results:
    weight = float_constant(node.inputs[1])
    if weight is None or len(weight.shape) != 2 or any(attribute(node, f"trans{x}") for x in ("A", "BatchA", "BatchB")):
        return None
    matrix = (weight.read().T if attribute(node, "transB") else weight.read()) * attribute(node, "alpha", 1.0)
    return [splice.op("MatMul", node.inputs[0], splice.constant(matrix.astype(weight.dtype.numpy()), "weight"))]


def _gemm(splice: Splice, node: ir.Node) -> Results:
    parameters = [attribute(node, f"activation_{name}") for name in ("alpha", "beta")]
    return _with_activation(splice, node, parameters, lambda: splice.op("Gemm", *node.inputs, **_own_attributes(node)))


def _convolution(splice: Splice, node: ir.Node) -> Results:
    def convolve() -> ir.Value:
        result = splice.op("Conv", *filter(None, node.inputs[:3]), **_own_attributes(node))
        return result if optional(node, 3) is None else splice.op("Add", result, optional(node, 3))

    return _with_activation(splice, node, attribute(node, "activation_params", ()), convolve)


def _own_attributes(node: ir.Node) -> dict[str, ir.Attr]:
    return {name: value for name, value in node.attributes.items() if not name.startswith("activation")}


def _with_activation(
    splice: Splice, node: ir.Node, parameters: Sequence[float | None], layer: Callable[[], ir.Value]
) -> Results:
    activation = attribute(node, "activation")
    if not activation:
        return [layer()]
    if activation == "Clip":
        return [splice.op("Clip", layer(), *map(np.float32, parameters))]
    if activation not in (*_PLAIN_ACTIVATIONS, *_ACTIVATION_PARAMETERS):
        return None
    named = zip(_ACTIVATION_PARAMETERS.get(activation, ()), parameters, strict=False)
    return [splice.op(activation, layer(), **{name: value for name, value in named if value is not None})]


def _attention(splice: Splice, node: ir.Node) -> Results:
    """Lowering joins the layer and the attention again, in one integer kernel."""
    source, weight, bias, mask, past, score_bias = (optional(node, index) for index in range(6))
    matrix = float_constant(weight)
    has_cache = past is not None or any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    if matrix is None or has_cache or attribute(node, "do_rotary") or not _suits_multi_head_attention(mask):
        return None
    widths = attribute(node, "qkv_hidden_sizes") or [matrix.shape[1] // 3] * 3
    joined = splice.op("MatMul", source, weight)
    joined = joined if bias is None else splice.op("Add", joined, bias)
    parts = splice.node("Split", [joined, integers(widths)], outputs=3, axis=-1).outputs
    for part, width in zip(parts, widths, strict=True):
        part.type, part.shape = ir.TensorType(matrix.dtype), ir.Shape([None, None, width])
    kept = ("num_heads", "scale", "mask_filter_value", "unidirectional")
    attributes = {name: value for name, value in node.attributes.items() if name in kept}
    return [splice.runtime_op(ATTENTION, *parts, None, mask, score_bias, **attributes)]


def _suits_multi_head_attention(mask: ir.Value | None) -> bool:
    """It takes a mask of keys, or each text's length. `Attention` also takes starts and ends, and four axes."""
    if mask is None or (mask.shape is not None and len(mask.shape) in (2, 3)):
        return True
    producer = mask.producer()
    return producer is not None and producer.op_type in ("EmbedLayerNormalization", "ReduceSum", "Cast")


def _embeddings(splice: Splice, node: ir.Node) -> Results:
    ids, segment_ids, words, positions, segments, gain, bias, mask, position_ids = (
        optional(node, index) for index in range(9)
    )
    if mask is None and len(node.outputs) > 1 and node.outputs[1].uses():
        return None
    if position_ids is None:
        length = splice.op("Gather", splice.op("Shape", ids), np.int64(1))
        position_ids = splice.op("Unsqueeze", splice.op("Range", np.int64(0), length, np.int64(1)), integers([0]))
    tokens = splice.op("Gather", words, ids)
    if segments is not None:
        tokens = splice.op("Add", tokens, splice.op("Gather", segments, segment_ids))
    places = splice.op("Gather", positions, position_ids)
    epsilon = attribute(node, "epsilon", 1e-12)
    return [
        splice.runtime_op("SkipLayerNormalization", tokens, places, gain, bias, epsilon=epsilon),
        None if mask is None else splice.op("ReduceSum", mask, integers([1]), keepdims=0),
        splice.op("Add", tokens, places),
    ]


_SEPARATORS: dict[str, Callable[[Splice, ir.Node], Results]] = {
    "FusedMatMul": _matmul,
    "FusedGemm": _gemm,
    "FusedConv": _convolution,
    "Attention": _attention,
    "EmbedLayerNormalization": _embeddings,
}
