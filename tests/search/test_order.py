from itertools import product

import pytest

from np_cli.search.walk import best_candidate, next_adjacent


def walk(passes, anchor, exhaustive=False):
    """The verdicts, in the order in which they were asked for."""
    passed = {}
    while (index := next_adjacent(passed, len(passes), anchor, exhaustive=exhaustive)) is not None:
        assert index not in passed
        passed[index] = passes[index]
    return passed


def every_case(most=7):
    for count in range(1, most + 1):
        yield from product(product((False, True), repeat=count), range(count))


@pytest.mark.parametrize(
    ("verdicts", "anchor", "order"),
    [
        ("FFFPPPP", 5, [5, 4, 3, 2, 1]),
        ("FFFFFPP", 2, [2, 3, 4, 5]),
        ("FFFFPPP", 3, [3, 4, 2]),
        ("FFPFPPP", 4, [4, 3, 2, 1, 0]),  # one fail is no bracket
        ("PFFPPPP", 3, [3, 2, 1]),
        ("PPP", 1, [1, 0]),
        ("FFF", 1, [1, 2]),
    ],
)
def test_the_order(verdicts, anchor, order):
    assert list(walk([verdict == "P" for verdict in verdicts], anchor)) == order


def test_it_ends_with_the_budget_bracketed_and_tries_nothing_that_cannot_win():
    for passes, anchor in every_case():
        passed = walk(passes, anchor)
        order, best = list(passed), best_candidate(passed)
        assert order[0] == anchor
        assert sorted(order) == list(range(min(order), max(order) + 1))
        if best is None:
            assert not any(passes[anchor:])
            continue
        assert all(passed[faster] is False for faster in range(max(best - 2, 0), best))
        for at, index in enumerate(order):
            assert all(index < earlier for earlier in order[:at] if passes[earlier])


def test_where_faster_is_always_worse_it_finds_the_fastest_pass_from_any_anchor():
    for passes, anchor in every_case():
        if list(passes) == sorted(passes) and any(passes):
            assert best_candidate(walk(passes, anchor)) == passes.index(True)


def test_an_exhaustive_walk_tries_all_and_begins_as_the_plain_one():
    for passes, anchor in every_case(6):
        plain, everything = walk(passes, anchor), walk(passes, anchor, exhaustive=True)
        assert len(everything) == len(passes)
        assert list(everything)[: len(plain)] == list(plain)
