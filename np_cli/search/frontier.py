"""From each group's damage and saving under each mode, to a line of ever faster mixes, and where on it to look.

Choosing a mode for each group within a total damage is a multiple-choice knapsack. Taking the changes in order of
damage for each second saved solves it exactly at every total that the order reaches, so one line serves any budget.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from np_cli.search.modes import Mode

_LARGEST_LEAP = 4  # times the damage of the fastest mix that has passed
_CLOSE_ENOUGH = 0.95  # of the budget


@dataclass(frozen=True)
class Change:
    """Giving a group a mode, and what that adds to the mix before it."""

    group: str
    mode: Mode
    saving: float
    damage: float


@dataclass(frozen=True)
class Frontier:
    """Position 0 is all native, and position N has the first N changes."""

    changes: tuple[Change, ...]

    @property
    def damages(self) -> list[float]:
        return [0.0, *accumulate(change.damage for change in self.changes)]

    def modes(self, position: int) -> dict[str, Mode]:
        return {change.group: change.mode for change in self.changes[:position]}

    def within(self, damage: float) -> int:
        return bisect_right(self.damages, damage) - 1


def build_frontier(options: Sequence[Change]) -> Frontier:
    """Each option's saving and damage are counted from native."""
    by_group: dict[str, list[Change]] = {}
    for option in options:
        by_group.setdefault(option.group, []).append(option)
    priced = [each for choices in by_group.values() for each in _lower_hull(choices)]
    return Frontier(tuple(change for _, change in sorted(priced, key=lambda each: each[0])))


def _lower_hull(options: Sequence[Change]) -> Iterator[tuple[float, Change]]:
    """One group's worthwhile modes, each counted from the one before, with its price. Prices never fall."""
    saving = damage = price = 0.0
    while faster := [option for option in options if option.saving > saving]:
        best = min(faster, key=lambda option: (option.damage - damage) / (option.saving - saving))
        change = Change(best.group, best.mode, best.saving - saving, max(best.damage - damage, 0))
        price = max(price, change.damage / change.saving)
        yield price, change
        saving, damage = best.saving, best.damage


def next_position(frontier: Frontier, drops: Mapping[int, float], budget: float) -> int | None:
    """Where the drop should just meet the budget, given those measured so far, or None if nothing is left to gain.

    Before any is measured, a damage in nats stands for the drop, which is about right for perplexity.
    """
    damages = frontier.damages
    low = max((position for position, drop in drops.items() if drop <= budget), default=0)
    high = min((position for position in drops if position > low), default=len(damages))
    low_drop, aim = max(drops.get(low, 0.0), 0.0), budget * (1 + _CLOSE_ENOUGH) / 2
    if high - low < 2 or (low and low_drop >= _CLOSE_ENOUGH * budget):
        return None
    if high in drops:
        share = (aim - low_drop) / (drops[high] - low_drop)
        damage = damages[low] + (damages[high] - damages[low]) * max(share, 0.1)  # a wild drop must not stall it
    else:
        damage = damages[low] * aim / max(low_drop, aim / _LARGEST_LEAP) if low else aim
    return min(max(frontier.within(damage), low + 1), high - 1)
