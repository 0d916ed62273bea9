"""Following a graph's data as if nothing in it were quantized."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import onnx_ir as ir

# Vitis AI's tools write the longer names, in domains of their own.
QUANTIZE = frozenset({"QuantizeLinear", "ExtendedQuantizeLinear", "VitisQuantizeLinear"})
DEQUANTIZE = frozenset({"DequantizeLinear", "ExtendedDequantizeLinear", "VitisDequantizeLinear"})
BLOCK_ROUNDING = {"BFPQuantizeDequantize": "bfp", "MXQuantizeDequantize": "mx"}
TRANSPARENT = frozenset({*QUANTIZE, *DEQUANTIZE, *BLOCK_ROUNDING, "Cast", "Dropout", "Identity"})
VIEWS = frozenset({"Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
_MEASURING = ("Shape", "Size")


class Edge(NamedTuple):
    """One input of one node. Each can have a precision of its own."""

    node: ir.Node
    idx: int

    @property
    def value(self) -> ir.Value:
        value = self.node.inputs[self.idx]
        assert value is not None
        return value


def data_uses(value: ir.Value) -> list[Edge]:
    """The uses that read a value's elements, not only its shape or type."""
    return [
        Edge(*use)
        for use in value.uses()
        if use.node.op_type not in _MEASURING and (use.node.op_type, use.idx) != ("CastLike", 1)
    ]


def source(value: ir.Value) -> ir.Value:
    """What a value is a rounded or renamed copy of."""
    while (node := value.producer()) is not None and node.op_type in TRANSPARENT:
        value = Edge(node, 0).value
    return value


def readers(value: ir.Value) -> Iterator[Edge]:
    """The edges at which a value, or a rounded or renamed copy of it, is put to use."""
    pending = data_uses(value)
    while pending:
        use = pending.pop(0)
        if use.node.op_type in TRANSPARENT and not use.node.outputs[0].is_graph_output():
            pending += data_uses(use.node.outputs[0])
        else:
            yield use


def upstream(value: ir.Value, stops: Callable[[ir.Value], bool]) -> list[ir.Value]:
    """A value and those that its elements are computed from, as far as and including those where `stops`."""
    found, seen = [value], {value}
    for each in found:
        node = each.producer()
        if node is None or node.op_type in _MEASURING or stops(each):
            continue
        for before in node.inputs[:1] if node.op_type in TRANSPARENT | VIEWS else node.inputs:
            if before is not None and before not in seen:
                seen.add(before)
                found.append(before)
    return found


def made_by(value: ir.Value) -> str | None:
    node = value.producer()
    return node.op_type if node else None


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    if value is None:
        return None
    return ir.convenience.get_const_tensor(value) if value.producer() else value.const_value
