"""What timings can tell apart. A shared machine's speed changes within seconds, so each turn is compared alone."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from np_cli.report.model import ProfileReport
from np_cli.runner.contest.field import Entry

FAR_BEHIND = 2.0  # timings of different moments must differ by this factor: a busy neighbour halves a matmul's speed
_LEAST_LEAD = 0.2  # over the number of turns, so 2% with ten
_MOST_TURNS = 0.75  # of ten turns, eight, which equal models reach by chance once in eighteen

Turns = Sequence[float | None]
"""The seconds of each turn's best run, if it had one."""


@dataclass(frozen=True)
class Race:
    """Models that were timed in turns."""

    timings: Mapping[Entry, ProfileReport] = field(default_factory=dict)
    turns: Mapping[Entry, Turns] = field(default_factory=dict)
    original: ProfileReport | None = None
    original_turns: Turns = ()

    def is_behind_the_original(self, entry: Entry) -> bool:
        return bool(self.original_turns) and is_slower(self.turns[entry], self.original_turns)

    def fastest(self) -> Entry:
        return min(self.turns, key=lambda entry: statistics.geometric_mean(filter(None, self.turns[entry])))

    def level_with_the_fastest(self) -> list[Entry]:
        return [entry for entry, turns in self.turns.items() if not is_slower(turns, self.turns[self.fastest()])]

    def why_behind(self, entry: Entry) -> str:
        factor = statistics.median(_ratios(self.turns[entry], self.turns[fastest := self.fastest()]))
        return f"It is slower than trial {fastest.number}: timed in turns, it takes {factor:.2f} times as long."


def is_slower(one: Turns, other: Turns) -> bool:
    """Whether it is so beyond the noise, by a sign test."""
    ratios = _ratios(one, other)
    is_far = statistics.median(ratios) > 1 + _LEAST_LEAD / len(ratios)
    return is_far and statistics.mean(each > 1 for each in ratios) >= _MOST_TURNS


def _ratios(one: Turns, other: Turns) -> list[float]:
    return [own / theirs for own, theirs in zip(one, other, strict=True) if own and theirs]
