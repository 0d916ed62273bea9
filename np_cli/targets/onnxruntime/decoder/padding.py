"""Making a decoder graph right wherever its batch is padded.

GroupQueryAttention is given only each row's length, so it takes padding to come last. The graph therefore moves each
row's new tokens ahead of its new padding, and moves the results back before the head. A row's cache holds its real
tokens first, and the next call writes over the padding behind them.
"""

import numpy as np
import onnx_ir as ir

from np_cli.models.decoder import LOGITS, MASK, TOKENS
from np_cli.models.onnx.splice import Splice, Splicer, integers
from np_cli.targets.onnxruntime.decoder.session import LOGITS_TO_KEEP

# The runtime's error quotes the name of the node that failed.
NOT_A_MASK = f"{MASK} must hold only zeros and ones"
TOO_LONG = f"{MASK} must end at the newest token"
_END = np.iinfo(np.int64).max
_INT64 = ir.DataType.INT64


def accept_any_padding(model: ir.Model) -> None:
    """In place. A graph that does more with its mask than count it, or has been through here, is left as it is."""
    values = ir.convenience.create_value_mapping(model.graph)
    if not {TOKENS, MASK, LOGITS} <= values.keys():
        return
    tokens, mask = values[TOKENS], values[MASK]
    counters = [use for use in mask.uses() if use.node.op_type == "ReduceSum"]
    if not counters or {node.op_type for node in mask.consumers()} - {"ReduceSum", "CumSum", "Shape"}:
        return
    readers, splicer = [use for use in tokens.uses() if use.node.op_type != "Shape"], Splicer(model)

    splice = splicer.before(model.graph[0], "padding")
    splice.members = ()
    shape, last_axis = splice.op("Shape", tokens), integers([1])
    count = splice.op("Gather", shape, last_axis)
    first_new = splice.op("Neg", count)
    new = splice.op("Slice", mask, first_new, integers([_END]), last_axis)
    order = splice.node("TopK", [new, count], 2, axis=1).outputs[1]  # equal values keep their order
    moved = splice.op("GatherElements", tokens, order, axis=1)
    cached = splice.op("Slice", mask, integers([0]), first_new, last_axis)
    filled = splice.op("Concat", cached, splice.op("Expand", _one_if_valid(splice, mask, cached), shape), axis=1)
    # Padding gets the result of the real token before it.
    places = splice.op("Unsqueeze", splice.op("Sub", splice.op("CumSum", new, np.int64(1)), np.int64(1)), integers([2]))
    moved.type, moved.shape = tokens.type, tokens.shape
    places.type = filled.type = ir.TensorType(_INT64)
    for uses, replacement in ((readers, moved), (counters, filled)):
        for node, index in uses:
            node.replace_input_with(index, replacement)
    _move_back(splicer, values, places)


def _one_if_valid(splice: Splice, mask: ir.Value, cached: ir.Value) -> ir.Value:
    """[1], from nodes that fail on a mask that would be misread."""
    as_mask = splice.op("Clip", mask, np.int64(0), np.int64(1))
    stray = splice.op("Cast", splice.op("Not", splice.op("Equal", mask, as_mask)), to=_INT64)
    # A buffer of fixed length, with zeros after the newest token, does not say which columns are the new ones.
    newest = splice.op("ReduceMax", splice.op("Gather", as_mask, np.int64(-1), axis=1))
    unplaced = splice.op("Mul", splice.op("Sub", np.int64(1), newest), splice.op("Size", cached))
    one = splice.constant(integers([1]))
    for problem, faults in ((NOT_A_MASK, splice.op("ReduceSum", stray, keepdims=0)), (TOO_LONG, unplaced)):
        guard = splice.node("Gather", [one, splice.op("Reshape", faults, integers([1]))])  # any index but 0 is an error
        guard.name, one = problem, guard.outputs[0]
    return one


def _move_back(splicer: Splicer, values: dict[str, ir.Value], places: ir.Value) -> None:
    """Before the slice that keeps the last tokens, where there is one: hidden states are smaller than logits."""
    if LOGITS_TO_KEEP in values:
        (keeping,) = (node for negated in values[LOGITS_TO_KEEP].consumers() for node in negated.successors())
        splice, hidden = splicer.before(keeping, "padding"), keeping.inputs[0]
        splice.members = ()
        restored = splice.op("GatherND", hidden, places, batch_dims=1)
        assert hidden is not None
        restored.type, restored.shape = hidden.type, hidden.shape
        keeping.replace_input_with(0, restored)
        return
    logits, graph = values[LOGITS], splicer.model.graph
    restored = ir.Value(name=LOGITS, type=logits.type, shape=logits.shape)
    logits.name = splicer.fresh_name(f"{LOGITS}_in_cache_order")
    graph.append(ir.node("GatherND", [logits, places], {"batch_dims": 1}, outputs=[restored], name="padding/GatherND"))
    graph.outputs[graph.outputs.index(logits)] = restored
