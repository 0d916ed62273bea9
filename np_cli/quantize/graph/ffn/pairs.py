"""The pair of nodes that rounds an activation on its way to one reader: reading it, and putting another there."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from np_cli.formats.integer_arrays import QuantParams
from np_cli.formats.ranges import Range
from np_cli.models.onnx.splice import MICROSOFT, Splice, Splicer
from np_cli.quantize.graph.ffn.parameters import quantized_type, type_name
from np_cli.quantize.graph.ffn.wiring import BLOCK_ROUNDING, DEQUANTIZE, QUANTIZE, VIEWS, Edge, constant, data_uses
from np_cli.quantize.graph.qdq import qdq_pair

_GRID_TYPES = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)
_INT16_OPSET = 21
_COPIED_OVER = VIEWS | {"MatMul", "MaxPool", "Slice"}
_SAME_SCALE = 1e-3  # two calibrations on the same samples may differ in their last bits


@dataclass(frozen=True)
class Rounding:
    """What one pair in the graph rounds to: a type, and for integers their scale and zero point."""

    name: str
    scale: float | None = None
    zero_point: int = 0

    @classmethod
    def covering(cls, name: str, values: Range) -> "Rounding":
        params = QuantParams.covering(values, name)
        return cls(name, float(params.scale), int(params.zero_point))

    @property
    def range(self) -> Range | None:
        """What the grid records of the values that it was made for."""
        if self.scale is None:
            return None
        levels = np.iinfo(self.name)
        return Range((levels.min - self.zero_point) * self.scale, (levels.max - self.zero_point) * self.scale)

    @property
    def is_8_bit(self) -> bool:
        return self.scale is not None and self.name in ("int8", "uint8")

    def resembles(self, other: "Rounding") -> bool:
        same_scale = math.isclose(self.scale or 0, other.scale or 0, rel_tol=_SAME_SCALE)
        return self.name == other.name and self.zero_point == other.zero_point and same_scale


FLOAT = Rounding("fp32")
BFLOAT16 = Rounding("bf16")


@dataclass(frozen=True)
class InputRounding:
    """The Q/DQ or Cast pairs that a value passes on its way to one reader."""

    source: ir.Value  # before any rounding
    roundings: tuple[Rounding, ...]  # the nearest to the reader first
    is_shared: bool  # whether another reader has a part in them

    @property
    def rounding(self) -> Rounding:
        return next((each for each in self.roundings if each.is_8_bit), self.roundings[0] if self.roundings else FLOAT)


def input_rounding(value: ir.Value) -> InputRounding:
    passed: list[ir.Value] = []
    roundings, is_shared = [], False
    while (node := value.producer()) is not None:
        if node.op_type in ("Identity", "Dropout") and len(node.inputs) == 1:
            first = node
        elif pair := _pair_ending(node):
            first, rounding = pair
            roundings.append(rounding)
            is_shared = is_shared or any(len(data_uses(each)) > 1 for each in (*passed, value, first.outputs[0]))
        else:
            break
        passed.append(value)
        value = Edge(first, 0).value
    return InputRounding(value, tuple(roundings), is_shared)


def set_rounding(splicer: Splicer, edge: Edge, rounding: Rounding) -> None:
    """Gives an edge a pair of its own, unless it has just that. Nodes that fall out of use are left to be swept."""
    now = input_rounding(edge.value)
    if rounding == FLOAT and not now.roundings:
        return
    is_foreign = rounding.scale is None and rounding not in (FLOAT, BFLOAT16)  # it can be kept, but not copied
    if is_foreign or (len(now.roundings) == 1 and now.rounding.resembles(rounding) and not now.is_shared):
        return
    old = edge.value
    splice = splicer.before(edge.node, f"{edge.node.name or edge.node.outputs[0].name}.input_{edge.idx}")
    edge.node.replace_input_with(edge.idx, rounded(splice, now.source, rounding))
    if old is not now.source and not data_uses(old):  # a Shape would keep the old pair alive
        for reader, index in list(old.uses()):
            reader.replace_input_with(index, now.source)


def rounded(splice: Splice, value: ir.Value, rounding: Rounding) -> ir.Value:
    if rounding == FLOAT:
        return value
    if rounding == BFLOAT16:
        return splice.op("Cast", splice.op("Cast", value, to=ir.DataType.BFLOAT16), to=ir.DataType.FLOAT)
    assert rounding.scale is not None
    return qdq_pair(
        splice, value, QuantParams(np.float32(rounding.scale), np.dtype(rounding.name).type(rounding.zero_point))
    )


def choose_domains(model: ir.Model) -> None:
    """Moves to ONNX Runtime's domain, where the operators mean the same, the pairs that it could not load in ONNX's.

    Before opset 21 there is no INT16. From 21 on, the runtime copies an INT8 pair across a reshape (its own too, when
    it makes a Gemm of a MatMul), and on x86 then rejects the copy's `output_dtype`.
    """
    is_recent = model.opset_imports[""] >= _INT16_OPSET
    for node in model.graph:
        if node.op_type != "QuantizeLinear" or node.domain or len(node.inputs) < 3 or grid_of(node).scale is None:
            continue
        ends = node.outputs[0].consumers()
        if is_recent:
            after = [reader for end in ends for reader in end.outputs[0].consumers() if reader.op_type in _COPIED_OVER]
            bare = any(each.op_type not in QUANTIZE for reader in after for each in reader.outputs[0].consumers())
            unloadable = bare and quantized_type(node) is ir.DataType.INT8
        else:
            unloadable = quantized_type(node).bitwidth == 16
        if unloadable and all(end.op_type == "DequantizeLinear" for end in ends):
            model.opset_imports.setdefault(MICROSOFT, 1)
            for each in (node, *ends):
                each.domain = MICROSOFT
                each.attributes.clear()  # none matters to a grid with one scale and a zero point


def grid_of(quantize: ir.Node) -> Rounding:
    dtype, scale = quantized_type(quantize), constant(quantize.inputs[1])
    if scale is None or scale.size != 1 or dtype not in _GRID_TYPES:
        return Rounding(type_name(dtype))
    zero_point = constant(quantize.inputs[2]) if len(quantize.inputs) > 2 else None
    offset = 0 if zero_point is None else int(zero_point.numpy().item())
    return Rounding(type_name(dtype), float(scale.numpy().item()), offset)


def _pair_ending(last: ir.Node) -> tuple[ir.Node, Rounding] | None:
    """The first node and the format of a pair that takes float32 and gives float32."""
    if last.op_type in BLOCK_ROUNDING:
        return last, Rounding(BLOCK_ROUNDING[last.op_type])
    first = last.inputs[0].producer() if last.inputs and last.inputs[0] is not None else None
    if first is None:
        return None
    if last.op_type in DEQUANTIZE and first.op_type in QUANTIZE:
        scale = constant(last.inputs[1])
        return (first, grid_of(first)) if scale is not None and scale.dtype is ir.DataType.FLOAT else None
    if last.op_type == first.op_type == "Cast" and Edge(first, 0).value.dtype in (None, ir.DataType.FLOAT):
        narrow, wide = (ir.DataType(node.attributes["to"].as_int()) for node in (first, last))
        if wide is ir.DataType.FLOAT and narrow in (ir.DataType.BFLOAT16, ir.DataType.FLOAT16):
            return first, Rounding(type_name(narrow))
    return None
