"""The errors that np reports to people. Each carries its exit status."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class NpError(Exception):
    """A failure with a message for the user: where it is, what is wrong, and how to fix it."""

    exit_status = 1

    def __init__(self, problem: str, fix: str | None = None, where: str | None = None) -> None:
        super().__init__(problem, fix, where)  # all three, so that it crosses a process boundary whole
        self.problem = problem
        self.fix = fix
        self.where = where

    def __str__(self) -> str:
        return f"{self.placed_problem}\n  Fix: {self.fix}" if self.fix else self.placed_problem

    @property
    def placed_problem(self) -> str:
        return f"{self.where}: {self.problem}" if self.where else self.problem


class StepError(NpError):
    """Good input, but the work failed."""


class InputError(NpError):
    """Bad usage, or a bad file, model or data set."""

    exit_status = 2


class RequirementError(NpError):
    """The result misses a requirement or a budget, so np does not hand it over."""

    exit_status = 3


class SettingError(InputError):
    """A setting that an engine refuses. `key` is its path inside the step, for the caller to find its line."""

    def __init__(
        self, problem: str, fix: str | None = None, where: str | None = None, key: tuple[str, ...] = ()
    ) -> None:
        super().__init__(problem, fix, where)
        self.key = key


def first_line(error: BaseException) -> str:
    """The first line of a library's message, which may run to pages."""
    return str(error).strip().partition("\n")[0]


def first_names(names: Sequence[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def nearest(word: str, choices: Iterable[str], count: int = 3) -> list[str]:
    """The choices that look most like a misspelt word, best first, whatever their letter case."""
    by_folded = {choice.casefold(): choice for choice in choices}
    return [by_folded[match] for match in get_close_matches(word.casefold(), by_folded, count, cutoff=0.5)]


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A "Did you mean" sentence with a space after it, or nothing if no choice is close."""
    return "".join(f"Did you mean `{each}`? " for each in nearest(word, choices, 1))
