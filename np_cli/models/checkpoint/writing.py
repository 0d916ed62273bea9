"""Writing a checkpoint: sharded safetensors, one tensor at a time, and the files that go with them."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from np_cli.data.side_files import CARD_FILE, CONFIG_FILE, ModelFolder, side_files
from np_cli.models.checkpoint.reading import DTYPES, PIECE_BYTES, StoredTensor
from np_cli.models.weight_files import INDEX_FILE, SINGLE_FILE

PLEASE_REPORT = "Please report this, with the model's config.json."  # the fix for a file that np wrote wrongly
SHARD_BYTES = 4 * 10**9
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_GRAPH_FILES = (CARD_FILE, "genai_config.json")  # they describe a graph that was exported from the source


@dataclass(frozen=True)
class _Spooled:
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    size: int


class ShardWriter:
    """`with ShardWriter(folder) as writer: writer.add(name, tensor)`. It keeps no tensor in memory.

    A safetensors header comes first and lists everything, so a shard's bytes wait in a temporary file until it is full.
    """

    def __init__(self, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._shard_bytes = shard_bytes
        self._spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by __exit__)
        self._waiting: dict[str, _Spooled] = {}
        self._shard_of: dict[str, int] = {}
        self._shards: list[Path] = []
        self.size_bytes = 0

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self.add_pieces(name, tensor.dtype, tuple(tensor.shape), [tensor])

    def copy(self, name: str, tensor: StoredTensor) -> None:
        self.add_pieces(name, tensor.dtype, tensor.shape, byte_pieces(tensor))

    def add_pieces(self, name: str, dtype: torch.dtype, shape: tuple[int, ...], pieces: Iterable[torch.Tensor]) -> None:
        """Adds a tensor that comes some rows at a time."""
        if name in self._shard_of:
            raise ValueError(f"{name} was already written")
        size = math.prod(shape) * dtype.itemsize
        if self._waiting and self._spool.tell() + size > self._shard_bytes:
            self._finish_shard()
        start = self._spool.tell()
        for piece in pieces:
            self._spool.write(piece.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        if self._spool.tell() != start + size:
            raise ValueError(f"the pieces of {name} do not make up {shape}")
        self._waiting[name] = _Spooled(dtype, tuple(shape), start, size)
        self._shard_of[name] = len(self._shards)
        self.size_bytes += size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._spool:
            if error is None:
                self._finish_shard()
                self._name_shards()

    def _finish_shard(self) -> None:
        # The widest elements first, so that every tensor is aligned for a reader that maps the file.
        entries = sorted(self._waiting.items(), key=lambda item: -item[1].dtype.itemsize)
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        offset = 0
        for name, entry in entries:
            span = [offset, offset + entry.size]
            header[name] = {"dtype": _DTYPE_NAMES[entry.dtype], "shape": entry.shape, "data_offsets": span}
            offset += entry.size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._shards.append(self._folder / f"shard-{len(self._shards)}.partial")
        with self._shards[-1].open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _, entry in entries:
                self._spool.seek(entry.start)
                for done in range(0, entry.size, PIECE_BYTES):
                    file.write(self._spool.read(min(PIECE_BYTES, entry.size - done)))
        self._spool.seek(0)
        self._spool.truncate()
        self._waiting = {}

    def _name_shards(self) -> None:
        count = len(self._shards)
        if count == 1:
            self._shards[0].replace(self._folder / SINGLE_FILE)
            return
        names = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
        for shard, name in zip(self._shards, names, strict=True):
            shard.replace(self._folder / name)
        weight_map = {name: names[shard] for name, shard in self._shard_of.items()}
        write_json(self._folder / INDEX_FILE, {"metadata": {"total_size": self.size_bytes}, "weight_map": weight_map})


def byte_pieces(tensor: StoredTensor) -> Iterator[torch.Tensor]:
    """Yields a tensor's bytes in pieces, so that memory does not grow with its size."""
    for start in range(0, tensor.size_bytes, PIECE_BYTES):
        size = min(PIECE_BYTES, tensor.size_bytes - start)
        yield replace(tensor, shape=(size,), dtype=torch.uint8, offset=tensor.offset + start).read()


def write_side_files(source: Path, folder: Path, config: dict[str, Any]) -> None:
    """Copies the tokenizer, code and other side files. config.json comes last, so no unfinished folder loads."""
    for name, file in side_files(ModelFolder(source)).items():
        if name not in (CONFIG_FILE, *_GRAPH_FILES):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
    config.pop("transformers_weights", None)  # it names the source's file of weights
    write_json(folder / CONFIG_FILE, config)


def write_json(path: Path, contents: dict[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
