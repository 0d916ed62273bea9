"""Joining the linear layers that read one tensor: q, k and v, or gate and up. One kernel then does the work of all."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from np_cli.models.onnx.layers import OnnxLayer, find_layers
from np_cli.models.onnx.modules import JoinedPart, set_parts
from np_cli.models.onnx.splice import Splice, Splicer, integers
from np_cli.models.operators import Operator
from np_cli.targets.onnxruntime.decoder.cache import ATTENTION

_ENDS_OF_ROUTING = (
    "LayerNormalization",
    "MatMul",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "RMSNormalization",
    ATTENTION,
)


def join_linears(model: ir.Model, kind: Callable[[str], Hashable]) -> None:
    """Joins only layers of one `kind`, which is asked of each module's name. No weight is read."""
    groups: defaultdict[Hashable, list[OnnxLayer]] = defaultdict(list)
    for layer in find_layers(model):
        if layer.operator is Operator.LINEAR and layer.weight and layer.weight.axes == (0, 1) and not routes(layer):
            groups[layer.inputs[0], kind(layer.name)].append(layer)
    splicer = Splicer(model)
    for group in groups.values():
        if len(group) > 1:
            _join(splicer, group)
    for node in list(model.graph):
        if node.op_type == "Concat" and (whole := _reassembled(node)) is not None:
            node.outputs[0].replace_all_uses_with(whole)
    RemoveUnusedNodesPass()(model)


def routes(layer: OnnxLayer) -> bool:
    """Whether a layer's scores choose experts or weigh one. Rounding them would save nothing, and change the choice."""
    if layer.operator is not Operator.LINEAR or layer.weight is None:
        return False
    readers = set(layer.output.consumers())
    while readers and not any(node.op_type == "TopK" for node in readers):
        onward = (node for node in readers if node.op_type not in _ENDS_OF_ROUTING)
        readers = {reader for node in onward for reader in node.successors()}
    return bool(readers) or layer.weight.shape[1] == 1


def _join(splicer: Splicer, layers: Sequence[OnnxLayer]) -> None:
    first = layers[0]
    splice = splicer.before(first.head, "+".join([first.name, *(each.name.rpartition(".")[2] for each in layers[1:])]))
    splice.members = tuple(member for layer in layers for member in layer.members)
    widths = [layer.weight.shape[1] for layer in layers if layer.weight]
    joined = splice.op("MatMul", first.inputs[0], _side_by_side(splice, layers, sum(widths)))
    matmul = joined.producer()
    assert matmul is not None
    set_parts(matmul, [JoinedPart(width, layer.members) for width, layer in zip(widths, layers, strict=True)])
    if any(layer.bias for layer in layers):
        biases = [layer.bias_values(width) for width, layer in zip(widths, layers, strict=True)]
        joined = splice.op("Add", joined, splice.constant(np.concatenate(biases), "bias"))
    if first.output.shape is not None:
        joined.type, joined.shape = first.output.type, ir.Shape([*first.output.shape[:-1], sum(widths)])
    splice.members = ()
    pieces = splice.node("Split", [joined, integers(widths)], len(widths), axis=-1).outputs
    for layer, piece in zip(layers, pieces, strict=True):
        splice.replace(layer.nodes, piece)


def _side_by_side(splice: Splice, layers: Sequence[OnnxLayer], width: int) -> ir.Value:
    weights = [layer.weight for layer in layers if layer.weight]
    value = splice.constant(np.zeros(0, np.float32), "weight")
    value.shape = ir.Shape([weights[0].shape[0], width])
    value.const_value = ir.LazyTensor(
        lambda: ir.tensor(np.hstack([each.read() for each in weights])), ir.DataType.FLOAT, value.shape, name=value.name
    )
    return value


def _reassembled(concat: ir.Node) -> ir.Value | None:
    """The tensor that a Concat puts together again, from its pieces along the last axis."""
    spans = [_span(value) for value in concat.inputs]
    whole, end = spans[0][0], 0
    for source, start, stop in spans:
        if source is None or source is not whole or start != end:
            return None
        end = stop
    is_all = whole is not None and whole.shape is not None and whole.shape[-1] == end
    return whole if is_all and concat.attributes.get_int("axis") == -1 else None


def _span(piece: ir.Value | None) -> tuple[ir.Value | None, int, int]:
    """The tensor whose columns a piece is, and which they are."""
    node = piece.producer() if piece else None
    if piece is None or node is None or node.op_type not in ("Split", "Slice"):
        return None, 0, 0
    whole, *constants = node.inputs
    numbers = [each.const_value.numpy() for each in constants if each and each.const_value is not None]
    last = (-1, len(whole.shape) - 1) if whole and whole.shape else (-1,)
    if node.op_type == "Split" and numbers and node.attributes.get_int("axis") in last:
        ends = np.cumsum([0, *numbers[0]])
        return whole, ends[node.outputs.index(piece)], ends[node.outputs.index(piece) + 1]
    if node.op_type == "Slice" and len(numbers) == 4 and numbers[2].item() in last and numbers[3].item() == 1:
        return whole, numbers[0].item(), numbers[1].item()
    return None, 0, 0
