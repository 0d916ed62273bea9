"""The greedy solution of a multiple-choice knapsack, which trades error for time in every budget search.

Each unit (a layer, or a group of layers) holds one of its options. Taking the cheapest change first is exact at every
total that the sequence of changes reaches, so one sequence serves any budget.
"""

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
    *,
    affected: Callable[[Unit], Iterable[Unit]] = lambda unit: (),
) -> Iterator[tuple[Unit, Option, Option]]:
    """Yields (unit, old option, new option), lowest `price(unit, old, new)` first, until no unit has a successor.

    Changes of equal price come in the order of `start`, as do all those priced under `free_below`. `affected` names
    the units whose prices a change to one may alter.
    """
    held = dict(start)

    def offer(unit: Unit) -> tuple[float, Option] | None:
        offers = [(price(unit, held[unit], option), option) for option in successors(unit, held[unit])]
        return min(offers, key=lambda each: each[0], default=None)

    offers = {unit: offer(unit) for unit in held}
    while open_offers := {unit: each for unit, each in offers.items() if each}:
        unit = min(open_offers, key=lambda each: max(open_offers[each][0], free_below))
        yield unit, held[unit], open_offers[unit][1]
        held[unit] = open_offers[unit][1]
        offers |= {each: offer(each) for each in {unit, *affected(unit)}}
