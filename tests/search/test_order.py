import math
import random
from itertools import product

import pytest
import transformers

from benchmarks.walk import HARM, QUESTIONS, outcome
from np_cli.search.discovery import read_layout
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode
from np_cli.search.roofline.candidates import list_candidates
from np_cli.search.roofline.scorer import Roofline
from np_cli.search.verdicts import MixVerdict
from np_cli.search.walk import AdaptiveOrder, best_candidate, find_anchor, next_adjacent
from tests.search.helpers import serving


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


@pytest.fixture(scope="module")
def ranked(tmp_path_factory):
    """Qwen3.5's four partitions in an MI355X's six modes."""
    transformers.Qwen3_5MoeTextConfig(num_hidden_layers=4).save_pretrained(folder := tmp_path_factory.mktemp("qwen"))
    roofline = Roofline(layout := read_layout(folder), settings := serving("mi355"))
    candidates = roofline.rank(mix for mix in list_candidates(layout, settings)[0] if mix.used_modes)
    anchor = find_anchor(candidates, roofline, settings.modes)
    return candidates, AdaptiveOrder(candidates, roofline.estimate(Mix({})), anchor, 0.02, QUESTIONS, 20)


def exact(drop):
    return MixVerdict(1 - drop, 1, drop, (drop - 1e-4, drop + 1e-4), QUESTIONS, drop < 0.02, abs(drop - 0.02) > 1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_the_adaptive_walk_comes_near_the_best_in_few_steps_and_skips_what_a_failure_rules_out(ranked, seed):
    (candidates, order), draw, tried = ranked, random.Random(seed), []
    shares = {partition: 0.03 * draw.lognormvariate(0, 1) for partition in candidates[0].mix.modes}
    verdicts = [
        exact(sum(shares[part] * HARM.get(mode, 0) for part, mode in each.mix.modes.items())) for each in candidates
    ]
    best, count = outcome(order, lambda index: tried.append(index) or verdicts[index])
    ideal = next(each for each, verdict in zip(candidates, verdicts, strict=True) if verdict.is_certain_pass)
    assert count <= 20 and candidates[best].decode_tokens_per_second > 0.98 * ideal.decode_tokens_per_second
    for at, failed in ((at, candidates[each].mix.modes) for at, each in enumerate(tried) if not verdicts[each].passed):
        for later in (candidates[each].mix.modes for each in tried[at + 1 :] if not verdicts[each].passed):
            assert not all(mode in (Mode.NATIVE, later[part]) for part, mode in failed.items())


@pytest.mark.parametrize("drop", [0.5, math.inf])
def test_if_everything_fails_the_adaptive_walk_soon_gives_up(ranked, drop):
    best, count = outcome(ranked[1], lambda index: exact(drop))
    assert best is None and count <= 12
