"""The greedy solution of a multiple-choice knapsack, which trades error for time in every budget search.

Each unit (a layer, or a group of layers) holds one of its options. Taking the cheapest change first is exact at every
total that the sequence of changes reaches, so one sequence serves any budget.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

Unit = TypeVar("Unit")
Option = TypeVar("Option")


def cheapest_changes(
    start: Mapping[Unit, Option],
    successors: Callable[[Unit, Option], Iterable[Option]],
    price: Callable[[Unit, Option, Option], float],
    free_below: float = -math.inf,
) -> Iterator[tuple[Unit, Option, Option]]:
    """Yields (unit, old option, new option), lowest `price(unit, old, new)` first, until no unit has a successor.

    Changes of equal price come in the order of `start`, as do all those priced under `free_below`.
    """

    def path(unit: Unit, held: Option) -> Iterator[tuple[float, tuple[Unit, Option, Option]]]:
        while offers := [(price(unit, held, option), option) for option in successors(unit, held)]:
            lowest, best = min(offers, key=lambda offer: offer[0])
            yield max(lowest, free_below), (unit, held, best)
            held = best

    paths = [path(unit, option) for unit, option in start.items()]
    return (change for _, change in heapq.merge(*paths, key=lambda priced: priced[0]))
