"""The finished blocks on disk. A block's folder appears whole or not at all, so a crash costs one block."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from np_cli.models.checkpoint.reading import StoredTensor, stored_tensors
from np_cli.models.checkpoint.seals import discard, is_intact, seal
from np_cli.models.checkpoint.writing import ShardWriter, write_json

_RECORD = "record.json"
_STREAMS = "streams"


@dataclass(frozen=True)
class BlockRecord:
    """What was measured in one block."""

    name: str
    output_snr_db: float | None  # the working stream against the float one
    weight_snr_db: dict[str, float]  # by layer
    checksums: dict[str, tuple[float, float]]  # of the dequantized weights, by layer
    notes: dict[str, list[str]]  # the layers that each is about


class JournalEntry:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def record(self) -> BlockRecord:
        return BlockRecord(**json.loads((self.folder / _RECORD).read_bytes()))

    def tensors(self) -> dict[str, StoredTensor]:
        return stored_tensors(self.folder)

    def streams(self) -> dict[str, StoredTensor]:
        return stored_tensors(self.folder / _STREAMS)

    def write_record(self, record: BlockRecord) -> None:
        write_json(self.folder / _RECORD, asdict(record))

    def write_tensors(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        with ShardWriter(self.folder) as writer:
            for name, tensor in tensors:
                writer.add(name, tensor)

    @contextmanager
    def streams_writer(self) -> Iterator[ShardWriter]:
        with ShardWriter(self.folder / _STREAMS) as writer:
            yield writer
        seal(self.folder / _STREAMS)

    def has_streams(self) -> bool:
        return is_intact(self.folder / _STREAMS)

    def drop_streams(self) -> None:
        discard(self.folder / _STREAMS)


class Journal:
    def __init__(self, folder: Path, fingerprint: str) -> None:
        """What was written under another fingerprint of the model, settings and samples is never read."""
        self._folder = folder / fingerprint
        if self._folder.is_file():
            discard(self._folder)

    def entry(self, name: str) -> JournalEntry:
        return JournalEntry(self._folder / name)

    def __contains__(self, name: str) -> bool:
        return is_intact(self._folder / name)

    @contextmanager
    def writing(self, name: str) -> Iterator[JournalEntry]:
        draft = self._folder / "draft"
        discard(draft)
        draft.mkdir(parents=True)
        yield JournalEntry(draft)
        seal(draft)
        discard(self._folder / name)
        draft.rename(self._folder / name)
