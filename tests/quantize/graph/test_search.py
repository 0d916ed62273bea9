"""Automatic mixed precision. The oracle for a trial is the whole model, quantized by hand the same way."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

from np_cli.data.samples import Batch
from np_cli.errors import SettingError
from np_cli.formats.schemes import Scheme, WeightType
from np_cli.measure.metrics import Metric, Requirement
from np_cli.quantize.graph import trials
from np_cli.quantize.graph.precision import check_settings
from np_cli.quantize.graph.settings import (
    AutomaticSettings,
    Candidate,
    ErrorMetric,
    Override,
    QuantizeSettings,
    Rule,
    RuleKind,
    Techniques,
)
from np_cli.quantize.settings import WeightSettings
from np_cli.search.graph.budget import promotions
from tests.quantize.graph.harness import (
    Arrays,
    analyze_sensitivity,
    list_modules,
    normal,
    quantize,
    residual_cnn,
    run,
    snr,
    write_model,
)

PLAIN = Techniques(smoothing=False, outlier_channels=False)
NAMES = [f"layer{index}" for index in range(10)]
FOUR_AND_EIGHT = (Candidate(Scheme.W4_A8_DYNAMIC, 0.7), Candidate(Scheme.W8_A8_DYNAMIC, 0.3))


def stack(folder, spike=1.0, width=64, count=32):
    """Ten residual layers of rising weight. One input channel of layer 6 is `spike` times the others, and unused."""
    lines, weights = [], {"spike": np.where(np.arange(width) == 0, spike, 1).astype("f")}
    for index, name in enumerate(NAMES):
        source = "wide" if index == 6 else f"h{index}"
        lines += ["wide = Mul(h6, spike)"] * (index == 6)
        lines.append(
            f"{name} = MatMul({source}, w{index})  t{index} = Tanh({name})  h{index + 1} = Add(h{index}, t{index})"
        )
        weights[f"w{index}"] = normal(width, width, seed=index, scale=0.1 * 1.25 ** (index * 7 % 10) / width**0.5)
    weights["w6"][0] = 0
    text = f"g (float[N, T, {width}] h0) => (float[N, T, {width}] h10) {{ {' '.join(lines)} }}"
    return write_model(folder, text, **weights), Arrays.of(1, h0=normal(count, 16, width))


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    """A budget's choice follows measured times. Seeded ones keep these tests from following the machine's load."""
    generator, now = random.Random(0), itertools.count()
    monkeypatch.setattr(trials, "time", SimpleNamespace(perf_counter=lambda: next(now) + generator.random() / 20))


def in_float(*names):
    return tuple(Rule(RuleKind.BY_NAME, f"{name}$", None) for name in names)


@pytest.mark.parametrize("build", [stack, residual_cnn])
def test_a_trial_equals_quantizing_that_module_alone(tmp_path, build):
    source, samples = build(tmp_path)
    rows = analyze_sensitivity(source, QuantizeSettings(), samples, num_samples=len(samples)).modules
    assert [row.snr for row in rows] == sorted(row.snr for row in rows)
    for row in rows[::2]:
        alone = quantize(source, samples, rules=in_float(*(other.name for other in rows if other is not row)))
        assert row.snr == pytest.approx(alone.snr(), abs=0.05)


@pytest.mark.parametrize("metric", ErrorMetric)
def test_the_module_that_broke_a_model_is_named(tmp_path, metric):
    source, samples = stack(tmp_path, spike=3000)
    found = analyze_sensitivity(source, QuantizeSettings(techniques=PLAIN), samples, metric)
    assert found.culprit == "layer6"
    assert f'"{found.modules[0].id}": null' in found.verdict
    cured = quantize(
        source, samples, techniques=PLAIN, rules=(Rule(RuleKind.BY_MODULE, str(found.modules[0].id), None),)
    )
    assert cured.snr() > found.snr + 15
    assert analyze_sensitivity(source, QuantizeSettings(), samples, metric).culprit is None


@pytest.mark.parametrize("metric", ErrorMetric)
def test_greedy_beats_random_assignments_at_equal_ratios(tmp_path, metric):
    model, scheme = stack(tmp_path, count=8), Scheme.W4_A8_DYNAMIC
    greedy = quantize(*model, scheme=scheme, automatic=AutomaticSettings(metric, FOUR_AND_EIGHT))
    assert greedy.result.summary.automatic.shares == {"W4-A8_dynamic": 7, "W8-A8_dynamic": 3}
    assert (greedy.operators()["MatMulNBits"], greedy.operators()["DynamicQuantizeMatMul"]) == (7, 3)
    best, generator = greedy.snr(), random.Random(0)
    for _ in range(5):
        wider = [
            Rule(RuleKind.BY_NAME, name, Override(WeightSettings(WeightType.INT8)))
            for name in generator.sample(NAMES, 3)
        ]
        assert quantize(*model, scheme=scheme, rules=tuple(wider)).snr() < best


def test_manual_rules_win_and_the_ratios_apply_to_the_rest(tmp_path):
    source, samples = stack(tmp_path, spike=3000)
    automatic = AutomaticSettings(candidates=(Candidate(Scheme.W8_A8, 0.8), Candidate(None, 0.2)))
    settings = {"techniques": PLAIN, "rules": in_float(*NAMES[:5]), "automatic": automatic}
    chosen = quantize(source, samples, **settings).result.summary.automatic.modules
    assert chosen == dict.fromkeys(NAMES[5:], "W8-A8") | {"layer6": "float"}
    rows = {
        row.name: (row.precision, row.chosen_by) for row in list_modules(source, QuantizeSettings(**settings), chosen)
    }
    assert (rows["layer0"], rows["layer6"]) == (("float", "by_name layer0$"), ("float", "automatic"))


@pytest.mark.parametrize("bound", [30, 50, 58])
def test_a_budget_holds_on_new_inputs(tmp_path, bound):
    model = stack(tmp_path, spike=3000, width=128)
    quantized = quantize(
        *model, techniques=PLAIN, automatic=AutomaticSettings(budget=(Requirement(Metric.SNR, bound),))
    )
    budget = quantized.result.summary.automatic.budget
    assert budget.met and (budget.search_samples, budget.confirmation_samples) == (8, 8)
    assert quantized.result.summary.calibration_samples == 16
    unseen = {"h0": normal(64, 16, 128, seed=9)}
    # 8 samples confirm it only to within a decibel.
    assert snr(run(quantized.source, unseen)[0], run(quantized.path, unseen)[0]) > bound - 1


def test_a_budget_in_a_convolutional_network(tmp_path):
    source, _ = residual_cnn(tmp_path)
    samples = Arrays.of(1, x=normal(32, 3, 16, 16))
    bound = quantize(source, samples).snr() + 6
    quantized = quantize(source, samples, automatic=AutomaticSettings(budget=(Requirement(Metric.SNR, bound),)))
    assert quantized.result.summary.automatic.budget.met
    assert quantized.snr() > bound - 1


def test_a_budget_on_labels(tmp_path):
    source, _ = residual_cnn(tmp_path)
    inputs = [{"x": normal(1, 3, 16, 16, seed=seed)} for seed in range(16)]
    samples = Arrays([Batch(each, 1, run(source, each)[0].argmax(axis=-1)) for each in inputs])
    result = quantize(
        source, samples, automatic=AutomaticSettings(budget=(Requirement(Metric.TOP1_ACCURACY, max_drop=0.01),))
    ).result
    assert result.summary.automatic.budget.met


@pytest.mark.parametrize("seed", range(4))
def test_an_agreement_that_few_samples_cannot_count_holds_on_new_inputs(tmp_path, seed):
    source = write_model(
        tmp_path,
        "g (float[N, 64] x) => (float[N, 10] y) { up = MatMul(x, w1)  active = Relu(up)  y = MatMul(active, w2) }",
        w1=normal(64, 96, seed=seed),
        w2=normal(96, 10, seed=seed),
    )
    samples, unseen = Arrays.of(1, x=normal(32, 64, seed=seed)), {"x": normal(4000, 64, seed=9)}

    def agreement(**settings):
        found = quantize(source, samples, scheme=Scheme.W4_A16, **settings).path
        return np.mean(run(source, unseen)[0].argmax(axis=1) == run(found, unseen)[0].argmax(axis=1))

    assert agreement() < 0.92
    assert agreement(automatic=AutomaticSettings(budget=(Requirement(Metric.AGREEMENT, 0.97),))) > 0.97


def test_a_budget_that_a_manual_rule_puts_out_of_reach_gives_the_nearest_result(tmp_path):
    rules = (Rule(RuleKind.BY_NAME, "layer7", Override(WeightSettings(WeightType.INT4))),)
    found = quantize(*stack(tmp_path), rules=rules, automatic=AutomaticSettings(budget=(Requirement(Metric.SNR, 70),)))
    automatic = found.result.summary.automatic
    assert not automatic.budget.met and "must be at least 70" in automatic.budget.verdicts[0]
    assert automatic.shares == {"float": 9}


@pytest.mark.parametrize(("bound", "met"), [(None, None), (20, True), (90, False)])
def test_manual_rules_that_leave_nothing_to_search_give_a_warning_and_are_still_judged(tmp_path, bound, met):
    automatic = AutomaticSettings(budget=(Requirement(Metric.SNR, bound),) if bound else ())
    rules = (Rule(RuleKind.BY_OPERATOR, "LINEAR", Override(WeightSettings(WeightType.INT8))),)
    result = quantize(*stack(tmp_path), rules=rules, automatic=automatic).result
    assert any("no module to choose for" in warning for warning in result.warnings)
    assert result.summary.modules["static integer product"] == 10
    assert getattr(result.summary.automatic.budget, "met", None) is met


def test_a_budget_needs_samples_to_spare(tmp_path):
    with pytest.raises(SettingError, match="at least 8"):
        quantize(*stack(tmp_path, count=4), automatic=AutomaticSettings(budget=(Requirement(Metric.SNR, 20),)))


def test_promotions_go_by_damage_removed_for_time_added():
    class Named(str):
        key = property(str)

    a, b = Named("a"), Named("b")
    trials = {
        (a, "fast"): (9, 0),
        (a, "fine"): (1, 1),
        (a, None): (0, 10),
        (b, "fast"): (4, 0),
        (b, "fine"): (3.9, 2),
        (b, None): (0, 4),
    }
    damage, seconds = ({trial: pair[index] for trial, pair in trials.items()} for index in (0, 1))
    mixes = promotions(dict.fromkeys((a, b), ("fast", "fine", None)), damage, seconds)
    assert [tuple(mix.values()) for mix in mixes] == [("fast", "fast"), ("fine", "fast"), ("fine", None), (None, None)]


@pytest.mark.parametrize(
    ("automatic", "problem"),
    [
        (AutomaticSettings(candidates=(Candidate(Scheme.W8_A8, 0.9), Candidate(None, 0.2))), "0.9, 0.2"),
        (AutomaticSettings(candidates=(Candidate(Scheme.W8_A8, 1.0), Candidate(None))), "no `ratio`"),
        (AutomaticSettings(candidates=(Candidate(Scheme.W8_A8, 0.5),) * 2), "twice"),
        (AutomaticSettings(candidates=FOUR_AND_EIGHT, budget=(Requirement(Metric.SNR, 20),)), "chooses the ratios"),
    ],
)
def test_candidates_that_make_no_sense_are_refused(automatic, problem):
    (error,) = check_settings(QuantizeSettings(automatic=automatic))
    assert problem in error.problem
