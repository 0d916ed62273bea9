"""What the store holds, who needs it, and removing the rest."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path

from np_cli.config.run_files import PROJECT_FILE
from np_cli.workspace.claims import PRUNING, read_claims
from np_cli.workspace.layout import WorkspaceDir, experiment_name
from np_cli.workspace.locks import is_held
from np_cli.workspace.store import Store, artifact_links
from np_cli.writing import files_in

_KEY = re.compile(r"\b[0-9a-f]{32}\b")


class EntryKind(StrEnum):
    RESULT = "result"
    RESUME = "resume"  # what an unfinished task has saved
    TEMPORARY = "temporary"  # a task in progress, or what a killed one left


_FOLDERS = {EntryKind.RESULT: "store", EntryKind.RESUME: "resume", EntryKind.TEMPORARY: "tmp"}


@dataclass(frozen=True)
class CacheEntry:
    key: str
    kind: EntryKind
    task: str
    size_bytes: int
    made: str
    used_by: list[str]


def list_entries(workspace: WorkspaceDir) -> list[CacheEntry]:
    """Every entry of the store, the largest first."""
    store, entries = Store(workspace.state), []
    users = _users(workspace, store)
    for kind, name in _FOLDERS.items():
        for folder in (store.root / name).glob("*/"):
            key = folder.name
            used_by = [] if kind is EntryKind.TEMPORARY else sorted(users[key])
            if not used_by and is_held(store.lock_file(key)):
                used_by = ["a running task"]
            with suppress(FileNotFoundError):  # a running task moves its files
                size = sum(file.stat().st_size for file in files_in(folder).values())
                made = datetime.fromtimestamp(folder.stat().st_mtime, UTC).isoformat(timespec="seconds")
                entries.append(CacheEntry(key, kind, store.task_of(key), size, made, used_by))
    return sorted(entries, key=lambda entry: (-entry.size_bytes, entry.key))


def prune(workspace: WorkspaceDir) -> list[CacheEntry]:
    """Removes what nothing uses, and returns it. It writes no data, so it works on a full disk."""
    if not workspace.state.is_dir():
        return []
    store = Store(workspace.state)
    with store.locked(PRUNING):  # no run can claim a key meanwhile
        unused = [entry for entry in list_entries(workspace) if not entry.used_by]
        for entry in unused:
            if entry.kind is EntryKind.RESULT:
                store.discard(entry.key)
            else:
                shutil.rmtree(store.root / _FOLDERS[entry.kind] / entry.key, ignore_errors=True)
        for claim in read_claims(store):
            if not claim.is_running and not (claim.experiment and (workspace.root / claim.experiment).is_dir()):
                claim.path.unlink(missing_ok=True)
    return unused


def _users(workspace: WorkspaceDir, store: Store) -> defaultdict[str, set[str]]:
    """Claims are read before reports, since a run that ends writes its report before it drops its claim."""
    users = defaultdict[str, set[str]](set)
    claims = read_claims(store)
    folders = {workspace.root / claim.experiment for claim in claims if claim.experiment}
    for claim in claims:
        folder = workspace.root / claim.experiment
        if claim.is_running or (claim.experiment and folder.is_dir()):
            state = "running" if claim.is_running else "unfinished"
            for key in claim.keys:
                users[key].add(f"{experiment_name(folder) if claim.experiment else 'a command'} ({state})")
    for folder in folders | {folder for project in _projects(workspace) for folder in project.glob("*/")}:
        for key in _keys_of(folder):
            users[key].add(experiment_name(folder))
    return users


def _projects(workspace: WorkspaceDir) -> Iterator[Path]:
    """Every project's folder, also outside `projects/`, since an experiment can run there too."""
    yield from workspace.root.glob("projects/*/")  # these may be links
    for folder, inside, files in os.walk(workspace.root):
        inside[:] = [name for name in inside if not name.startswith(".")]
        if PROJECT_FILE in files:
            yield Path(folder)


def _keys_of(experiment: Path) -> set[str]:
    """Whatever looks like a key counts, so that a report which is damaged, or a newer np's, still protects its own."""
    texts = [str(link.readlink()) for link in artifact_links(experiment)]
    with suppress(FileNotFoundError, NotADirectoryError):
        texts.append((experiment / "report.json").read_text(encoding="utf-8", errors="replace"))
    return {key for text in texts for key in _KEY.findall(text)}
