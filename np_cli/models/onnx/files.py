"""Reading and writing ONNX files. External weights stay on disk until they are used."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from np_cli.data.index_limits import index_limit
from np_cli.data.samples import TensorSpec
from np_cli.errors import InputError
from np_cli.models.onnx.map_types import has_map_types, hide_map_types, restore_map_types

PROTOBUF_LIMIT = 2**31
EXTERNAL_DATA_THRESHOLD = int(0.9 * PROTOBUF_LIMIT)
_EXPORT_AGAIN = "Export the model again, and check the file with `onnx.checker.check_model`."
_FETCH_AGAIN = "Copy, download or export the model again."


def load_graph(path: Path) -> ir.Model:
    """Reads a .onnx or .onnxtxt file, and checks that all its external data is there."""
    model = read_graph(path)
    _replace_external(model, lambda tensor: _anchored(tensor, path))
    return model


def read_graph(path: Path) -> ir.Model:
    """The graph alone: its external data keeps the relative locations that the file gives."""
    proto = hide_map_types(_parse(path))
    try:
        return ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(f"The model's graph is not valid: {cause}", _EXPORT_AGAIN, str(path)) from error


def save_graph(model: ir.Model, path: Path, *, external_data: bool | None = None) -> None:
    """Writes one file, or the weights beside it in `<name>.data` when asked or when one file cannot hold them.

    Nothing is replaced until the new files are whole, so `path` may be the file that the model came from.
    """
    size = weight_bytes(model)
    if external_data is None:
        external_data = size >= EXTERNAL_DATA_THRESHOLD
    if not external_data and size >= PROTOBUF_LIMIT:
        problem = f"The weights take {size / 2**30:.1f} GiB, and one ONNX file holds under 2 GiB."
        raise InputError(problem, "Allow external data.", str(path))
    data = path.parent.resolve() / f"{path.name}.data"
    if not external_data:
        _replace_external(model, _in_memory)
    overwritten = [each for each in _tensors(model) if isinstance(each, ir.ExternalTensor) and Path(each.path) == data]
    if overwritten and not path.exists():
        raise InputError(f"{data.name} holds the weights of the input model.", "Choose another name.", str(path))

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as staging:
        staged = Path(staging, path.name)
        ir.save(model, staged, _format(path), data.name if external_data else None, convert_attributes=True)
        if has_map_types(model):
            onnx.save(
                restore_map_types(onnx.load(staged, _format(path), load_external_data=False)), staged, _format(path)
            )
        if staged.with_name(data.name).exists():
            staged.with_name(data.name).replace(data)
        staged.replace(path)
    for tensor in overwritten:
        tensor.invalidate()  # its offset belongs to the old file


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in _tensors(model) if tensor.dtype != ir.DataType.STRING)


def input_specs(model: ir.Model) -> tuple[TensorSpec, ...]:
    """The inputs that a caller must give, so not those that have a default."""
    given = (value for value in model.graph.inputs if not value.is_initializer())
    return tuple(replace(_spec(value), index_limit=index_limit(value)) for value in given)


def output_specs(model: ir.Model) -> tuple[TensorSpec, ...]:
    return tuple(_spec(value) for value in model.graph.outputs)


def _spec(value: ir.Value) -> TensorSpec:
    dtype = value.type.dtype.numpy() if isinstance(value.type, ir.TensorType) else np.dtype(object)
    if value.shape is None:
        return TensorSpec(value.name or "", dtype, None)
    # Some exporters write -1 for a dynamic axis.
    shape = tuple((axis if axis >= 0 else None) if isinstance(axis, int) else axis.value for axis in value.shape)
    return TensorSpec(value.name or "", dtype, shape)


def _format(path: Path) -> str:
    return "onnxtxt" if path.suffix.lower() == ".onnxtxt" else "protobuf"


def _parse(path: Path) -> onnx.ModelProto:
    where = str(path)
    try:
        if _format(path) == "onnxtxt":
            proto = onnx.parser.parse_model(path.read_text(encoding="utf-8-sig"))
        else:
            proto = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the model: {error.strerror}.", "Check the path.", where) from error
    except (onnx.parser.ParseError, UnicodeDecodeError) as error:
        detail = error.args[0].decode() if isinstance(error.args[0], bytes) else str(error)
        raise InputError(f"This is not ONNX's text syntax. {detail}", "Correct that place.", where) from error
    except DecodeError as error:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise InputError("This is a Git LFS pointer, not the model.", "Run `git lfs pull`.", where) from error
        raise InputError("The file is truncated, or is not an ONNX model.", _FETCH_AGAIN, where) from error
    if not proto.graph.output or not proto.opset_import:  # a cut between two fields still parses
        raise InputError("The file is empty or truncated: it holds no whole ONNX model.", _FETCH_AGAIN, where)
    return proto


def _anchored(tensor: ir.ExternalTensor, model_path: Path) -> ir.ExternalTensor:
    """The tensor at its checked, absolute location. onnx-ir's own check would refuse a hub snapshot's links."""
    where, location = str(model_path), Path(tensor.location)
    file = (model_path.parent / location).resolve()
    linked_together = model_path.is_symlink() and file.parent == model_path.resolve().parent
    inside = file.is_relative_to(model_path.parent.resolve()) or linked_together
    if location.is_absolute() or ".." in location.parts or not inside:
        problem = f"The weights of '{tensor.name}' are in {location}, outside the model's folder."
        raise InputError(problem, "Save the model with its data file beside it.", where)
    if not file.is_file():
        problem = f"The model's weights are in {location}, which is missing."
        raise InputError(problem, f"Put {location} beside the model.", where)
    needed = (tensor.offset or 0) + tensor.nbytes
    if file.stat().st_size < needed:
        problem = f"{location} is truncated: it has {file.stat().st_size} bytes, and '{tensor.name}' ends at {needed}."
        raise InputError(problem, _FETCH_AGAIN, where)
    return ir.ExternalTensor(
        file, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=tensor.name or ""
    )


def _in_memory(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    return ir.external_data.convert_tensors_from_external([tensor])[0]


def _initializers(model: ir.Model) -> Iterator[ir.Value]:
    return (value for graph in model.graphs() for value in graph.initializers.values())


def _tensor_attributes(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Attr]]:
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            for attribute in list(node.attributes.values()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield node, attribute


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    yield from (value.const_value for value in _initializers(model) if value.const_value is not None)
    yield from (attribute.as_tensor() for _, attribute in _tensor_attributes(model))


def _replace_external(model: ir.Model, replacement: Callable[[ir.ExternalTensor], ir.TensorProtocol]) -> None:
    for value in _initializers(model):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = replacement(value.const_value)
    for node, attribute in _tensor_attributes(model):
        if isinstance(attribute.value, ir.ExternalTensor):
            node.attributes[attribute.name] = ir.AttrTensor(attribute.name, replacement(attribute.value))
