"""A sequence of ever faster mixes, from each group's error and saving under each mode, and where on it to look."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from np_cli.search.greedy import cheapest_changes
from np_cli.search.modes import Mode

_LARGEST_LEAP = 4  # times the error of the fastest mix that has passed
_CLOSE_ENOUGH = 0.95  # of the budget


@dataclass(frozen=True)
class Change:
    """Giving a group a mode, and what that adds to the mix before it."""

    group: str
    mode: Mode
    saving: float
    error: float


@dataclass(frozen=True)
class Frontier:
    """Position 0 is all native, and position N has the first N changes."""

    changes: tuple[Change, ...]

    @property
    def errors(self) -> list[float]:
        return [0.0, *accumulate(change.error for change in self.changes)]

    def modes(self, position: int) -> dict[str, Mode]:
        return {change.group: change.mode for change in self.changes[:position]}

    def within(self, error: float) -> int:
        return bisect_right(self.errors, error) - 1


def build_frontier(options: Sequence[Change]) -> Frontier:
    """Orders the options by error added for time saved. Each option's saving and error are counted from native."""
    by_group: dict[str, list[Change]] = {}
    for option in options:
        by_group.setdefault(option.group, []).append(option)
    native = {group: Change(group, Mode.NATIVE, 0.0, 0.0) for group in by_group}
    steps = cheapest_changes(
        native,
        successors=lambda group, old: [new for new in by_group[group] if new.saving > old.saving],
        price=lambda _, old, new: (new.error - old.error) / (new.saving - old.saving),
        free_below=0.0,
    )
    changes = (
        Change(group, new.mode, new.saving - old.saving, max(new.error - old.error, 0)) for group, old, new in steps
    )
    return Frontier(tuple(changes))


def next_position(frontier: Frontier, drops: Mapping[int, float], budget: float) -> int | None:
    """Where the drop should just meet the budget, given those measured so far, or None if nothing is left to gain.

    Before any is measured, an error in nats stands for the drop, which is about right for perplexity.
    """
    errors = frontier.errors
    low = max((position for position, drop in drops.items() if drop <= budget), default=0)
    high = min((position for position in drops if position > low), default=len(errors))
    low_drop, aim = max(drops.get(low, 0.0), 0.0), budget * (1 + _CLOSE_ENOUGH) / 2
    if high - low < 2 or (low and low_drop >= _CLOSE_ENOUGH * budget):
        return None
    if high in drops:
        share = (aim - low_drop) / (drops[high] - low_drop)
        error = errors[low] + (errors[high] - errors[low]) * max(share, 0.1)  # a wild drop must not stall it
    else:
        error = errors[low] * aim / max(low_drop, aim / _LARGEST_LEAP) if low else aim
    return min(max(frontier.within(error), low + 1), high - 1)
