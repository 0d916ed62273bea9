"""How many bytes a model's weights and graphs take, without its tokenizer and settings."""

from collections.abc import Iterable
from pathlib import Path

from np_cli.data.side_files import ModelFolder
from np_cli.models.onnx.external_data import weights_beside
from np_cli.models.weight_files import gguf_parts, is_index, weight_names


def result_bytes(folder: Path, suffixes: Iterable[str]) -> int:
    """The size of a step's result: its files of the first suffix that it has, with their data, or else its weights."""
    found = (
        [each for file in folder.glob(f"*{suffix}*") for each in (file, *weights_beside(file))] for suffix in suffixes
    )
    sizes = (sum(file.stat().st_size for file in files) for files in found)
    return next(filter(None, sizes), 0) or checkpoint_bytes(folder)


def file_bytes(path: Path) -> int:
    return sum(part.stat().st_size for part in gguf_parts(path))


def checkpoint_bytes(folder: Path) -> int:
    return sum((folder / name).stat().st_size for name in weight_names(ModelFolder(folder)) if not is_index(name))
