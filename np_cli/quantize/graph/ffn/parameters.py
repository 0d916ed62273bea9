"""A layer's weight or bias, behind whatever any tool has put between the stored numbers and the layer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx.constants import FLOAT_TYPES
from np_cli.quantize.graph.ffn.wiring import BLOCK_ROUNDING, DEQUANTIZE, QUANTIZE, TRANSPARENT, constant

_PIECE = 1 << 22  # elements; a weight of any size is handled in this much memory
_FLOAT_NAMES = {
    ir.DataType.FLOAT: "fp32",
    ir.DataType.FLOAT16: "fp16",
    ir.DataType.BFLOAT16: "bf16",
    ir.DataType.DOUBLE: "fp64",
}


@dataclass(frozen=True)
class Dequantization:
    """What a DequantizeLinear makes of stored integers. It outlives the node."""

    scale: ir.TensorProtocol
    zero_point: ir.TensorProtocol | None
    axis: int
    block_size: int
    order: tuple[int, ...]  # the stored axes, as the node gets them

    def spread(self, tensor: ir.TensorProtocol | None, stored: Sequence[int]) -> np.ndarray:
        """The scale or the zero point of each stored element, whether given by tensor, by axis or by block."""
        sizes = [stored[axis] for axis in self.order]
        values = np.zeros((), np.float32) if tensor is None else tensor.numpy().astype(np.float32)
        if values.size == 1:
            values = values.reshape(())
        elif self.block_size:
            values = values.take(np.arange(sizes[self.axis]) // self.block_size, self.axis)
        else:
            values = values.reshape([-1 if at == self.axis % len(sizes) else 1 for at in range(len(sizes))])
        return np.broadcast_to(values, sizes).transpose(np.argsort(self.order).tolist())


@dataclass(frozen=True)
class Parameter:
    source: ir.Value
    tensor: ir.TensorProtocol
    path: tuple[str, ...]  # the operators from the source to the layer
    axes: tuple[int, ...]  # the stored axes, in the order that the layer gets them
    dtype: ir.DataType  # as the layer gets it
    precision: str  # the first format that it is narrowed to
    dequantization: Dequantization | None

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = self.tensor.shape.numpy()
        return tuple(sizes[axis] for axis in self.axes)

    @property
    def is_narrowed(self) -> bool:
        return self.precision != type_name(self.dtype)

    def pieces(self, axis: int) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
        """Slices along an axis, each with its place. They are float32, and only as rounded as the file stores them."""
        step = max(1, _PIECE * self.shape[axis] // max(1, math.prod(self.shape))) if self.shape else 1
        for start in range(0, self.shape[axis] if self.shape else 1, step):
            place = tuple(slice(start, start + step) if at == axis else slice(None) for at in range(len(self.shape)))
            yield place, self._read(place)

    def read(self) -> np.ndarray:
        values = np.empty(self.shape, np.float32)
        for place, piece in self.pieces(0):
            values[place] = piece
        return values

    def _read(self, place: tuple[slice, ...]) -> np.ndarray:
        values = np.array(self.tensor.numpy().transpose(self.axes)[place], np.float32)
        if isinstance(self.tensor, ir.ExternalTensor):
            self.tensor.release()
        if (dequantization := self.dequantization) is not None:
            sizes = self.tensor.shape.numpy()
            values -= dequantization.spread(dequantization.zero_point, sizes).transpose(self.axes)[place]
            values *= dequantization.spread(dequantization.scale, sizes).transpose(self.axes)[place]
        return values


def parameter(value: ir.Value | None) -> Parameter | None:
    """The constant that a value is, if it reaches its reader as floats."""
    path: list[ir.Node] = []
    while value is not None and (node := value.producer()) and node.op_type in (*TRANSPARENT, "Transpose"):
        path.insert(0, node)
        value = node.inputs[0]
    if value is None or (tensor := constant(value)) is None:
        return None
    steps = [node for node in path if node.op_type != "Identity"]
    first, dequantization = next((node for node in steps if node.op_type != "Transpose"), None), None
    axes, dtype, formats = tuple(range(len(tensor.shape))), tensor.dtype, [type_name(tensor.dtype)]
    for node in steps:
        if node.op_type == "Transpose":
            axes = tuple(axes[axis] for axis in node.attributes.get_ints("perm", range(len(axes))[::-1]))
        elif node.op_type == "Cast":
            dtype = ir.DataType(node.attributes["to"].as_int())
            if not dtype.is_floating_point():  # it truncates, which is the model's arithmetic and no format
                return None
        elif node.op_type in QUANTIZE:
            dtype = quantized_type(node)
        elif node.op_type in DEQUANTIZE:
            dequantization = _dequantization(node, axes) if node is first else dequantization
            dtype = scale.dtype if (scale := constant(node.inputs[1])) is not None else ir.DataType.FLOAT
        formats.append(BLOCK_ROUNDING.get(node.op_type) or type_name(dtype))
    if dtype not in FLOAT_TYPES or (dequantization is None and tensor.dtype not in FLOAT_TYPES):
        return None
    others = [name for name in formats if name != type_name(dtype)]
    # A float16 or double layer's bf16 weight is stored as float32, which is not what narrows it.
    precision = min(others, key=lambda name: name == "fp32", default=type_name(dtype))
    return Parameter(value, tensor, tuple(node.op_type for node in steps), axes, dtype, precision, dequantization)


def _dequantization(node: ir.Node, axes: Sequence[int]) -> Dequantization | None:
    given = [constant(value) for value in node.inputs[1:] if value is not None]
    scale, zero_point = (*given, None)[:2]
    if scale is None or None in given:
        return None
    return Dequantization(
        scale, zero_point, node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0), tuple(axes)
    )


def quantized_type(quantize: ir.Node) -> ir.DataType:
    zero_point = constant(quantize.inputs[2]) if len(quantize.inputs) > 2 else None
    if zero_point is not None:
        return zero_point.dtype
    return ir.DataType(quantize.attributes.get_int("output_dtype", 0) or ir.DataType.UINT8)


def type_name(dtype: ir.DataType) -> str:
    return _FLOAT_NAMES.get(dtype, dtype.name.lower())
