"""Making several nodes one module, with one precision and no quantization inside. The nodes themselves stay."""

from collections.abc import Sequence

import onnx_ir as ir

from np_cli.models.onnx import modules
from np_cli.optimize.handlers.batch_norm import is_inference
from np_cli.optimize.handlers.layers import is_bias_add
from np_cli.optimize.handlers.linear import LINEAR
from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import attribute, operand, operands, require
from np_cli.optimize.rewrite.rules import Phase, rule

Relabelled = dict[ir.Value, ir.Value]  # empty: no value is replaced
_NORM = "BatchNormalization"


def _combine(kind: str, nodes: Sequence[ir.Node]) -> Relabelled:
    kinds = {node.metadata_props.get(modules.KIND_KEY, LINEAR) for node in nodes}
    require(kinds == {LINEAR}, "it is combined already")
    owners = modules.members_of(nodes)
    for node in nodes:
        node.metadata_props[modules.KIND_KEY] = kind
        modules.set_members(node, owners)
    return {}


def _followed_by(g: Editor, node: ir.Node, *op_types: str) -> list[ir.Node]:
    nodes = [node]
    for op_type in op_types:
        value = nodes[-1].outputs[0]
        nodes.append(g.only_reader(value, op_type))
        require(operand(nodes[-1]) is value, "it is read as a parameter")
        require(op_type != _NORM or is_inference(nodes[-1]), "it uses the batch's own statistics")
    return nodes


def _chain_rule(name: str, kind: str, *op_types: str) -> None:
    """Registers a handler that makes one module of these operators in a row."""

    def combine_chain(g: Editor, node: ir.Node) -> Relabelled:
        return _combine(kind, _followed_by(g, node, *op_types[1:]))

    combine_chain.__doc__ = f"Makes {' followed by '.join(f'`{each}`' for each in op_types)} one module."
    rule(name, Phase.COMBINE, op_types[0], enters_quantized=True)(combine_chain)


_chain_rule("CombineConvBNRelu", "CONV_BN_RELU", "Conv", _NORM, "Relu")
_chain_rule("CombineConvBN", "CONV_BN", "Conv", _NORM)
_chain_rule("CombineConvRelu", "CONV_RELU", "Conv", "Relu")
_chain_rule("CombineConvTransposeBNRelu", "CONV_TRANSPOSE_BN_RELU", "ConvTranspose", _NORM, "Relu")
_chain_rule("CombineConvTransposeBN", "CONV_TRANSPOSE_BN", "ConvTranspose", _NORM)
_chain_rule("CombineConvTransposeRelu", "CONV_TRANSPOSE_RELU", "ConvTranspose", "Relu")
_chain_rule("CombineMulRelu", "MUL_RELU", "Mul", "Relu")


@rule("CombineLinearRelu", Phase.COMBINE, "Gemm", "MatMul")
def combine_linear_relu(g: Editor, node: ir.Node) -> Relabelled:
    """Makes a linear layer and its `Relu` one module."""
    require(g.is_constant(operand(node, 1)), "not a linear layer")
    add = g.read_by(node.outputs[0], ["Add"])
    if add is not None and is_bias_add(g, add):
        return _combine("LINEAR_RELU", [node, *_followed_by(g, add, "Relu")])
    return _combine("LINEAR_RELU", _followed_by(g, node, "Relu"))


@rule("CombineAddRelu", Phase.COMBINE, "Add", enters_quantized=True)
def combine_add_relu(g: Editor, node: ir.Node) -> Relabelled:
    """Makes an `Add` and its `Relu` one module."""
    require(not is_bias_add(g, node), "it belongs to a linear layer")
    return _combine("ADD_RELU", _followed_by(g, node, "Relu"))


@rule("CombineSDPA", Phase.COMBINE, "Softmax")
def combine_attention(g: Editor, node: ir.Node) -> Relabelled:
    """Makes matmul, scale, mask, softmax, matmul one attention module."""
    axis = attribute(node, "axis", -1 if g.opset >= 13 else 1)
    require(axis == -1 or axis == g.rank(operand(node)) - 1, "the softmax is not over the keys")
    before = _scoring(g, operand(node), steps=3)
    require(before, "the scores are not a matmul of queries and keys")
    scalings = [g.made_by(value, ("Mul", "Div")) for value in operands(before[0]) if g.is_private(value)]
    weights = node.outputs[0]
    while True:  # past a guard against NaN, a cast, or an idle dropout
        readers = {use.node.op_type: use.node for use in weights.uses()}
        step = readers.get("Where") if readers.keys() == {"IsNaN", "Where"} else None
        if (step := step or g.read_by(weights, ("Cast", "Dropout", "Identity", "Where"))) is None:
            break
        weights = step.outputs[0]
    mixing = g.only_reader(weights, "MatMul")
    require(operand(mixing) is weights and not g.is_constant(operand(mixing, 1)), "it does not mix values")
    return _combine("SDPA", [*(n for n in scalings if n and _is_scaling(g, n)), *before, node, mixing])


def _scoring(g: Editor, value: ir.Value, steps: int) -> list[ir.Node]:
    """The nodes from the matmul of queries and keys to a value; none if it is anything else."""
    node = g.made_by(value, ("MatMul", "Add", "Where", "Mul", "Div", "Cast")) if g.is_private(value) else None
    if node is None:
        return []
    if node.op_type == "MatMul":
        return [] if any(map(g.is_constant, node.inputs)) else [node]
    if not steps or (node.op_type in ("Mul", "Div") and not _is_scaling(g, node)):
        return []
    earlier = next(filter(None, (_scoring(g, term, steps - 1) for term in operands(node))), [])
    return [*earlier, node] if earlier and node.op_type not in modules.PLUMBING else earlier


def _is_scaling(g: Editor, node: ir.Node) -> bool:
    factors = operands(node)[1:] if node.op_type == "Div" else operands(node)
    return any(g.facts(value).shape in [(1,) * rank for rank in range(5)] for value in factors)
