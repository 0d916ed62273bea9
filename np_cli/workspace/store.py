"""The content-addressed store: one folder a key, which appears whole or not at all."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from np_cli.errors import InputError
from np_cli.workspace.digests import Digests
from np_cli.workspace.locks import locked
from np_cli.workspace.state import clear_for_file, clear_for_folder
from np_cli.writing import files_in

STORE_VERSION = 1
TRIALS_FOLDER = "trials"
_RECORD = "record.json"


@dataclass(frozen=True)
class Record:
    """What a task found, and what it cost."""

    summary: Mapping[str, Any]  # as np_cli.summaries declares it
    highlights: list[str]
    warnings: list[str]
    seconds: float
    peak_memory_bytes: int
    unmet: list[str]  # how the result misses its budget
    ruined: list[str] = field(default_factory=list)  # how it misses the default requirement


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.digests = Digests(root)

    def entry(self, key: str) -> Path:
        return self.root / "store" / key

    def artifacts(self, key: str) -> Path:
        return self.entry(key) / "artifacts"

    def staged(self, key: str) -> Path:
        return self.root / "tmp" / key

    def resume(self, key: str) -> Path:
        """Where a task keeps what would let it go on after a crash."""
        return self.root / "resume" / key

    def find(self, key: str) -> Record | None:
        """None also for an entry that is damaged in any way, so that it is made again."""
        try:
            stored = self._stored(key)
            files = files_in(self.artifacts(key))
            if stored["sizes"] != {name: file.stat().st_size for name, file in files.items()}:
                return None
            if stored["sha256"] != self._hashes(files):
                return None
            return Record(**stored["record"])
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def recorded_hashes(self, key: str) -> Mapping[str, str]:
        return self._stored(key)["sha256"]

    def task_of(self, key: str) -> str:
        """The id of the task that made an entry, as far as it can be read."""
        with suppress(OSError, ValueError, LookupError, TypeError, InputError):
            return self._stored(key)["task"]
        return ""

    def discard(self, key: str) -> None:
        clear_for_file(self.entry(key) / _RECORD)
        (self.entry(key) / _RECORD).unlink(missing_ok=True)  # first, so that a part of an entry is never found
        shutil.rmtree(self.entry(key))

    def lock_file(self, name: str) -> Path:
        return self.root / "locks" / f"{name}.lock"

    def locked(self, name: str, on_wait: Callable[[], None] = lambda: None) -> AbstractContextManager[BinaryIO]:
        return locked(self.lock_file(name), on_wait)

    @contextmanager
    def staging(self, key: str) -> Iterator[Path]:
        """A folder with an empty `artifacts` and `scratch`, for the holder of the key's lock."""
        folder = self.staged(key)
        shutil.rmtree(folder, ignore_errors=True)
        for needed in (folder, self.resume(key)):
            clear_for_folder(needed)
        try:
            for needed in (folder / "artifacts", folder / "scratch", self.resume(key)):
                needed.mkdir(parents=True, exist_ok=True)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                self.resume(key).rmdir()  # if the task left nothing in it

    def commit(self, key: str, staged: Path, record: Record, task: str = "") -> None:
        entry = staged / "entry"
        entry.mkdir()
        (staged / "artifacts").rename(entry / "artifacts")
        files = files_in(entry / "artifacts")
        for file in files.values():
            file.chmod(0o444)  # folders stay writable, so that the workspace can be deleted
        sizes = {name: file.stat().st_size for name, file in files.items()}
        fields = {"task": task, "record": asdict(record), "sizes": sizes, "sha256": self._hashes(files)}
        stored = json.loads(json.dumps({"version": STORE_VERSION, **fields}))
        (entry / _RECORD).write_text(json.dumps(stored | {"checksum": _checksum(stored)}), encoding="utf-8")
        (entry / _RECORD).chmod(0o444)
        self.entry(key).parent.mkdir(exist_ok=True)
        if self.entry(key).exists():
            self.entry(key).rename(staged / "replaced")
        entry.rename(self.entry(key))
        self.forget_progress(key)

    def forget_progress(self, key: str) -> None:
        shutil.rmtree(self.resume(key), ignore_errors=True)

    def _stored(self, key: str) -> dict[str, Any]:
        stored = json.loads((self.entry(key) / _RECORD).read_bytes())
        if stored["version"] > STORE_VERSION:
            fix = f"Upgrade np, or delete {self.root} to start afresh."
            raise InputError("A newer np wrote this entry of the store.", fix, str(self.entry(key)))
        if stored.pop("checksum") != _checksum(stored):
            raise ValueError("the record does not match its checksum")
        return stored

    def _hashes(self, files: Mapping[str, Path]) -> dict[str, str]:
        hashes = {name: self.digests.of_file(file) for name, file in files.items()}
        self.digests.save()
        return hashes


def artifact_links(experiment: Path) -> list[Path]:
    folders = (*experiment.glob("[0-9][0-9]_*"), *experiment.glob(f"{TRIALS_FOLDER}/[0-9]*/[0-9][0-9]_*"))
    return [folder / "artifacts" for folder in folders if (folder / "artifacts").is_symlink()]


def link_artifacts(experiment: Path, targets: Mapping[str, Path]) -> list[Path]:
    """Makes `<step folder>/artifacts` the links in `targets` and no others. Returns folders that had to step aside."""
    wanted = {
        experiment / name: os.path.relpath(target.resolve(), (experiment / name).parent.resolve())
        for name, target in targets.items()
    }
    for link in artifact_links(experiment):
        if str(link.readlink()) == wanted.get(link):
            del wanted[link]
            continue
        link.unlink()
        for folder in link.relative_to(experiment).parents[:-1]:
            with suppress(OSError):
                (experiment / folder).rmdir()  # if it is empty
    moved = []
    for link, target in wanted.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        if link.exists():  # a copy that followed links, or the user's own
            moved.append(link.rename(link.with_name(f"artifacts.kept-{len(list(link.parent.iterdir()))}")))
        link.symlink_to(target, target_is_directory=True)
    return moved


def _checksum(stored: object) -> str:
    return hashlib.sha256(json.dumps(stored).encode()).hexdigest()
