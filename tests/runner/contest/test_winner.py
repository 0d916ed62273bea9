"""Sweeps that name a winner, through the command line."""

import csv
import json
import math
from types import SimpleNamespace

import numpy
import onnxruntime
import pytest

from np_cli.report.model import read_report
from np_cli.report.trials import Objective
from np_cli.runner import schedule
from np_cli.runner.contest import confirmation, run
from np_cli.runner.contest.confirmation import Confirmations
from np_cli.runner.contest.run import Contest
from np_cli.runner.contest.timing import Race
from np_cli.runner.plan import make_plan
from np_cli.runner.tasks import Builder, Logged
from np_cli.steps.samples import open_data
from np_cli.workspace.experiment import load_trials
from tests.experiments import copy_experiment, edit, make_experiment, np

RUN = """\
steps: [graph_quantize]
sweep:
  cases:
    - {"graph_quantize[0].scheme": W4-A16}
    - {"graph_quantize[0].scheme": W8-A16, "graph_quantize[0].mixed_precision.by_name": {hidden: null}}
    - {"graph_quantize[0].scheme": W8-A16}
winner: size
evaluate: [{metrics: [SNR], require: {SNR: 30}}]
"""


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = make_experiment(tmp_path_factory.mktemp("winner"), RUN)
    return folder, np(folder, "run")


@pytest.fixture
def won(first, tmp_path):
    return copy_experiment(first[0], tmp_path / "copy")


def parts_of(folder):
    """The samples that calibrate, choose and confirm."""
    trial = load_trials(folder)[0]
    plan, model = (
        make_plan(trial, Builder(trial.workspace.state, Logged())),
        folder / "trials/0/01_graph_quantize/artifacts",
    )
    return [open_data(data, model) for data in (plan.calibration, plan.evaluate.job.data, plan.confirm.job.data)]


def reject(monkeypatch, number):
    """Makes the confirmation samples reject that trial, and no other."""
    confirm = Confirmations._measure

    def unlucky(confirmations, entry):
        report = confirm(confirmations, entry)
        verdicts = report.evaluate[0].requirements
        verdicts[0] = verdicts[0].model_copy(update={"met": entry.number != number})
        return report

    monkeypatch.setattr(Confirmations, "_measure", unlucky)


def test_the_smallest_that_meets_the_requirement_wins_and_each_other_says_why_not(first):
    folder, result = first
    report = read_report(folder)
    assert (result.status, report.winner.trial, report.winner.confirmed) == (0, 2, True)
    assert [trial.status for trial in report.trials] == ["requirement_not_met", "succeeded", "succeeded"]
    assert "must be at least 30" in report.trials[0].lost and "larger than trial 2" in report.trials[1].lost
    chose, confirmed = (each.evaluate[0].metrics[0] for each in (report.trials[2], report.winner))
    assert chose.samples == confirmed.samples == 20 and chose.value != confirmed.value
    assert f"is {confirmed.value:.1f} dB, on 20 samples that played no part in the choice" in result.out
    page = (folder / "report.html").read_text()
    assert "Trial 2 wins" in page and "larger than trial 2" in page


def test_export_needs_no_trial_and_holds_the_whole_sweep_to_its_files(won):
    assert np(won, "export", "--output", won / "out").status == 0
    manifest = json.loads((won / "out" / "manifest.json").read_text())
    assert (manifest["trial"], manifest["metrics"][0]["value"]) == (
        2,
        read_report(won).winner.evaluate[0].metrics[0].value,
    )
    edit(won / "run.yaml", "W4-A16", "W8-A8")
    assert "settings have changed" in np(won, "export", "--output", won / "other").err


def make_the_confirmation_harder(won):
    """Returns the winner's SNR on the confirmation samples, and on the others. The halves may change places."""
    report = read_report(won)
    chose, confirmed = (each.evaluate[0].metrics[0].value for each in (report.trials[2], report.winner))
    if chose < confirmed:
        first, second = (each.indices for each in parts_of(won)[1:])
        x = numpy.load(file := won.parents[2] / "evaluation.npz")["x"]
        x[[*first, *second]] = x[[*second, *first]]
        numpy.savez(file, x=x)
    return sorted([chose, confirmed])


def test_a_trial_that_misses_on_the_confirmation_samples_gives_way_to_the_next(won):
    edit(won / "run.yaml", "SNR: 30", f"SNR: {sum(make_the_confirmation_harder(won)) / 2}")
    result, report = np(won, "run"), read_report(won)
    assert (result.status, report.winner.trial, report.winner.confirmed) == (0, 1, False)
    assert report.trials[2].status == "requirement_not_met" and "confirmation samples" in report.trials[2].lost
    assert "played no part" not in result.out and "had ruled out 1 trial" in result.out
    assert np(won, "export", "--trial", 2, "--output", won / "out").status == 3


@pytest.mark.parametrize(("toward_the_better", "winner"), [(0.1, 2), (0.9, 1)])
def test_an_unlucky_miss_is_judged_again_on_both_halves(won, monkeypatch, toward_the_better, winner):
    confirmed, chose = make_the_confirmation_harder(won)
    edit(won / "run.yaml", "SNR: 30", f"SNR: {confirmed + toward_the_better * (chose - confirmed)}")
    monkeypatch.setattr(confirmation, "is_unlucky", lambda report: bool(report.unmet()))
    result, report = np(won, "run"), read_report(won)
    assert (result.status, report.winner.trial, report.winner.confirmed) == (0, winner, False)
    assert report.winner.evaluate[0].metrics[0].samples == (40 if winner == 2 else 20)
    assert ("On the other half alone it missed" in result.out) == (winner == 2) and "played no part" not in result.out
    assert np(won, "export", "--trial", 2, "--output", won / "out").status == (0 if winner == 2 else 3)


def plant_borderline_samples(won, half, count):
    """Samples that the float model gets right by a hair, and trial 2 gets wrong."""
    files = won.parents[2] / "model.onnx", won / "trials/2/01_graph_quantize/artifacts/model.onnx"
    sessions = [onnxruntime.InferenceSession(file) for file in files]
    data = dict(numpy.load(file := won.parents[2] / "evaluation.npz"))
    steps = numpy.linspace(0, 1, 2001, dtype="float32")[:, None, None]
    between = (steps * data["x"][:20] + (1 - steps) * data["x"][20:]).reshape(-1, 64)
    before, after = (each.run(None, {"x": between})[0].argmax(axis=1) for each in sessions)
    changed = numpy.flatnonzero(before != after)[:count]
    places = parts_of(won)[1 + half].indices[:count]
    data["x"][places], data["label"][places] = between[changed], before[changed]
    numpy.savez(file, **data)
    edit(
        won / "run.yaml",
        "[SNR], require: {SNR: 30}",
        "[SNR, TOP1_ACCURACY], require: {TOP1_ACCURACY: {max_drop: 0.02}}",
    )


def test_one_borderline_sample_among_those_that_choose_rules_out_no_trial(won):
    plant_borderline_samples(won, half=0, count=1)
    result, report = np(won, "run"), read_report(won)
    assert (result.status, report.winner.trial, report.winner.confirmed) == (0, 2, False)
    assert report.trials[2].unmet() and not report.winning_trial().unmet()
    assert "which chose it, it missed: TOP1_ACCURACY is 0.95" in " ".join(result.out.split())
    exported = np(won, "export", "--output", won / "out")
    assert exported.status == 0 and "it missed" in " ".join(exported.err.split())
    described = json.loads((won / "out" / "manifest.json").read_text())["winner"]
    assert described == {"confirmed": False, "notes": report.winner.notes}
    assert "But that is not confirmed" in (won / "report.html").read_text()


@pytest.mark.parametrize(("half", "count"), [(0, 2), (1, 1)])
def test_two_such_samples_rule_it_out_and_so_does_one_among_those_that_confirm(won, half, count):
    plant_borderline_samples(won, half, count)
    np(won, "run")
    trial = read_report(won).trials[2]
    assert trial.status == "requirement_not_met" and f"TOP1_ACCURACY is {1 - count / 20:g}," in trial.lost


@pytest.mark.parametrize(
    ("from_fastest", "expected"),
    [((1, 0, 2), "W8-A16"), ((0, 2, 1), "50% W8-A8 + 50% FLOAT")],
    ids=["needless", "wins"],
)
def test_a_mix_with_float_is_searched_only_if_its_scheme_alone_is_faster(won, monkeypatch, from_fastest, expected):
    (won / "run.yaml").write_text("""\
steps: [graph_quantize: {scheme: W8-A8}]
sweep:
  cases:
    - graph_quantize[0].scheme: W8-A8
    - graph_quantize[0].scheme: W8-A16
    - graph_quantize[0].automatic_mixed_precision: GREEDY
      graph_quantize[0].automatic_mixed_precision.candidates: [{scheme: W8-A8, ratio: 0.5}, {scheme: FLOAT, ratio: 0.5}]
winner: latency
profile: [OUTPUT_MODEL]
evaluate: [{metrics: [SNR], require: {SNR: 20}}]
""")
    monkeypatch.setattr(run, "FAR_BEHIND", math.inf)
    monkeypatch.setattr(
        Race, "level_with_the_fastest", lambda race: [min(race.turns, key=lambda each: from_fastest.index(each.number))]
    )
    reject(monkeypatch, 0)
    result, report = np(won, "run"), read_report(won)
    assert result.status == 0 and f"Chose trial {report.winner.trial}: {expected}." in result.out
    assert ("its scheme alone" in (report.trials[2].lost or "")) == (expected == "W8-A16")


@pytest.mark.parametrize("setting", ["evaluate[0].require.SNR=150", "winner.max_size=1kB"])
def test_with_no_winner_the_status_is_3_and_nothing_is_exported(won, setting):
    result = np(won, "run", "--set", setting)
    assert result.status == 3 and "No trial meets" in result.err and read_report(won).winner is None
    assert np(won, "export", "--output", won / "out").status == 3 and not (won / "out").exists()


def test_a_trial_that_fails_beside_others_that_are_too_large_has_only_lost(won):
    edit(won / "run.yaml", "hidden: null", "absent: null")
    result, report = np(won, "run", "--set", "winner.max_size=1kB"), read_report(won)
    assert result.status == 3 and report.trials[1].status == "failed" and "too large" in report.trials[0].lost


def test_trials_that_are_all_emulated_cannot_win_by_latency(won, monkeypatch):
    edit(won / "run.yaml", "winner: size", "winner: latency\nprofile: [OUTPUT_MODEL]")
    monkeypatch.setattr(Objective, "cost", None)
    assert np(won, "run", "--set", "graph_quantize[0].scheme=W8-A16").status == 3
    assert all("emulated" in trial.lost for trial in read_report(won).trials)


def test_a_confirmation_that_crashes_says_nothing_of_accuracy(won, monkeypatch):
    confirm = Confirmations._measure

    def crashing(confirmations, entry):
        return confirm(confirmations, entry).model_copy(update={"error": "Out of memory."} if entry.number == 2 else {})

    monkeypatch.setattr(Confirmations, "_measure", crashing)
    result, report = np(won, "run"), read_report(won)
    assert (result.status, report.winner.trial, report.winner.confirmed) == (0, 1, True)
    assert "Out of memory" in report.trials[2].lost


def test_past_the_time_limit_only_what_is_cached_takes_part(won):
    edit(
        won / "run.yaml",
        "winner: size",
        '    - {"graph_quantize[0].scheme": W8-A8}\nwinner: {by: size, time_limit: 0.001s}',
    )
    result, report = np(won, "run"), read_report(won)
    assert (result.status, report.winner.trial, ": done in" in result.err) == (0, 2, False)
    assert "time limit" in report.trials[3].lost and "might have won" in result.out


def test_the_cache_keeps_the_confirmation_and_each_view_shows_it(won):
    assert np(won, "cache", "prune").status == 0 and ": done in" not in np(won, "run").err
    rows = list(csv.DictReader(np(won, "report", "--format", "csv").out.splitlines()))
    assert [row["winner"] for row in rows] == ["false", "false", "true"]
    assert float(rows[2]["OUTPUT_MODEL.SNR"]) == read_report(won).winner.evaluate[0].metrics[0].value
    assert "played no part" in np(won, "report", "--format", "markdown").out


def test_set_pins_a_setting_in_every_case(won):
    trials = load_trials(won, ["graph_quantize[0].scheme=W8-A8"])
    assert [trial.settings["graph_quantize[0].scheme"] for trial in trials] == ["W8-A8"] * 2


def test_a_requirement_that_no_estimate_can_meet_goes_to_the_most_faithful(won):
    edit(won / "run.yaml", "[SNR], require: {SNR: 30}", "[TOP1_ACCURACY], require: {TOP1_ACCURACY: {max_drop: 0}}")
    result, report = np(won, "run"), read_report(won)
    assert (result.status, report.winner.trial) == (0, 1) and "may be luck" in report.trials[2].lost
    assert "No trial is sure to meet" in result.out


def test_a_trial_that_is_slower_than_the_input_wins_only_if_it_is_sure_and_then_says_so(won, monkeypatch):
    monkeypatch.setattr(Race, "is_behind_the_original", lambda race, entry: True)
    result = np(won, "run")
    assert result.status == 0 and "keep it unless size matters" in " ".join(result.out.split())
    edit(won / "run.yaml", "[SNR], require: {SNR: 30}", "[TOP1_ACCURACY], require: {TOP1_ACCURACY: {max_drop: 0}}")
    assert np(won, "run").status == 3 and "slower than the input model" in read_report(won).trials[1].lost


def test_a_lucky_trial_does_not_win_where_a_more_faithful_one_misses(won, monkeypatch):
    """The most faithful trial is made to miss by one sample, and the others only to be doubted."""
    edit(won / "run.yaml", "[SNR], require: {SNR: 30}", "[TOP1_ACCURACY], require: {TOP1_ACCURACY: {max_drop: 0}}")
    reject(monkeypatch, 1)
    result = np(won, "run")
    assert result.status == 3 and "may be luck" in read_report(won).trials[2].lost
    assert "On 20 samples, its miss may be chance" in result.out


def test_pruning_that_uses_up_the_time_leaves_a_confirmed_trial_to_fall_back_on(won, monkeypatch):
    (won / "run.yaml").write_text("""\
steps: [graph_prune: {keep: 1}, graph_quantize]
sweep: {"graph_quantize[0].scheme": [W8-A8, W8-A16], "graph_prune[0].keep": [1, 0.5]}
winner: {by: latency, time_limit: 1h}
profile: [OUTPUT_MODEL]
evaluate: [{metrics: [SNR], require: {SNR: 20}}]
""")
    attempt = Contest._try

    def slow_to_prune(contest, entry):
        if entry.keep < 1:
            monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: math.inf))
        attempt(contest, entry)

    monkeypatch.setattr(Contest, "_try", slow_to_prune)
    reject(monkeypatch, 0)
    result, report = np(won, "run"), read_report(won)
    assert result.status == 0 and set(report.winning_trial().settings.values()) == {"W8-A16", 1}
    assert "confirmation samples" in report.trials[0].lost and "might have won" in result.out


def test_wrong_data_is_wrong_input_though_most_trials_are_passed_over(won):
    numpy.savez(won.parents[2] / "evaluation.npz", x=numpy.zeros((8, 63), "float32"))
    (won / "run.yaml").write_text(
        RUN.replace("[graph_quantize]", "[graph_prune: {keep: 1}, graph_quantize]").replace(
            "  cases:", "  graph_prune[0].keep: [1, 0.5]\n  cases:"
        )
    )
    assert np(won, "run").status == 2 and read_report(won).winner.trial == 2


@pytest.mark.parametrize("sets", ["", "evaluation: ../../calibration.npz\n", "evaluation: ../../evaluation.npz\n"])
def test_no_sample_serves_two_purposes(won, sets):
    (won.parent / "project.yaml").write_text(f"model: ../../model.onnx\ncalibration: ../../calibration.npz\n{sets}")
    parts = parts_of(won)
    rows = numpy.concatenate([batch.inputs["x"] for part in parts for batch in part.batches()])
    assert len(numpy.unique(rows, axis=0)) == len(rows)
    assert list(map(len, parts)) == ([24, 20, 20] if "evaluation.npz" in sets else [12, 6, 6])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("winner: size", "winner: latency", "run.yaml:7: To win by latency, a trial must be timed"),
        ("winner: size", "winner: speed", "There is no cost `speed`"),
        ("winner: size", "winner: {by: size, time_limit: 15}", "with its unit"),
        ("evaluate: [{metrics: [SNR], require: {SNR: 30}}]", "", "A winner must be evaluated"),
        ('{"graph_quantize[0].scheme": W4-A16}', "W4-A16", "run.yaml:4: Each of `cases` is a mapping"),
        ('"graph_quantize[0].scheme": W4-A16', "scheme: W4-A16", "Did you mean `graph_quantize[0].scheme`?"),
        ("W4-A16", "W3-A16", "run.yaml:4"),
        (RUN[RUN.index("sweep") : RUN.index("winner")], "", "There is no `sweep`"),
    ],
)
def test_a_mistake_is_named_with_its_line(won, old, new, words):
    edit(won / "run.yaml", old, new)
    result = np(won, "validate")
    assert result.status == 2 and words in result.err
