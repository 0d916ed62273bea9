"""Keeping `.np/` usable. All that it holds can be made again, so whatever is damaged there is removed."""

import shutil
from contextlib import suppress
from pathlib import Path

from np_cli.config.resources import SCHEMAS
from np_cli.writing import write_whole

_FOLDERS = ("schemas", "jobs", "locks", "store", "tmp", "resume", "logs", "claims-1", "history-1", "pictures-1")
_FILES = (".gitignore", "digests-1.json", "schemas/*", "logs/*", "claims-1/*", "history-1/*", "pictures-1/*")


def prepare_state(state: Path) -> None:
    """Makes the folder, with the schemas that editors are pointed at."""
    state.mkdir(parents=True, exist_ok=True)
    for name in _FOLDERS:
        clear_for_folder(state / name)
    for pattern in _FILES:
        for path in state.glob(pattern):
            clear_for_file(path)
    (state / "schemas").mkdir(exist_ok=True)
    wanted = {state / "schemas" / path.name: path.read_text(encoding="utf-8") for path in SCHEMAS.iterdir()}
    for path, text in {state / ".gitignore": "*\n", **wanted}.items():
        if not _holds(path, text):
            write_whole(path, text)


def clear_for_file(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)


def clear_for_folder(path: Path) -> None:
    """A link stays even if it leads nowhere, since the store may lie on a disk that is not mounted."""
    if path.is_file():
        path.unlink(missing_ok=True)


def _holds(path: Path, text: str) -> bool:
    with suppress(OSError):
        return path.read_bytes() == text.encode()
    return False
