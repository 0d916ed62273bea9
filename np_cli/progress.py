"""The callback through which long work reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with what is being done, how many units are finished, and how many there are (0 when unknown)."""


def silent(activity: str, done: int, total: int) -> None:
    """The progress callback of a caller who does not care."""
