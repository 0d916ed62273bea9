"""How many bytes a model's weights and graphs take, without its tokenizer and settings."""

from pathlib import Path

from np_cli.data.side_files import ModelFolder
from np_cli.models.onnx.external_data import external_data_files
from np_cli.models.weight_files import is_index, weight_names


def model_size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *external_data_files(path).values()))


def stored_bytes(folder: Path) -> int:
    """Of a folder that a task made, whichever kind of model it holds."""
    return _first_found(folder, "*.pte", "*.onnx*") or checkpoint_bytes(folder)


def checkpoint_bytes(folder: Path) -> int:
    return sum((folder / name).stat().st_size for name in weight_names(ModelFolder(folder)) if not is_index(name))


def _first_found(folder: Path, *patterns: str) -> int:
    return next(filter(None, (sum(file.stat().st_size for file in folder.glob(each)) for each in patterns)), 0)
