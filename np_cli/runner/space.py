"""Saying that the disk is full, whichever write was the first to find out."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from np_cli.errors import NpError, StepError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_AS_GOOD_AS_FULL_BYTES = 16_384


def out_of_space(error: BaseException | None) -> StepError | None:
    """Libraries wrap the system's error in their own, or keep only its text."""
    while error:
        if code := next((code for code in _NO_ROOM if os.strerror(code) in str(error)), None):
            return _no_room(code)
        error = error.__cause__
    return None


@contextmanager
def explaining_lack_of_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if explained := out_of_space(error):
            raise explained from error
        raise


@contextmanager
def blaming_a_full_disk(folder: Path) -> Iterator[None]:
    """For a failure that does not name its cause, as when a process dies writing to a mapped file."""
    try:
        yield
    except NpError as error:
        if shutil.disk_usage(folder).free < _AS_GOOD_AS_FULL_BYTES:
            raise _no_room(errno.ENOSPC) from error
        raise


def _no_room(code: int) -> StepError:
    fix = "Make room, for instance with `np cache prune`. Finished tasks are kept, and `np run` resumes after them."
    return StepError(f"The disk is full, or a limit on it is reached: {os.strerror(code)}.", fix)
