"""Rewrites that keep the float result, and leave each layer in the one form that the later stages know."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from np_cli.errors import InputError, StepError
from np_cli.models.onnx.half import has_half_weights, widen
from np_cli.models.onnx.layers import OnnxLayer, find_layers, freeze_weights, is_dilated, is_row, only_reader
from np_cli.models.onnx.modules import members, parts, set_members
from np_cli.models.onnx.opset import raise_opset
from np_cli.models.onnx.splice import MICROSOFT, Splice, Splicer, integers
from np_cli.models.operators import Operator
from np_cli.optimize.groundwork import groundwork_rules
from np_cli.optimize.rewrite.driver import Driver, RuleError
from np_cli.optimize.rewrite.rules import Phase, RewriteRule
from np_cli.quantize.graph.decide import RuleMatcher
from np_cli.quantize.graph.onnx.prepare_fused import einsum_as_linear, separate_fused_operators
from np_cli.quantize.graph.onnx.prepare_norms import fuse_layer_norm
from np_cli.quantize.graph.onnx.prepare_tokens import hoist_token_slice, split_before_heads
from np_cli.quantize.graph.precision import possible_precisions
from np_cli.quantize.graph.qdq import modernize
from np_cli.quantize.graph.settings import QuantizeSettings

FROM_TOKENIZER = "np.from_tokenizer"  # in the `meta` of an input that holds only zeros and ones
_RESHAPING = ("Reshape", "Flatten", "Transpose", "Shape")


@dataclass(frozen=True)
class Prepared:
    model: ir.Model
    removed_inputs: list[str]  # weights that were inputs too
    is_widened: bool  # from float16


def prepare(
    model: ir.Model,
    settings: QuantizeSettings,
    attention_rules: Sequence[RewriteRule] = (),
    *,
    has_tokenizer: bool = False,
) -> Prepared:
    """`attention_rules` fuse attention into the runtime's own operator. The model must not be used afterwards."""
    model = modernize(model)
    removed_inputs = freeze_weights(model)
    is_widened = any(each and each.activations for each in possible_precisions(settings)) and has_half_weights(model)
    if is_widened:
        widen(model)
    separate_fused_operators(model)
    wanted = _rewrite(model, settings, attention_rules, has_tokenizer)
    if wanted > model.opset_imports[""] and not settings.portable:
        with suppress(InputError):  # the norms then stay written out
            model = raise_opset(model.clone(), wanted)
            _rewrite(model, settings, attention_rules, has_tokenizer)
    splicer = Splicer(model)
    _rename_repeats(model, splicer)
    matcher = RuleMatcher(member for node in model.graph.all_nodes() for member in members(node))
    for layer in find_layers(model):
        if layer.head.op_type == "AveragePool" and not is_dilated(layer.head):
            layer.head.attributes.pop("dilations", None)  # the integer kernel refuses even ones
        if layer.weight is None:
            continue
        splice = splicer.before(layer.head, layer.name)
        if len({matcher.decide(layer.operator, part.members, settings).precision for part in layer.parts}) > 1:
            _separate_parts(splice, layer)
        elif layer.head.op_type == "Gemm":
            _simplify_gemm(splice, layer)
        elif settings.techniques.patch_convolutions and _embeds_patches(layer):
            _patches_as_matmul(splice, layer)
    RemoveUnusedNodesPass()(model)
    return Prepared(model, removed_inputs, is_widened)


def _rewrite(
    model: ir.Model, settings: QuantizeSettings, attention_rules: Sequence[RewriteRule], has_tokenizer: bool
) -> int:
    """Returns the opset in which all of it could have been rewritten."""
    for value in model.graph.inputs:
        value.meta[FROM_TOKENIZER] = has_tokenizer and value.name == "attention_mask"
    rules = groundwork_rules()
    ours = [
        RewriteRule("einsum_as_linear", Phase.FUSE, ("Einsum",), einsum_as_linear, False),
        RewriteRule("fuse_layer_norm", Phase.FUSE, ("Sqrt",), fuse_layer_norm, False),
    ]
    if attention_rules or settings.techniques.read_tokens_only:
        ours.append(
            RewriteRule("fused_attention and read_tokens_only", Phase.FUSE, ("Split",), split_before_heads, False)
        )
    if settings.techniques.read_tokens_only:
        ours.append(RewriteRule("read_tokens_only", Phase.FUSE, ("Slice",), hoist_token_slice, False))
    try:
        driver = Driver(model, [*rules, *ours, *attention_rules])
        driver.simplify()
        driver.finish()
    except RuleError as error:
        raise StepError(str(error), "This is a fault in np. If it names a technique, switch that off.") from error
    if any(node.domain == MICROSOFT for node in model.graph.all_nodes()):
        model.opset_imports.setdefault(MICROSOFT, 1)
    for node in model.graph.all_nodes():  # a layer that lost a part answers only to the parts that it kept
        if node.op_type == "MatMul" and (owners := [member for part in parts(node) for member in part.members]):
            bias_add = only_reader(node.outputs[0])
            for each in (node, bias_add) if bias_add and {*members(bias_add)} == {*members(node)} else (node,):
                set_members(each, owners)
    return driver.editor.wanted_opset


def _rename_repeats(model: ir.Model, splicer: Splicer) -> None:
    """The branches of an If may use the same names, and a layer is known by its output's."""
    seen = set()
    for value in (value for graph in model.graphs() for node in graph for value in node.outputs if value.name):
        if value.name in seen:
            value.name = splicer.fresh_name(str(value.name))
        seen.add(value.name)


def _separate_parts(splice: Splice, layer: OnnxLayer) -> None:
    """Undoes FuseQKV where the joined layers were given different precisions."""
    assert layer.weight is not None
    rows, pieces, start = layer.rows().astype(layer.weight.dtype.numpy()), [], 0
    bias = layer.bias_values(len(rows)).astype(rows.dtype)
    for width, splice.members in layer.parts:
        columns = slice(start, start := start + width)
        matmul = splice.op("MatMul", layer.inputs[0], splice.constant(rows[columns].T, "weight"))
        pieces.append(matmul if layer.bias is None else splice.op("Add", matmul, bias[columns]))
    splice.members = ()
    splice.replace(layer.nodes, splice.op("Concat", *pieces, axis=-1))


def _simplify_gemm(splice: Splice, layer: OnnxLayer) -> None:
    """Moves out of a Gemm what no integer kernel takes: a transposed input, or a bias that varies by row."""
    gemm = layer.head
    assert layer.weight is not None
    if gemm.attributes.get_int("transA", 0):
        gemm.replace_input_with(0, splice.op("Transpose", layer.inputs[0]))
        del gemm.attributes["transA"]
    bias = gemm.inputs[2] if len(gemm.inputs) > 2 else None
    if bias is not None and not is_row(
        layer.bias, layer.weight.shape[0 if gemm.attributes.get_int("transB", 0) else 1]
    ):
        beta = gemm.attributes.get_float("beta", 1.0)
        matmul = splice.op("Gemm", *gemm.inputs[:2], **gemm.attributes)
        scaled = bias if beta == 1 else splice.op("Mul", bias, np.array(beta, layer.weight.dtype.numpy()))
        splice.replace([gemm], splice.op("Add", matmul, scaled))


def _embeds_patches(layer: OnnxLayer) -> bool:
    """Whether a convolution cuts an image into tokens: its windows tile the image, and a reshape reads it."""
    if layer.operator is not Operator.CONV or layer.weight is None or len(layer.nodes) > 1:
        return False
    attributes, window, shape = layer.head.attributes, layer.weight.shape[2:], layer.inputs[0].shape
    tiles = (
        len(window) == 2
        and tuple(attributes.get_ints("strides", (1, 1))) == window != (1, 1)
        and not any(attributes.get_ints("pads", ()))
        and not is_dilated(layer.head)
        and attributes.get_int("group", 1) == 1
        and layer.weight.dtype is ir.DataType.FLOAT
    )
    if not tiles or shape is None or layer.output.is_graph_output():
        return False
    whole = all(isinstance(size, int) and size % step == 0 for size, step in zip(shape[2:], window, strict=True))
    return whole and all(reader.op_type in _RESHAPING for reader in layer.output.consumers())


def _patches_as_matmul(splice: Splice, layer: OnnxLayer) -> None:
    """As a linear layer, its output stays in float; an integer convolution would round every token to 8 bits."""
    assert layer.weight is not None and layer.inputs[0].shape is not None
    outputs, channels, height, width = layer.weight.shape
    down, across = (
        int(str(size)) // step for size, step in zip(layer.inputs[0].shape[2:], (height, width), strict=True)
    )
    tiled = splice.op("Reshape", layer.inputs[0], integers([0, channels, down, height, across, width]))
    patches = splice.op("Transpose", tiled, perm=[0, 2, 4, 1, 3, 5])
    tokens = splice.op("Reshape", patches, integers([0, down, across, channels * height * width]))
    matmul = splice.op("MatMul", tokens, splice.constant(layer.weight.read().reshape(outputs, -1).T, "weight"))
    biased = splice.op("Add", matmul, layer.bias_values(outputs))
    splice.replace(layer.nodes, splice.op("Transpose", biased, perm=[0, 3, 1, 2]))
