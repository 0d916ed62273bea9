"""The order of trials, on simulated speeds and errors, against trying every one."""

import random
from itertools import product

import pytest

from np_cli.config.run_files import Cost
from np_cli.runner.contest.field import Entry, Standing, next_entry, reason_to_pass_over

KEEPS = (1, 0.85, 0.7, 0.6, 0.5, 0.4)


def hold(entries, latency, passes):
    """The entries in the order in which they ran."""
    ran = []
    while entry := next_entry(entries, Cost.LATENCY):
        ran.append(entry)
        entry.cost = latency(entry)
        leader = min((each for each in entries if each.standing is Standing.ELIGIBLE), key=latency, default=None)
        if leader and leader.cost < entry.cost:
            entry.standing, entry.leader = Standing.BEHIND, leader
        else:
            entry.standing = Standing.ELIGIBLE if passes(entry) else Standing.MISSED
    return ran


def grid():
    return [Entry(number, None, *point) for number, point in enumerate(product("ab", KEEPS, (0, 1, 2)))]


@pytest.mark.parametrize("seed", range(60))
def test_few_trials_find_the_fastest_that_passes(seed):
    draw, entries = random.Random(seed), grid()
    speeds, least_keep, least_gentleness = (
        {name: draw.uniform(1, 2) for name in "ab"},
        draw.choice(KEEPS),
        draw.randrange(4),
    )

    def latency(entry):
        return speeds[entry.target] * (0.2 + entry.keep) * (1 + entry.gentleness / 4)

    def passes(entry):
        return entry.keep >= least_keep and entry.gentleness >= least_gentleness

    ran = hold(entries, latency, passes)
    found = min((each for each in entries if each.standing is Standing.ELIGIBLE), key=latency, default=None)
    assert found is min(filter(passes, entries), key=latency, default=None)
    assert len(ran) <= len(entries) / 3 and ran[0] is entries[0]
    assert all(reason_to_pass_over(each, entries, Cost.LATENCY) for each in entries if each not in ran)


def test_trials_that_differ_in_another_setting_say_nothing_of_each_other():
    entries = [Entry(number, line, "a", 1, 0) for number, line in enumerate("xyz")]
    assert hold(entries, lambda entry: 1, lambda entry: False) == entries


@pytest.mark.parametrize(("least", "expected"), [(0.5, [0, 1, 0.5]), (1.5, [0, 1, 2, 1.5]), (3, [0, 1, 2])])
def test_a_mix_is_searched_only_once_a_gentler_scheme_has_passed(least, expected):
    entries = [Entry(number, None, "a", 1, number / 2, is_mix=bool(number % 2)) for number in range(5)]
    ran = hold(entries, lambda entry: 1 + entry.gentleness, lambda entry: entry.gentleness >= least)
    assert [each.gentleness for each in ran] == expected


@pytest.mark.parametrize(("least_float", "expected"), [(0.05, "a a a a+0.05 b"), (1, "a a a a+0.05 a+0.25 b b b")])
def test_where_every_scheme_misses_float_is_added_before_another_target_is_tried(least_float, expected):
    """The weights alone cause the error, so the gentlest scheme's miss says nothing of a mix with float."""
    kinds = [(1, 0, False, 0), (1, 1, False, 0), (1, 0, True, 0.05), (1, 0, True, 0.25), (1, 2, False, 0), (0.5, 0)]
    entries = [Entry(number, None, target, *kind) for number, (target, kind) in enumerate(product("ab", kinds))]

    def latency(entry):
        return entry.keep * (1 + entry.gentleness / 4 + entry.float_share) * (2 if entry.target == "b" else 1)

    ran = hold(entries, latency, lambda entry: entry.float_share >= least_float)
    assert " ".join(f"{each.target}{f'+{each.float_share}' * each.is_mix}" for each in ran) == expected


def test_the_gentler_mix_goes_first_and_its_miss_settles_the_harsher():
    entries = [Entry(number, None, "a", 1, number % 2, True, (0.05, 0.25)[number // 2]) for number in range(4)]
    ran = hold(entries, lambda entry: 1 + entry.gentleness, lambda entry: entry.float_share > 0.1)
    assert [each.number for each in ran] == [1, 3, 2]


@pytest.mark.parametrize("dynamic_passes", [False, True])
def test_a_scheme_that_passes_on_the_second_target_alone_is_found_and_pruned(dynamic_passes):
    kinds = [(1, 0, True, 0.25), (1, 2), *product(KEEPS, (0, 1))]
    entries = [Entry(number, None, target, *kind) for number, (target, kind) in enumerate(product("ab", kinds))]

    def latency(entry):
        return entry.keep * (1 + entry.gentleness / 2 + entry.float_share) * (0.9 if entry.target == "b" else 1)

    def passes(entry):
        return entry.keep >= 0.6 and (entry.target == "b" or entry.gentleness >= 2 - dynamic_passes)

    hold(entries, latency, passes)
    found = min((each for each in entries if each.standing is Standing.ELIGIBLE), key=latency)
    assert (found.target, found.harshness) == ("b", (0.6, 0, 0))


def test_schemes_of_one_width_all_run():
    entries = [Entry(number, None, "a", 1, 4) for number in range(3)]
    assert hold(entries, lambda entry: 3 - entry.number, lambda entry: entry.number > 0) == entries


def test_a_target_that_cannot_prune_does_not_stop_another_from_pruning():
    entries = [Entry(0, None, "fast", 1, 0), Entry(1, None, "slow", 1, 0), Entry(2, None, "slow", 0.5, 0)]
    hold(entries, lambda entry: entry.keep * (1 if entry.target == "fast" else 1.5), lambda entry: True)
    assert entries[2].standing is Standing.ELIGIBLE
