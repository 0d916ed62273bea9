"""Hashes of files' contents, remembered by their `stat` so that a cached run reads no big file."""

import hashlib
import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from np_cli.writing import files_in, write_whole

_MAX_REMEMBERED = 300_000
_WORTH_WAITING_BYTES = 20_000_000
_SHA256 = re.compile("[0-9a-f]{64}")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def folder_hashes(folder: Path) -> dict[str, str]:
    return {name: file_digest(file) for name, file in files_in(folder).items()}


class TooMuchToRead(Exception):
    """Hashing a file would pass `most_bytes`, which a command sets if it must answer at once."""


class Digests:
    def __init__(self, state: Path, most_bytes: float = math.inf) -> None:
        self._bytes_left = most_bytes
        self._path = state / "digests-1.json"
        self._is_changed = False
        self._known = self._load()

    def of_files(self, files: Mapping[str, Path]) -> str:
        """One hash of the files' names and contents."""
        listing = json.dumps({name: self.of_file(path) for name, path in sorted(files.items())})
        return hashlib.sha256(listing.encode()).hexdigest()

    def save(self) -> None:
        if self._is_changed:
            self._known, self._is_changed = self._load() | self._known, False  # other processes add to it too
            with suppress(OSError):  # what is not remembered is only hashed again
                write_whole(self._path, json.dumps(dict(list(self._known.items())[-_MAX_REMEMBERED:])))

    def of_file(self, path: Path) -> str:
        # ctime cannot be set back, as mtime can; the inode lets a moved workspace keep its hashes.
        stat = path.stat()
        stamp = f"{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
        if stat.st_ino and _SHA256.fullmatch(str(self._known.get(stamp))):
            return self._known[stamp]
        if stat.st_size > self._bytes_left:
            raise TooMuchToRead
        self._bytes_left -= stat.st_size
        # A second write within one tick of the file system's clock would leave the same stamp.
        tick = 0.05 if stat.st_ctime_ns % 10**9 else 2
        if stat.st_size > _WORTH_WAITING_BYTES:
            time.sleep(min(tick, max(0, stat.st_ctime + tick - time.time())))
        is_settled = time.time() - stat.st_ctime >= tick
        digest = file_digest(path)
        if is_settled:
            self._known[stamp], self._is_changed = digest, True
        return digest

    def _load(self) -> dict[str, str]:
        try:
            return dict(json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}
