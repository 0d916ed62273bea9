"""Whether a graph has INT8 weights that overflow the kernels of an x86 without VNNI. See formats.BoundedPairs."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx.files import load_graph

_LARGEST_PAIR = 128
_WEIGHT_POSITIONS = {
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QAttention", "ConvInteger"), 1),
    "DynamicQuantizeLSTM": 1,
    **dict.fromkeys(("QLinearMatMul", "QGemm", "QLinearConv"), 3),
}
_FUSED_FROM_QDQ = ("MatMul", "Gemm", "Conv")


def has_saturating_weights(folder: Path) -> bool:
    """Looks at every graph in a model's folder."""
    nodes = (node for file in folder.glob("*.onnx") for node in load_graph(file).graph.all_nodes())
    return any(_saturates(runs) for node in nodes for runs in _summed_runs(node))


def _saturates(runs: np.ndarray) -> bool:
    return bool(np.abs(runs[..., :-1:2].astype(np.int16) + runs[..., 1::2]).max(initial=0) > _LARGEST_PAIR)


def _summed_runs(node: ir.Node) -> Iterator[np.ndarray]:
    """An integer kernel's INT8 weight, with the values that it sums along the last axis."""
    if node.op_type in _WEIGHT_POSITIONS:
        value = node.inputs[_WEIGHT_POSITIONS[node.op_type]]
    elif node.op_type in _FUSED_FROM_QDQ and _before_dequantize(node.inputs[0]):
        value = _before_dequantize(node.inputs[1])
    else:
        return
    tensor = ir.convenience.get_const_tensor(value) if value else None
    if tensor is None or tensor.dtype is not ir.DataType.INT8 or len(tensor.shape) < 2:
        return
    weight = tensor.numpy()
    if "Conv" not in node.op_type:
        yield weight if node.attributes.get_int("transB", 0) else np.swapaxes(weight, -1, -2)
    elif not (weight.shape[1] == 1 and len(weight) == node.attributes.get_int("group", 1) > 1):  # depthwise is exact
        yield np.moveaxis(weight, 1, -1).reshape(len(weight), -1)


def _before_dequantize(value: ir.Value | None) -> ir.Value | None:
    node = value.producer() if value else None
    return node.inputs[0] if node and node.op_type == "DequantizeLinear" else None
