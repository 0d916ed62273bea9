"""Dead code, dropout and common subexpressions."""

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from np_cli.models.onnx import modules
from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import RANDOM, attribute_key, bodies, known, operand, operator, optional, require
from np_cli.optimize.rewrite.rules import Phase, rule

_COMMUTATIVE = frozenset({"Add", "Mul", "And", "Or", "Equal"})


@rule("RemoveDeadend", Phase.FOLD, enters_quantized=True)
def remove_dead_end(g: Editor, node: ir.Node) -> Sequence[ir.Value]:
    """Drops the nodes and initializers that no output needs."""
    require(not any(map(g.is_used, node.outputs)), "an output is read")
    return []


@rule("RemoveDropout", Phase.FOLD, "Dropout")
def remove_dropout(g: Editor, node: ir.Node) -> ir.Value:
    """Drops a `Dropout` that is in inference mode, when its mask is not read."""
    training = optional(node, 2)
    require(training is None or not g.scalar(training), "it is in training mode")
    return operand(node)


@rule("RemoveCommonSubexpression", Phase.FOLD)
def remove_common_subexpression(g: Editor, node: ir.Node) -> Sequence[ir.Value]:
    """Merges deterministic nodes that compute the same value."""
    op_type = known(operator(node), "an unknown operator may not be deterministic")
    require(op_type not in RANDOM and op_type != "Constant" and not any(bodies(node)), "it may not be deterministic")
    facts = g.facts(node.outputs[0])
    if facts.contents is not None and None not in facts.contents:
        key: Hashable = facts  # the same piece of a shape, however it was reached
    else:
        inputs = [_identity(g, value) for value in node.inputs]
        outputs = tuple(bool(value.name) for value in node.outputs)
        key = op_type, frozenset(inputs) if op_type in _COMMUTATIVE else tuple(inputs), attribute_key(node), outputs
    twin = g.seen.get((node.graph, key))
    if twin is None or twin.graph is None:
        twin = g.seen[node.graph, key] = node
    require(twin is not node, "it is the first of its kind")
    require(op_type != "Identity" or not node.outputs[0].is_graph_output(), "an output needs its own node")
    if owners := modules.members(node):
        modules.set_members(twin, modules.members(twin) + owners)
    return twin.outputs


def _identity(g: Editor, value: ir.Value | None) -> Hashable:
    """A key that is equal for the same value, and for small constants with equal contents."""
    array = g.inference.small.get(value)  # type: ignore[arg-type]
    return value if array is None else (array.dtype, array.shape, array.tobytes())
