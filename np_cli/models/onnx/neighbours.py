"""The data files that the ONNX models of a folder read, which np must not replace. Nothing heavy is imported."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from np_cli.models.onnx.external_data import external_data_files

GRAPH_SUFFIXES = (".onnx", ".onnxtxt")


def readers_of(folder: Path, but: Collection[str]) -> dict[Path, Path]:
    """A model that reads each data file. The models named in `but` are left out, and so are links to them."""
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
