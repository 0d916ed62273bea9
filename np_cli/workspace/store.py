"""The content-addressed store: one folder a key, which appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from np_cli.errors import InputError

STORE_VERSION = 1
_RECORD = "record.json"


@dataclass(frozen=True)
class Record:
    """What a task found, and what it cost."""

    summary: Mapping[str, Any]  # the engine's own, passed on to the report unread
    highlights: list[str]
    warnings: list[str]
    seconds: float
    peak_memory_bytes: int
    unmet: list[str]  # how the result misses its budget


@dataclass(frozen=True)
class Store:
    root: Path

    def artifacts(self, key: str) -> Path:
        return self._entry(key) / "artifacts"

    def find(self, key: str) -> Record | None:
        """None also for an entry that has lost a file or part of one, so that it is made again."""
        try:
            stored = json.loads((self._entry(key) / _RECORD).read_bytes())
            if stored["version"] > STORE_VERSION:
                fix = f"Upgrade np, or delete {self.root} to start afresh."
                raise InputError("A newer np wrote this entry of the store.", fix, str(self._entry(key)))
            return Record(**stored["record"]) if stored["sizes"] == _sizes(self.artifacts(key)) else None
        except (OSError, ValueError, LookupError, TypeError):
            return None

    @contextmanager
    def locked(self, name: str, on_wait: Callable[[], None]) -> Iterator[None]:
        """The system frees the lock when its process dies, so none is ever stale."""
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.root / "locks" / f"{name}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            on_wait()
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def staging(self, key: str) -> Iterator[Path]:
        """A folder with an empty `artifacts` and `scratch`, for the holder of the key's lock."""
        folder = self.root / "tmp" / key
        shutil.rmtree(folder, ignore_errors=True)
        for name in ("artifacts", "scratch"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def commit(self, key: str, staged: Path, record: Record) -> None:
        entry = staged / "entry"
        entry.mkdir()
        (staged / "artifacts").rename(entry / "artifacts")
        stored = {"version": STORE_VERSION, "record": asdict(record), "sizes": _sizes(entry / "artifacts")}
        (entry / _RECORD).write_text(json.dumps(stored), encoding="utf-8")
        for file in _files(entry):
            file.chmod(0o444)  # folders stay writable, so that the workspace can be deleted
        self._entry(key).parent.mkdir(exist_ok=True)
        if self._entry(key).exists():
            self._entry(key).rename(staged / "replaced")
        entry.rename(self._entry(key))

    def _entry(self, key: str) -> Path:
        return self.root / "store" / key


def link_artifacts(experiment: Path, targets: Mapping[str, Path]) -> list[Path]:
    """Makes `<step folder>/artifacts` the links in `targets` and no others. Returns folders that had to step aside."""
    for link in experiment.glob("[0-9][0-9]_*/artifacts"):
        if link.is_symlink():
            link.unlink()
            if not any(link.parent.iterdir()):
                link.parent.rmdir()
    moved = []
    for name, target in targets.items():
        link = experiment / name
        link.parent.mkdir(exist_ok=True)
        if link.exists():  # a copy that followed links, or the user's own
            moved.append(link.rename(link.with_name(f"artifacts.kept-{len(list(link.parent.iterdir()))}")))
        link.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()), target_is_directory=True)
    return moved


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _sizes(folder: Path) -> dict[str, int]:
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in _files(folder)}
