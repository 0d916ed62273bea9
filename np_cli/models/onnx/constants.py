"""A graph's float constants, which are read only when asked for."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx import tensors

FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)


@dataclass(frozen=True)
class Constant:
    """A float constant, seen through the transposes and casts between it and its reader."""

    source: ir.Value
    tensor: ir.TensorProtocol
    axes: tuple[int, ...]
    dtype: ir.DataType  # as the reader gets it

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = self.tensor.shape.numpy()
        return tuple(sizes[axis] for axis in self.axes)

    def read(self) -> np.ndarray:
        return tensors.read(self.tensor).astype(np.float32, copy=False).transpose(self.axes)


def float_constant(value: ir.Value | None) -> Constant | None:
    """The float constant behind a value, if it is one. An input's default is not: the caller may replace it."""
    if value is None:
        return None
    if (tensor := tensors.stored_tensor(value)) is not None:
        is_float = tensor.dtype in FLOAT_TYPES
        return Constant(value, tensor, tuple(range(len(tensor.shape))), tensor.dtype) if is_float else None
    node = value.producer()
    if node is None or node.domain or node.op_type not in ("Identity", "Transpose", "Cast"):
        return None
    inner = float_constant(node.inputs[0])
    if inner is None:
        return None
    axes, dtype = inner.axes, inner.dtype
    if node.op_type == "Transpose":
        axes = tuple(axes[axis] for axis in node.attributes.get_ints("perm", range(len(axes))[::-1]))
    if node.op_type == "Cast":
        dtype = ir.DataType(node.attributes["to"].as_int())
    return Constant(inner.source, inner.tensor, axes, dtype) if dtype in FLOAT_TYPES else None


def origin(value: ir.Value | None) -> ir.Value | None:
    """The initializer that a value is a reshaped, rescaled or dequantized form of."""
    views = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Reshape", "Transpose")
    while value is not None and (node := value.producer()) is not None:
        if node.op_type not in views and not (node.op_type == "Mul" and float_constant(node.inputs[1])):
            return None
        value = node.inputs[0]
    return value if value is not None and value.is_initializer() else None
