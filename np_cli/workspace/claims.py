"""Claims: the keys that a process needs, written where `np cache prune` looks before it removes anything.

A claim is a locked file. Its first line is the folder of its experiment, if it has one, and each other line is a key.
"""

import uuid
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from np_cli.workspace.locks import acquire, is_held
from np_cli.workspace.store import Store

PRUNING = "pruning"  # the lock under which claims are made and entries removed
_FOLDER = "claims-1"
_MAX_NAME_BYTES = 255


class Claim:
    """An experiment's claim outlives a run that is cut short, so that its next run can resume."""

    def __init__(self, store: Store, experiment: str = "") -> None:
        self._store = store
        self._heading = f"{experiment}\n".encode()
        name = uuid.uuid5(uuid.NAMESPACE_URL, experiment) if experiment else uuid.uuid4()
        self._path = store.root / _FOLDER / name.hex
        self._file: BinaryIO | None = None
        self._keys: set[str] = set()
        self._is_lasting = bool(experiment)

    def add(self, keys: Iterable[str]) -> None:
        if not (new := set(keys) - self._keys):
            return
        with self._store.locked(PRUNING):
            if self._file is None:
                self._file = acquire(self._path)
                weakref.finalize(self, self._file.close)
                if not self._is_lasting:
                    weakref.finalize(self, self._path.unlink, missing_ok=True)
                self._file.truncate(0)
                self._file.write(self._heading)
            self._file.write("".join(f"{key}\n" for key in new).encode())
        self._keys |= new

    def drop_keys(self) -> None:
        """Called once the experiment's report names the keys, and so protects them itself."""
        if self._file:
            self._file.truncate(len(self._heading))

    def close(self) -> None:
        if self._file:
            self._file.close()


@dataclass(frozen=True)
class Claimed:
    path: Path
    experiment: str  # its folder, from the workspace's root
    keys: list[str]
    is_running: bool


def read_claims(store: Store) -> list[Claimed]:
    claims = []
    for path in sorted((store.root / _FOLDER).glob("*")):
        try:
            experiment, _, keys = path.read_text(encoding="utf-8", errors="replace").partition("\n")
        except (FileNotFoundError, IsADirectoryError):
            continue
        experiment = experiment if _is_path(experiment) else ""
        claims.append(Claimed(path, experiment, keys.split(), is_held(path)))
    return claims


def _is_path(text: str) -> bool:
    """False for the first line of a damaged claim, which the system would refuse to look up."""
    return text.isprintable() and all(len(part.encode()) <= _MAX_NAME_BYTES for part in Path(text).parts)
