"""Reading a checkpoint's config.json, and its tensors one at a time. No file stays mapped, so memory stays low."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from np_cli.data.side_files import CONFIG_FILE, ModelFolder, read_settings
from np_cli.errors import InputError
from np_cli.models.weight_files import COPY_AGAIN, INDEX_FILE, SINGLE_FILE, is_index, is_pickled, weight_names

PIECE_BYTES = 1 << 24  # that are moved at a time
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    path: Path
    offset: int

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, span: slice) -> "StoredTensor":
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(
            self, shape=(span.stop - span.start, *self.shape[1:]), offset=self.offset + span.start * row_bytes
        )

    def read(self, device: str = "cpu") -> torch.Tensor:
        """For a GPU, the bytes pass through pinned memory, which torch reuses, so that no fresh page is touched."""
        raw = torch.empty(self.size_bytes, dtype=torch.uint8, device=device)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for piece in raw.split(PIECE_BYTES):
                staged = piece if piece.is_cpu else torch.empty_like(piece, device="cpu", pin_memory=True)
                file.readinto(staged.numpy())
                piece.copy_(staged, non_blocking=True)
        return raw.view(self.dtype).reshape(self.shape)

    def at(self, index: int) -> "StoredTensor":
        return replace(self.rows(slice(index, index + 1)), shape=self.shape[1:])

    def read_columns(self, span: slice) -> torch.Tensor:
        """Some columns of a matrix. The others' bytes are not copied."""
        (rows, columns), size = self.shape, self.dtype.itemsize
        if span.stop - span.start >= columns:
            return self.read()
        mapped = np.memmap(self.path, np.uint8, "r", self.offset, (rows, columns * size))
        return torch.from_numpy(np.array(mapped[:, span.start * size : span.stop * size])).view(self.dtype)


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of a checkpoint, by its name in the files. Only the headers are read."""
    return {name: tensor for path in weight_files(folder) for name, tensor in tensors_in(path).items()}


def weight_files(folder: Path) -> list[Path]:
    names = weight_names(ModelFolder(folder))
    if not names or any(map(is_pickled, names)):
        fix = "Load the model in transformers and call `save_pretrained`, which writes safetensors."
        raise InputError(f"The folder has neither {SINGLE_FILE} nor {INDEX_FILE}.", fix, str(folder))
    return [folder / name for name in names if not is_index(name)]


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # safe_open checks the header against the file
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise InputError(f"Cannot read the weights: {error}", COPY_AGAIN, str(path)) from error
    header.pop("__metadata__", None)
    if unknown := {entry["dtype"] for entry in header.values()} - DTYPES.keys():
        raise InputError(f"np cannot read {min(unknown)} tensors.", "Use the model's float checkpoint.", str(path))
    return {
        name: StoredTensor(tuple(entry["shape"]), DTYPES[entry["dtype"]], path, 8 + length + entry["data_offsets"][0])
        for name, entry in header.items()
    }


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG_FILE).is_file():
        raise InputError(
            "This folder has no config.json.", "Give the folder that `save_pretrained` wrote.", str(folder)
        )
    return read_settings(folder / CONFIG_FILE)


def float_type(folder: Path) -> torch.dtype:
    """The type that the model computes in, which the files of a quantized one do not show."""
    config = read_config(folder)
    config = (config.get("text_config") or {}) | config
    named = config.get("dtype") or config.get("torch_dtype")
    return {"float32": torch.float32, "float16": torch.float16}.get(str(named), torch.bfloat16)
