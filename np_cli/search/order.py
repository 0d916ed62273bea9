"""The order in which candidates are tried. They are numbered from the fastest, which is 0."""

from collections.abc import Mapping

_FAILS_THAT_BRACKET = 2


def next_candidate(passed: Mapping[int, bool], count: int, anchor: int, *, exhaustive: bool = False) -> int | None:
    """Given the verdicts so far, the candidate to try next, or None when none is left.

    Until one passes, the search goes from the anchor to ever slower candidates. After that only a faster one could win,
    so it goes the other way, until the two just faster than the best pass have both failed.
    """
    best = best_candidate(passed)
    ahead = range(anchor, count) if best is None else range(best - 1, max(best - 1 - _FAILS_THAT_BRACKET, -1), -1)
    return next((index for index in (*ahead, *range(count * exhaustive)) if index not in passed), None)


def best_candidate(passed: Mapping[int, bool]) -> int | None:
    return min((index for index, has_passed in passed.items() if has_passed), default=None)
