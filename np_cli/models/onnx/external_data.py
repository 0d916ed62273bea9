"""Finding an ONNX model's data files. Every run does it, cached or not, so onnx and numpy are not imported."""

import mmap
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

GRAPH_SUFFIXES = (".onnx", ".onnxtxt")
# The fields of onnx.proto that lead to a tensor's `external_data`: each one's number, and its message type.
_MESSAGES = {
    "Model": {7: "Graph", 25: "Function"},
    "Function": {7: "Node", 11: "Attribute"},
    "Graph": {1: "Node", 5: "Tensor", 15: "SparseTensor"},
    "Node": {5: "Attribute"},
    "Attribute": {5: "Tensor", 6: "Graph", 10: "Tensor", 11: "Graph", 22: "SparseTensor", 23: "SparseTensor"},
    "SparseTensor": {1: "Tensor", 2: "Tensor"},
    "Tensor": {13: "Entry"},
}
_LOCATION_ENTRY = b"\x0a\x08location\x12"  # how an entry with that key starts


def weights_beside(path: Path) -> list[Path]:
    """The file of weights that a runtime finds by the graph's own name, as model.bin is by model.xml."""
    weights = path.with_suffix(".bin")
    return [weights] if path.suffix.lower() == ".xml" and weights.is_file() else []


def external_data_files(path: Path) -> dict[str, Path]:
    """The files beside a model that hold its weights, by `data/<name>`. A damaged model has none."""
    if not path.stat().st_size:
        return {}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if path.suffix.lower() == ".onnxtxt":
            names = set(re.findall(rb'"location"\s*:\s*"([^"]+)"', content))
        else:  # protobuf copies every field that it parses, so a file that holds all its own weights is not parsed
            names = _parse_locations(content[:]) if content.find(_LOCATION_ENTRY) >= 0 else set()
    found = sorted(Path(name.decode(errors="replace")) for name in names)
    beside = (name for name in found if not name.is_absolute() and ".." not in name.parts)
    return {f"data/{name.as_posix()}": path.parent / name for name in beside if (path.parent / name).is_file()}


def graph_bytes(path: Path) -> int:
    """The size of a model on disk, with its data files."""
    return sum(file.stat().st_size for file in (path, *weights_beside(path), *external_data_files(path).values()))


def readers_of(folder: Path, but: Collection[str]) -> dict[Path, Path]:
    """For each data file, a model here that reads it. Models named in `but`, and links to them, are ignored."""
    folder, readers = folder.resolve(), dict[Path, Path]()
    left_out = {folder / name for name in but}
    for model in sorted(folder.glob("*")):
        is_graph = any(suffix.lower().startswith(GRAPH_SUFFIXES) for suffix in model.suffixes)  # model.onnx.bak too
        if not is_graph or model.name.endswith("data") or {model, model.resolve()} & left_out:
            continue
        with suppress(OSError):
            for file in external_data_files(model).values():
                readers |= {file: model, file.resolve(): model}
    return readers


def _parse_locations(content: bytes) -> set[bytes]:
    from google.protobuf.message import DecodeError

    try:
        return set(_locations(_model_type().FromString(content)))
    except DecodeError:
        return set()


def _locations(message: Any) -> Iterator[bytes]:
    if message.DESCRIPTOR.name != "Entry":
        for _, children in message.ListFields():
            for child in children:
                yield from _locations(child)
    elif message.key == b"location":
        yield message.value


@cache
def _model_type() -> Any:
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="outline.proto")
    entry = file.message_type.add(name="Entry")
    for number, name in enumerate(("key", "value"), 1):
        entry.field.add(name=name, number=number, type="TYPE_BYTES")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, inner in fields.items():
            message.field.add(name=f"field_{number}", number=number, label="LABEL_REPEATED", type_name=inner)
    return message_factory.GetMessages([file])["Model"]
