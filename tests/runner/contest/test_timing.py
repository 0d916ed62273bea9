import numpy as np
import pytest

from np_cli.runner.contest.timing import Race, is_slower


def races(*seconds, count=400):
    """The machine's speed changes by up to a half from turn to turn, and now and then one model is disturbed."""
    random = np.random.default_rng(0)
    shape = count, len(seconds), 10
    machine, disturbed = random.uniform(1, 1.5, (count, 1, 10)), 1 + 0.3 * (random.random(shape) < 0.05)
    return (np.array(seconds)[:, None] * machine * disturbed * random.lognormal(0, 0.015, shape)).tolist()


@pytest.mark.parametrize(("ratio", "least", "most"), [(0.95, 0, 0), (1, 0, 0.02), (1.05, 0.9, 1), (1.5, 1, 1)])
def test_a_lead_of_a_twentieth_shows_on_a_busy_machine_and_equal_models_tie(ratio, least, most):
    assert least <= np.mean([is_slower(*race) for race in races(ratio, 1)]) <= most


def test_only_the_turns_in_which_both_ran_are_compared():
    race = Race(turns={"slow": [3, None, 3], "fast": [2, 2, 2], "level": [2.01, 2.01, None]})
    assert race.level_with_the_fastest() == ["fast", "level"]


def test_one_turn_shows_only_a_large_lead():
    assert [is_slower([ratio, None], [1, 1]) for ratio in (1.1, 1.3)] == [False, True]


def test_the_input_model_is_compared_only_if_it_took_part():
    turns = {"slow": [3] * 10, "fast": [1] * 10}
    assert [Race(turns=turns, original_turns=[2] * 10).is_behind_the_original(each) for each in turns] == [True, False]
    assert not Race(turns=turns).is_behind_the_original("slow")
