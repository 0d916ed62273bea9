"""What timings can tell apart. A shared machine's speed changes within seconds, so each turn is compared alone."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from np_cli.report.model import ProfileReport
from np_cli.runner.contest.field import Entry

FAR_BEHIND = 2.0  # timings of different moments must differ by this factor: a busy neighbour halves a matmul's speed
_LEAST_LEAD = 1.02
_MOST_TURNS = 0.75  # of ten turns, eight, which equal models reach by chance once in eighteen

Turns = Sequence[float | None]
"""The seconds of each turn's best run, if it had one."""


@dataclass(frozen=True)
class Race:
    """Models that were timed in turns."""

    timings: Mapping[Entry, ProfileReport] = field(default_factory=dict)
    turns: Mapping[Entry, Turns] = field(default_factory=dict)
    original: ProfileReport | None = None

    def level_with_the_fastest(self) -> list[Entry]:
        fastest = min(self.turns.values(), key=lambda turns: statistics.geometric_mean(filter(None, turns)))
        return [entry for entry, turns in self.turns.items() if not is_slower(turns, fastest)]


def is_slower(one: Turns, other: Turns) -> bool:
    """Whether it is so beyond the noise, by a sign test."""
    ratios = [own / theirs for own, theirs in zip(one, other, strict=True) if own and theirs]
    return statistics.median(ratios) > _LEAST_LEAD and statistics.mean(each > 1 for each in ratios) >= _MOST_TURNS
