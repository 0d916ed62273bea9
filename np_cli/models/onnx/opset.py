"""Raising a model's opset and IR version."""

import onnx
import onnx_ir as ir

from np_cli.errors import InputError
from np_cli.models.onnx.map_types import hide_map_types

FIRST_IR_WITH_CONSTANTS = 4  # before it, every initializer had to be listed as an input
_LARGEST_SHAPE_CONSTANT = 1024  # bytes; the converter reads constants such as axes, never weights


def allow_constants(model: ir.Model) -> None:
    """Makes the initializers of a very old model the constants that they were meant as."""
    if model.ir_version < FIRST_IR_WITH_CONSTANTS:
        model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]
        model.ir_version = FIRST_IR_WITH_CONSTANTS


def raise_opset(model: ir.Model, version: int) -> ir.Model:
    """The same model at `version` or above. The argument must not be used afterwards.
    Its functions must have been inlined, as labelling its modules does: ONNX's converter drops them."""
    present = model.opset_imports.get("", version)
    if present >= version:
        return model
    graph = model.graph
    declared = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    interface = {value.name for value in graph.inputs}
    metadata = {node.outputs[0].name: node.metadata_props for node in graph.all_nodes()}

    # ONNX's converter serializes what it is given, so large weights are turned into inputs while it runs.
    weights = {}
    for name, value in list(graph.initializers.items()):
        if value.const_value is not None and value.const_value.nbytes > _LARGEST_SHAPE_CONSTANT:
            weights[name] = tensor = value.const_value
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            del graph.initializers[name]
            if name not in interface:
                graph.inputs.append(value)
    try:
        raised = ir.from_proto(hide_map_types(onnx.version_converter.convert_version(ir.to_proto(model), version)))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        problem = f"The model's opset is {present}, this step needs {version}, and ONNX cannot convert it: {error}"
        raise InputError(problem, f"Export the model again with opset {version} or newer.") from error

    disguised = [value for value in raised.graph.inputs if value.name in weights]
    raised.graph.inputs[:] = [value for value in raised.graph.inputs if value.name in interface]
    for value in disguised:
        value.const_value = weights[str(value.name)]
        raised.graph.register_initializer(value)
    for node in raised.graph.all_nodes():  # the converter drops node metadata, and module ids with it
        node.metadata_props.update(metadata.get(node.outputs[0].name, {}))
    for value in (*raised.graph.inputs, *raised.graph.outputs):  # it also rewrites what these declare
        value.shape = declared[value.name].shape
        value.metadata_props.update(declared[value.name].metadata_props)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    raised.ir_version = max(raised.ir_version, needed)
    return raised
