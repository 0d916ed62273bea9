"""A float16 graph as one that computes in float32, with the same inputs and outputs.

The integer kernels take and give float32, and a CPU computes most float16 operators in float32 anyway.
"""

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx import tensors
from np_cli.models.onnx.splice import Splicer

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "softmax_precision")
_SMALLEST_NARROWED = 1024  # elements; a smaller constant is not worth a Cast


def has_half_weights(model: ir.Model) -> bool:
    interface = (*model.graph.inputs, *model.graph.outputs)
    if any(value.dtype is HALF and not isinstance(value.type, ir.TensorType) for value in interface):
        return False  # no Cast converts a sequence
    constants = filter(None, map(tensors.stored_tensor, tensors.all_values(model)))
    return any(tensor.dtype is HALF and len(tensor.shape) > 1 for tensor in constants)


def widen(model: ir.Model) -> None:
    graph, splicer = model.graph, Splicer(model)
    inputs, outputs = ([value for value in each if value.dtype is HALF] for each in (graph.inputs, graph.outputs))
    for value in tensors.all_values(model):
        if value in inputs:
            continue
        if value.const_value is not None and value.const_value.dtype is HALF:
            value.const_value, value.type = _widened(value.const_value), ir.TensorType(FLOAT)
        elif value.dtype is HALF:
            value.dtype = FLOAT
    for node in graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if name in _TYPE_ATTRIBUTES and attribute.value == HALF:
                node.attributes[name] = ir.AttrInt64(name, FLOAT)
            elif attribute.type is ir.AttributeType.TENSOR and attribute.value.dtype is HALF:
                node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
    for value in inputs:
        readers = value.uses()
        wide = splicer.before(graph[0], value.name).apart().op("Cast", value, to=FLOAT)
        for node, index in readers:
            node.replace_input_with(index, wide)
    for value in dict.fromkeys(outputs):
        if value not in inputs:
            name, value.name = str(value.name), splicer.fresh_name(f"{value.name}.float32")
            narrow = ir.val(name, HALF, value.shape)
            graph.append(
                ir.node("Cast", [value], {"to": HALF}, outputs=[narrow], name=splicer.fresh_name(f"{name}/Cast"))
            )
            graph.outputs[:] = [narrow if each is value else each for each in graph.outputs]


def narrow_constants(model: ir.Model, *, rounding: bool = False) -> None:
    """Stores in float16 again what stayed in float, and with `rounding` what has changed too.
    The runtime converts it once, at load."""
    splicer = Splicer(model)
    for value in list(model.graph.initializers.values()):
        tensor = tensors.stored_tensor(value)
        if tensor is None or tensor.dtype is not FLOAT or tensor.size < _SMALLEST_NARROWED or value.is_graph_output():
            continue
        wide = tensors.read(tensor)
        with np.errstate(over="ignore"):
            half = wide.astype(np.float16)
        if np.array_equal(half, wide) or (rounding and np.isfinite(half).all()):
            splice = splicer.before(model.graph[0], value.name).apart()
            value.replace_all_uses_with(splice.op("Cast", splice.constant(half, "float16"), to=FLOAT))
            del model.graph.initializers[str(value.name)]


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensors.read(tensor).astype(np.float32), name=tensor.name)
