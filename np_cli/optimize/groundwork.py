"""What quantizing and pruning need of a graph that graph_optimize has not seen: constant weights, batch norms folded
into them, known shapes, and attention that can be recognized."""

import onnx_ir as ir

from np_cli.optimize.handlers.registry import graph_rules
from np_cli.optimize.rewrite import PREFIX
from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import attribute, known, operand, operator, optional, require
from np_cli.optimize.rewrite.rules import Phase, RewriteRule
from np_cli.optimize.rewrite.sizes import fixed

_HANDLERS = (
    "FoldConstantBoolMask", "FuseBNToConv", "FuseConsecutiveReshapeTranspose", "FuseConstantPath",
    "RemoveCommonSubexpression", "RemoveDeadend", "RemoveDropout", "RemoveNoOpCast", "RemoveNoOpExpand",
    "RemoveNoOpMath", "RemoveNoOpReshape", "RemoveNoOpSlice", "RemoveNoOpTranspose", "ReplaceGatherWithSliceReshape",
)  # fmt: skip


def groundwork_rules() -> list[RewriteRule]:
    own = RewriteRule("sequence_as_split", Phase.NORMALIZE, ("SplitToSequence",), _sequence_as_split, False)
    return [*graph_rules([PREFIX + name for name in _HANDLERS]), own]


def _sequence_as_split(g: Editor, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """PyTorch's `split` and `chunk` are exported as a sequence, which hides the shapes of all that follows."""
    x, sequence, stated = operand(node), node.outputs[0], optional(node, 1)
    readers = [use.node for use in sequence.uses() if use.node.graph is not None]
    is_indexed = all(operator(each) == "SequenceAt" and each.graph is node.graph for each in readers)
    require(readers and is_indexed and not sequence.is_graph_output(), "it is used as a sequence")
    axis = g.axis(attribute(node, "axis", 0), x)
    [length], sizes = known(fixed([g.shape(x)[axis]]), "the axis is dynamic"), g.array(stated).tolist() if stated else 1
    if isinstance(sizes, int):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    places = [int(g.scalar(operand(each, 1))) for each in readers]
    require(all(-len(sizes) <= place < len(sizes) for place in places), "it would fail")
    parts, dropped = g.split(x, sizes, axis), [] if stated or attribute(node, "keepdims", 1) else [axis]
    return {each.outputs[0]: g.squeeze(parts[place], dropped) for each, place in zip(readers, places, strict=True)}
