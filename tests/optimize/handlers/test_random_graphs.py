"""Random graphs under random subsets of handlers.

For a long campaign: `python -m tests.optimize.handlers.test_random_graphs FIRST_SEED COUNT`.
Seeds 9324 and 19491 fail on a fault in ONNX Runtime, which cannot run an input that is cast to double and back and
then read inside an `If` or a `Loop`. In a run, the output check catches that.
"""

import random
import sys
from collections import Counter

import onnx
import pytest

from np_cli.errors import NpError
from tests.optimize.handlers.graphs import ALL, DEFAULTS, assert_same_outputs, rewrite, session
from tests.optimize.handlers.random_graphs import random_graph


def check(seed):
    """Returns how often each handler fired, or None if the runtime rejects the generated graph itself."""
    before, feeds = random_graph(seed)
    try:
        expected = list(map(session(before).run, feeds))
    except NpError:
        return None
    chance = random.Random(f"handlers {seed}")
    share = chance.choice([0.2, 0.5, 0.8])
    handlers = chance.choice([ALL, DEFAULTS, *[[name for name in ALL if chance.random() < share]] * 3])
    after, fired = rewrite(before, *handlers)
    onnx.checker.check_model(after)
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    for found, outputs in zip(map(session(after).run, feeds), expected, strict=True):
        assert_same_outputs(found, outputs, tolerance=2e-4)
    again = rewrite(after, *handlers)[1]
    assert not again, f"a second pass fired {dict(again)}"
    return fired


@pytest.mark.parametrize("first", [0, 100, *(pytest.param(each, marks=pytest.mark.slow) for each in (200, 300))])
def test_outputs_are_equal_and_a_second_pass_changes_nothing(first):
    results = [fired for fired in map(check, range(first, first + 100)) if fired is not None]
    assert len(results) > 90
    assert len(sum(results, Counter())) > 35


def test_a_dynamic_size_that_onnx_infers_as_zero_is_not_folded():
    assert check(19809)["FuseConstantPath"]


def campaign(first, count):
    total, checked, failures = Counter(), 0, 0
    for seed in range(first, first + count):
        try:
            fired = check(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {' '.join(repr(error).split())[:300]}", flush=True)
        else:
            checked += fired is not None
            total.update(fired or {})
    idle = sorted(set(ALL) - set(total))
    print(f"{checked} graphs equal, {failures} failed, {total.total()} rewrites; never fired: {idle}")
    return failures


if __name__ == "__main__":
    sys.exit(bool(campaign(*map(int, sys.argv[1:]))))
