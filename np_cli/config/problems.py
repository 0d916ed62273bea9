"""Collecting every error in a user's files, so that they are all reported at once."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from np_cli.errors import InputError, did_you_mean

T = TypeVar("T")


class InvalidFiles(InputError):
    """Several errors, each with its own place and fix."""

    def __init__(self, errors: Sequence[InputError]) -> None:
        super().__init__(f"{len(errors)} errors")
        self.errors = tuple(errors)
        self.args = (self.errors,)

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))


class Problems:
    def __init__(self, errors: Iterable[InputError] = ()) -> None:
        self._errors: dict[str, InputError] = {}
        for error in errors:
            self.add(error)

    def add(self, error: InputError) -> None:
        for each in error.errors if isinstance(error, InvalidFiles) else (error,):
            self._errors.setdefault(str(each), each)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Keeps an error that the block raises, and carries on after the block."""
        try:
            yield
        except InputError as error:
            self.add(error)

    def errors(self) -> list[InputError]:
        return sorted(self._errors.values(), key=_file_and_line)

    def raise_any(self) -> None:
        if errors := self.errors():
            raise errors[0] if len(errors) == 1 else InvalidFiles(errors)

    def checked(self, value: T | None) -> T:
        """Raises any errors, or else returns what was read, which is None only after an error."""
        self.raise_any()
        assert value is not None
        return value


def _file_and_line(error: InputError) -> tuple[str, int]:
    file, _, line = (error.where or "").rpartition(":")
    return (file, int(line)) if line.isdecimal() else (error.where or "", 0)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A fix for a name that is not among the choices."""
    choices = list(choices)
    if guess := did_you_mean(word, choices):
        return f"{guess}Available: {', '.join(choices)}." if 1 < len(choices) <= 12 else guess.rstrip()
    if not choices:
        return "Remove it."
    return f"Available: {', '.join(choices[:20])}{', ...' if len(choices) > 20 else '.'}"


def shown(path: Path) -> str:
    """A path as messages give it: from the current folder, unless its full form is shorter."""
    return min(os.path.relpath(path), str(path.absolute()), key=len)
