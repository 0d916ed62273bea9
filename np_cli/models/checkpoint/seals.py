"""Checksums for the work that a task saves to resume from. What is damaged counts as never saved, and is done again."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SUFFIX = ".sha256"


@contextmanager
def sealing(path: Path) -> Iterator[Path]:
    """Clears the place for a file or a folder, and records its checksum once it is written. Subfolders do not count."""
    discard(path)
    yield path
    _seal_of(path).write_bytes(_digest(path))


def is_intact(path: Path) -> bool:
    try:
        return _seal_of(path).read_bytes() == _digest(path)
    except OSError:
        return False


def discard(path: Path) -> None:
    """Removes a file or a folder, with its checksum."""
    for each in (path.with_name(path.name + _SUFFIX), path):
        if each.is_dir():
            shutil.rmtree(each)
        else:
            each.unlink(missing_ok=True)


def _seal_of(path: Path) -> Path:
    return path / _SUFFIX if path.is_dir() else path.with_name(path.name + _SUFFIX)


def _digest(path: Path) -> bytes:
    files = sorted(each for each in path.iterdir() if each.is_file()) if path.is_dir() else [path]
    lines = []
    for each in (each for each in files if each.name != _SUFFIX):
        with each.open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {each.name}\n")
    return "".join(lines).encode()
