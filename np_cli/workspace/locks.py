"""File locks. The system frees one when the last process that has it open dies, so none is ever stale."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from np_cli.workspace.state import clear_for_file, clear_for_folder


def acquire(path: Path, on_wait: Callable[[], None] = lambda: None) -> BinaryIO:
    """The lock lasts until the file is closed, here and in each child that was handed it."""
    clear_for_folder(path.parent)
    clear_for_file(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a+b", buffering=0)
    try:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
    except BaseException:
        file.close()
        raise
    return file


@contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[BinaryIO]:
    with acquire(path, on_wait) as file:
        try:
            yield file
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # shared, so that two who ask do not see each other
    except BlockingIOError:
        return True
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        pass
    return False
