import random
from itertools import product

import pytest

from np_cli.search.frontier import Change, build_frontier, next_position
from np_cli.search.modes import Mode

MODES = (Mode.FP8, Mode.MXFP6_E2M3, Mode.MXFP4)


def random_options(generator, groups):
    return [
        Change(f"group {group}", mode, generator.choice([-1, 1, 2, 2, 3, 5]), generator.expovariate(100))
        for group in range(groups)
        for mode in MODES
    ]


@pytest.mark.parametrize("seed", range(10))
def test_no_mix_saves_more_for_the_same_damage(seed):
    options = random_options(random.Random(seed), 4)
    frontier, by_choice = build_frontier(options), {(each.group, each.mode): each for each in options}
    every_mix = [
        (sum(each.saving for each in chosen if each), sum(each.error for each in chosen if each))
        for chosen in product(*([None, *options[at : at + 3]] for at in range(0, 12, 3)))
    ]
    for position, error in enumerate(frontier.errors):
        chosen = [by_choice[choice] for choice in frontier.modes(position).items()]
        assert sum(each.error for each in chosen) == pytest.approx(error)
        assert sum(each.saving for each in chosen) == max(saved for saved, cost in every_mix if cost <= error + 1e-12)


@pytest.mark.parametrize("factor", [0.3, 1, 4, 30])
@pytest.mark.parametrize("power", [1, 1.3])
def test_four_trials_come_near_the_budget_however_wrong_the_prediction(factor, power):
    frontier, budget = build_frontier(random_options(random.Random(0), 300)), 0.1
    true = [factor * budget * (error / budget) ** power for error in frontier.errors]
    drops = {}
    while len(drops) < 4 and (position := next_position(frontier, drops, budget)):
        assert position not in drops
        drops[position] = true[position]
    assert max(drop for drop in drops.values() if drop <= budget) > 0.75 * budget


def test_it_stops_at_either_end():
    frontier = build_frontier(random_options(random.Random(0), 5))
    assert next_position(frontier, {len(frontier.changes): 0.0}, 0.1) is None
    assert next_position(frontier, {1: float("inf")}, 0.1) is None
    assert next_position(build_frontier([]), {}, 0.1) is None
