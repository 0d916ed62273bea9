"""Nodes that stand in the graph only while its pairs are being changed."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx.modules import members
from np_cli.models.onnx.splice import Splicer
from np_cli.quantize.graph.ffn.activations import ACTIVATIONS, rectifies
from np_cli.quantize.graph.ffn.pairs import grid_of, input_rounding
from np_cli.quantize.graph.ffn.parameters import parameter
from np_cli.quantize.graph.ffn.wiring import VIEWS, Edge, constant, made_by, readers

_NEEDS_NO_CLAMP = VIEWS | ACTIVATIONS | {"DequantizeLinear", "Softmax"}
_OUTLIER = 128  # a range this wide may start at zero only because its negative values are under half a step
_RELU6 = 6


def expose_outputs(model: ir.Model, splicer: Splicer) -> list[ir.Node]:
    """An Identity before each rounded output, so that the output is a reader like any other."""
    added = []
    for index, value in enumerate(model.graph.outputs):
        if input_rounding(value).roundings and model.graph.outputs.count(value) == 1:
            name, value.name = value.name, splicer.fresh_name(f"{value.name}.rounded")
            output = ir.Value(name=name, type=value.type, shape=value.shape)
            added.append(ir.node("Identity", [value], outputs=[output], name=splicer.fresh_name(f"{name}/Identity")))
            model.graph.append(added[-1])
            model.graph.outputs[index] = output
    return added


def restore_clamps(model: ir.Model, splicer: Splicer) -> list[ir.Node]:
    """The Relu that another tool may have folded into a range. Without it, lifting that pair would lose the Relu."""
    added = []
    for node in list(model.graph):
        if not rectifies(node) or members(node):  # np's own pairs answer to a module, and stand for no Relu
            continue
        value, recorded, scale = Edge(node, 0).value, grid_of(node).range, constant(node.inputs[1])
        assert recorded is not None and scale is not None
        if made_by(value) in (None, *_NEEDS_NO_CLAMP) or parameter(value) or scale.dtype is not ir.DataType.FLOAT:
            continue
        into_layer = any(edge.node.op_type in ("Conv", "Gemm", "MatMul") for edge in readers(node.outputs[0]))
        if recorded.high > _OUTLIER and not into_layer:
            continue
        limits = (np.float32(0), np.float32(_RELU6)) if np.isclose(recorded.high, _RELU6) else ()
        added.append(splicer.before(node).node("Clip" if limits else "Relu", [value, *limits]))
        node.replace_input_with(0, added[-1].outputs[0])
    return added


def remove_idle(scaffolding: Sequence[ir.Node]) -> None:
    """Takes out what still does nothing. Dead nodes must have been swept."""
    for node in scaffolding:
        if (graph := node.graph) is None:
            continue
        value, result = Edge(node, 0).value, node.outputs[0]
        if node.op_type != "Identity":
            if result.is_graph_output() or not all(map(rectifies, result.consumers())):
                continue
        elif value.producer() is None or value.is_graph_output():
            continue
        else:
            value.name, value.type, value.shape = result.name, result.type, result.shape
        result.replace_all_uses_with(value, replace_graph_outputs=True)
        graph.remove(node, safe=True)
