import json
import pickle

import numpy
import onnxruntime
import pytest

import np_cli
from np_cli.errors import InputError, StepError
from np_cli.report.model import read_report
from np_cli.runner.run import RunFailed
from np_cli.runner.tasks import Logged
from tests.experiments import PROJECT, edit, make_experiment, np, planned


def logits(model, data):
    return onnxruntime.InferenceSession(model).run(None, {"x": data["x"]})[0]


def test_the_report_says_what_the_runtime_measures(first_run):
    folder, result = first_run
    report, root = json.loads((folder / "report.json").read_text()), folder.parents[2]
    assert (report["version"], report["status"]) == ("1.0", "succeeded")
    assert [(step["id"], step["status"], step["artifacts"]) for step in report["steps"]] == [
        ("graph_optimize[0]", "succeeded", "01_graph_optimize/artifacts"),
        ("graph_quantize[0]", "succeeded", "02_graph_quantize/artifacts"),
    ]
    assert all(2e7 < step["peak_memory_bytes"] < 1e9 for step in report["steps"])
    output, data = folder / "02_graph_quantize/artifacts/model.onnx", numpy.load(root / "evaluation.npz")
    before, after = logits(root / "model.onnx", data), logits(output, data)
    snr, accuracy = report["evaluate"][0]["metrics"]
    assert snr["value"] == pytest.approx(10 * numpy.log10((before**2).sum() / ((before - after) ** 2).sum()), abs=0.01)
    assert (accuracy["source_value"], accuracy["samples"]) == (1, 40)
    assert accuracy["value"] == (after.argmax(axis=1) == data["label"]).mean()
    assert [entry["executions"] for entry in report["profile"]] == [30, 30]
    assert report["profile"][1]["size_bytes"] == output.stat().st_size < report["profile"][0]["size_bytes"] / 2
    assert all(word in result.out for word in ("Size", "Latency", "TOP1_ACCURACY"))
    assert (folder / "logs/graph_quantize_0.log").read_text()
    assert str(root) not in json.dumps(report)


def test_a_moved_workspace_is_fully_cached_and_its_links_stay_inside(finished):
    assert (finished / "01_graph_optimize/artifacts").resolve().is_relative_to(finished.parents[2])
    report = np(finished, "run", "--wait", "--format", "json").json
    assert {task["status"] for task in report["steps"] + report["tasks"]} == {"cached"}
    assert np(finished, "report", "--format", "json").json == report == np_cli.run(finished)


def test_require_gates_a_cached_run(finished):
    edit(
        finished / "run.yaml",
        "TOP1_ACCURACY]",
        "TOP1_ACCURACY]\n    require: {SNR: 150, TOP1_ACCURACY: {max_drop: 0.2}}",
    )
    result = np(finished, "run", "--format", "json")
    assert result.status == 3
    assert "run.yaml:10: SNR is" in result.err
    assert {task["status"] for task in result.json["steps"] + result.json["tasks"]} == {"cached"}
    assert [verdict["met"] for verdict in result.json["evaluate"][0]["requirements"]] == [False, True]
    assert np(finished, "run", "--set", "evaluate[0].require.SNR=10").status == 0


def reasons(folder, *arguments):
    return {id: task["reason"] for id, task in planned(folder, *arguments).items() if task["would_run"]}


def test_a_dry_run_says_what_would_run_and_why(finished):
    assert reasons(finished) == {}
    assert set(reasons(finished, "--force").values()) == {"--force"}
    assert reasons(finished, "--set", "profile[1].timeout=5").keys() == {"profile"}
    changed = reasons(finished, "--set", "graph_quantize[0].scheme=W8-A16")
    assert changed.keys() == {"graph_quantize[0]", "profile", "evaluate"}
    assert changed["graph_quantize[0]"] == "changed: the settings"
    assert "changed: the settings" in np(finished, "run", "--dry-run", "--set", "graph_quantize.portable=true").out


def test_editing_data_in_place_invalidates_what_read_it(finished):
    path = finished.parents[2] / "evaluation.npz"
    data = dict(numpy.load(path))
    numpy.savez(path, x=data["x"] * 2, label=data["label"])
    assert reasons(finished).keys() == {"check_inputs", "profile", "evaluate"}


def test_batch_size_reaches_quantizing_and_evaluating_but_not_optimizing(finished):
    changed = reasons(finished, "--set", "batch_size=4")
    assert "graph_optimize[0]" not in changed
    assert changed["graph_quantize[0]"] == "changed: the data or batch size"
    assert "batch size" in changed["evaluate"]


def test_data_edited_during_a_run_is_not_stored_under_its_old_key(finished):
    path = finished.parents[2] / "evaluation.npz"
    original, data = path.read_bytes(), dict(numpy.load(path))

    class Editor(Logged):
        def progressed(self, task, activity, done, total):
            if activity == "Starting":
                numpy.savez(path, x=data["x"] * 2, label=data["label"])

    with pytest.raises(InputError, match="changed during the run"):
        np_cli.Experiment(finished).run(["batch_size=2"], observer=Editor())
    path.write_bytes(original)
    assert "check_inputs" in reasons(finished, "--set", "batch_size=2")


def test_a_library_upgrade_invalidates_everything(finished, monkeypatch):
    monkeypatch.setattr("np_cli.runner.keys.library_versions", lambda: {"onnxruntime": "99"})
    assert [reason.endswith("a library") for reason in reasons(finished).values()] == [True] * 6


def test_force_runs_again(finished):
    flags = ["--set", "steps=[]", "--set", "profile=[]", "--set", "evaluate=[]", "--force", "--format", "json"]
    assert {task["id"]: task["status"] for task in np(finished, "run", *flags).json["tasks"]}[
        "prepare_model"
    ] == "succeeded"
    assert not list(finished.glob("0*"))


def truncate_model(root):
    (root / "model.onnx").write_bytes((root / "model.onnx").read_bytes()[:5000])


def save(name, **arrays):
    return lambda root: numpy.savez(root / name, **arrays)


ONES = numpy.ones((4, 64), "float32")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (truncate_model, ["model.onnx"]),
        (save("calibration.npz", x=ONES[:, :7]), ["calibration.npz", "64"]),
        (save("evaluation.npz", x=ONES * numpy.nan, label=[0] * 4), ["evaluation.npz", "NaN"]),
        (save("evaluation.npz", x=ONES), ["run.yaml:9", "TOP1_ACCURACY needs labels"]),
    ],
)
def test_a_bad_model_or_sample_stops_the_run_first_and_the_last_result_stays(finished, spoil, words):
    report = (finished / "report.json").read_bytes()
    spoil(finished.parents[2])
    result = np(finished, "run")
    assert result.status == 2
    assert all(word in result.err for word in [*words, "Fix: "]), result.err
    assert "prepare_model" not in result.err
    assert "Traceback" not in result.err
    assert (finished / "report.json").read_bytes() == report
    assert (finished / "02_graph_quantize/artifacts/model.onnx").exists()


RULE = "detail:\n  graph_quantize[0]:\n    mixed_precision:\n      by_name:\n        {}: null\n"


def test_a_rule_that_matches_nothing_is_refused_before_any_step(finished):
    (finished / "run.detail.yaml").write_text(RULE.format("clasifier"))
    result = np(finished, "run")
    assert result.status == 2
    assert "run.detail.yaml:5" in result.err
    assert "classifier" in result.err
    assert "graph_optimize[0]" not in result.err


def test_modules_ls_shows_what_a_rule_does(finished):
    (finished / "run.detail.yaml").write_text(RULE.format("classifier"))
    rows = {row["name"]: row for row in np(finished, "modules", "ls", "--format", "json").json}
    assert (rows["hidden"]["precision"], rows["classifier"]["precision"]) == ("W8-A8", "float")
    assert rows["classifier"]["chosen_by"] == "by_name classifier"


def test_one_data_set_is_split_and_np_says_so(tmp_path):
    run = "steps: [graph_quantize]\nevaluate: [OUTPUT_MODEL]\n"
    folder = make_experiment(tmp_path, run, project=PROJECT.replace("calibration:", "#"))
    assert "is split" in np(folder, "run").out
    report = read_report(folder)
    assert report.steps[0].summary["calibration_samples"] == 10
    assert {metric.name: metric.samples for metric in report.evaluate[0].metrics}["TOP1_ACCURACY"] == 30


def test_with_no_data_results_are_labelled_as_random(tmp_path):
    run = "steps: [graph_quantize: {scheme: W8-A8_dynamic}]\nevaluate: [OUTPUT_MODEL]\n"
    folder = make_experiment(tmp_path, run, project="model: ../../model.onnx\n")
    assert "on random inputs" in np(folder, "run").out
    assert {metric.random_inputs for metric in read_report(folder).evaluate[0].metrics} == {True}


@pytest.mark.parametrize("damage", ["[1]", '{"evaluate": 1}'])
def test_a_damaged_history_is_passed_over(finished, damage):
    [history] = (finished.parents[2] / ".np" / "history-1").iterdir()
    history.write_text(damage)
    assert planned(finished, "--set", "batch_size=2")["evaluate"]["would_run"]
    assert np(finished, "run").status == 0


def test_a_failed_runs_error_crosses_a_process_boundary(finished):
    failure = RunFailed(StepError("It failed.", "Try again."), read_report(finished))
    copy = pickle.loads(pickle.dumps(failure))
    assert (str(copy), copy.report) == (str(failure), failure.report)
