"""Cross-layer equalization of an ONNX graph's convolutions."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx.constants import float_constant
from np_cli.models.onnx.layers import OnnxLayer
from np_cli.models.onnx.splice import Splicer
from np_cli.quantize.graph.equalize import by_output_channel, convolutions_after


def equalizable(convolutions: Sequence[OnnxLayer]) -> Mapping[OnnxLayer, Sequence[OnnxLayer]]:
    by_head = {layer.head: layer for layer in convolutions}
    unclipped = (layer for layer in convolutions if layer.nodes[-1].op_type != "Clip")
    readers = {layer: convolutions_after(layer.nodes[-1], by_head, _readers, _is_max_pool) for layer in unclipped}
    return {layer: found for layer, found in readers.items() if found}


def rescale(splicer: Splicer, layer: OnnxLayer, factors: np.ndarray, readers: Sequence[OnnxLayer]) -> None:
    _scale(splicer, layer, 1, 1 / factors[:, None])
    _scale(splicer, layer, 2, 1 / factors)
    for reader in readers:
        _scale(splicer, reader, 1, by_output_channel(factors, reader))


def _readers(node: ir.Node) -> Sequence[ir.Node | None]:
    return [None] if node.outputs[0].is_graph_output() else node.outputs[0].consumers()


def _is_max_pool(node: ir.Node) -> bool:
    return node.op_type == "MaxPool" and not node.domain


def _scale(splicer: Splicer, layer: OnnxLayer, index: int, factors: np.ndarray) -> None:
    """Multiplies the weight or the bias along its first axes. It becomes a new constant, as the old may be shared."""
    constant = float_constant(layer.head.inputs[index]) if index < len(layer.head.inputs) else None
    if constant is not None:
        spread = factors.reshape(factors.shape + (1,) * (len(constant.shape) - factors.ndim))
        scaled = (constant.read() * spread).astype(np.float32)
        layer.head.replace_input_with(index, splicer.before(layer.head, layer.name).constant(scaled, "equalized"))
