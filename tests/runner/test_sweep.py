import json
import random
import shutil
from dataclasses import replace

import onnxruntime
import pytest

from np_cli.errors import StepError
from np_cli.report.model import Status, read_report
from np_cli.report.trials import pareto_flags
from np_cli.runner.child import Order
from np_cli.runner.cluster.node import Machine, Node, _on_granted_gpus, difference, place
from np_cli.runner.configuration import configuration
from np_cli.steps.jobs import CheckpointJob, ProfileJob
from np_cli.workspace.experiment import load_trials
from tests.experiments import edit, np

RULE = "graph_quantize[0].mixed_precision.by_name"
GOOD_TRIALS = ["--set", f"sweep={{'{RULE}': [{{}}, {{hidden: null}}]}}"]


def test_a_failed_trial_does_not_stop_the_rest_and_the_prefix_runs_once(first_sweep):
    folder, result = first_sweep
    report = json.loads((folder / "report.json").read_text())
    trials = report["trials"]
    assert (result.status, report["status"]) == (1, "failed")
    assert [(trial["trial"], trial["settings"][RULE], trial["status"], trial["pareto"]) for trial in trials] == [
        (0, {}, "succeeded", True),
        (1, {"clasifier": None}, "failed", False),
        (2, {"hidden": None}, "succeeded", True),
    ]
    assert "run.yaml:5" in trials[1]["error"] and "classifier" in result.err
    assert [trial["tasks"][1]["status"] for trial in trials] == ["succeeded", "cached", "cached"]
    assert result.err.count("prepare_model: done") == 1
    snr = [trial["evaluate"][0]["metrics"][0]["value"] for trial in trials[::2]]
    assert snr[0] < snr[1] and f"{snr[1]:.1f} dB" in result.out
    assert (folder / trials[2]["steps"][0]["artifacts"] / "model.onnx").exists()
    assert "Pareto front: 0, 2" in (folder / "report.html").read_text()
    assert "Pareto front: 0, 2" in np(folder, "experiments", "ls").out


def test_a_dry_run_and_a_rerun_have_only_what_is_missing(swept):
    shutil.rmtree(swept.parents[2] / ".np/store" / read_report(swept).trials[2].tasks[-1].key)
    trials = np(swept, "run", "--dry-run", "--format", "json", *GOOD_TRIALS).json["trials"]
    assert [[task["id"] for task in trial["tasks"] if task["would_run"]] for trial in trials] == [[], ["evaluate"]]
    assert "6 of 8 tasks would run" in np(swept, "run", "--dry-run", "--force", *GOOD_TRIALS).out
    result = np(swept, "run", *GOOD_TRIALS)
    assert (result.status, result.err.count(": done in"), "trial 1, evaluate: done" in result.err) == (0, 1, True)
    assert sorted(path.name for path in (swept / "trials").iterdir()) == ["0", "1"]


def test_require_sifts_the_trials(swept):
    low, high = (trial.evaluate[0].metrics[0].value for trial in read_report(swept).trials[::2])
    result = np(swept, "run", "--format", "json", *GOOD_TRIALS, "--set", f"evaluate[0].require.SNR={(low + high) / 2}")
    assert result.status == 0
    assert [(each["status"], each["pareto"]) for each in result.json["trials"]] == [
        ("requirement_not_met", False),
        ("succeeded", True),
    ]
    assert np(swept, "run", *GOOD_TRIALS, "--set", "evaluate[0].require.SNR=150").status == 3


def test_one_trial_is_exported(swept, tmp_path):
    export = ["export", "--output", tmp_path / "out"]
    for flags, words in (
        ([], "Pareto front: 0, 2"),
        (["--trial", 3], "no trial 3"),
        (["--trial", 1], "clasifier"),
    ):
        result = np(swept, *export, *flags)
        assert (result.status, words in result.err, (tmp_path / "out").exists()) == (2, True, False)
    assert "changed" not in np(swept, *export, "--trial", 2).err
    model = tmp_path / "out/model.onnx"
    assert model.read_bytes() == (swept / "trials/2/01_graph_quantize/artifacts/model.onnx").read_bytes()
    assert onnxruntime.InferenceSession(model).get_outputs()[0].name == "logits"
    assert json.loads((tmp_path / "out/manifest.json").read_text())["settings"] == {RULE: {"hidden": None}}
    assert np(swept, "report", "--trial", 2, "--format", "json").json["trial"] == 2
    edit(swept / "run.yaml", "clasifier", "classifier")
    assert "have changed" in np(swept, "report").err


def test_the_front_is_what_no_trial_beats(first_run):
    base, rng = read_report(first_run[0]), random.Random(0)

    def trial(size, latency, error):
        output = base.checkpoints["OUTPUT_MODEL"].model_copy(update={"size_bytes": size})
        times = replace(base.profile[1].latency_ms, median=latency)
        metric = base.evaluate[0].metrics[0].model_copy(update={"name": "MSE", "value": error})
        changes = {
            "checkpoints": {"OUTPUT_MODEL": output},
            "profile": [base.profile[1].model_copy(update={"latency_ms": times})],
            "evaluate": [base.evaluate[0].model_copy(update={"metrics": [metric]})],
        }
        return base.model_copy(update=changes)

    for _ in range(30):
        points = [tuple(rng.randint(1, 4) for _ in range(3)) for _ in range(12)]
        expected = [{other for other in points if tuple(map(min, other, own)) == other} == {own} for own in points]
        assert pareto_flags([trial(*point) for point in points]) == expected
    failed = trial(1, 1, 1).model_copy(update={"status": Status.FAILED})
    assert pareto_flags([failed, trial(2, 2, None), trial(2, 2, 9)]) == [False, False, True]


def test_flags_that_cannot_be_honoured_are_refused(finished, monkeypatch):
    assert "--executor ray" in np(finished, "run", "--ray-address", "auto").err
    monkeypatch.setattr("np_cli.runner.executors.find_spec", lambda name: None)
    result = np(finished, "run", "--executor", "ray")
    assert (result.status, "np-cli[ray]" in result.err) == (2, True)


def machine(*gpus, cpu="Xeon"):
    return Machine("np", {"onnx": "1"}, "AVX2", {"cpu": cpu} | {f"cuda:{at}": gpu for at, gpu in enumerate(gpus)})


def order(job):
    return Order("task", "adapter", job, "key", [], None, False, False, {"NP_THREADS": "4"})


def test_a_task_asks_for_its_threads_and_gpus_and_a_timed_one_for_a_whole_node():
    driver = machine("H100", "H100", "H100")
    nodes = [
        Node("small", 2, 0, machine()),
        Node("epyc", 64, 2, machine("A10", "A10", cpu="EPYC")),
        Node("large", 16, 2, machine("H100", "H100")),
    ]

    def placed(job):
        placement = place(order(job), nodes, driver)
        return sorted(placement.nodes), placement.cpus, placement.gpus

    shared = CheckpointJob(None, None, None, 1, "cuda:1", ("cuda:1", "cuda:2"))
    assert placed(CheckpointJob(None, None, None, 1, "cpu")) == (["epyc", "large"], 4, 0)
    assert placed(shared) == (["large"], 4, 2)
    assert _on_granted_gpus(shared) == CheckpointJob(None, None, None, 1, "cuda:0", ("cuda:0", "cuda:1"))
    assert placed(ProfileJob((), None, "cpu", "this machine")) == (["large"], 16, 2)
    with pytest.raises(StepError, match="no usable node with 2 x H100"):
        place(order(shared), nodes[:2], driver)
    assert difference(machine(cpu="EPYC"), driver) is None
    assert "another onnx (2, against 1" in difference(Machine("np", {"onnx": "2"}, "AVX2", {}), driver)


def test_a_trial_that_cannot_be_planned_fails_alone(finished):
    result = np(finished, "run", "--set", "sweep={gpu_device: ['cuda:99', cpu]}")
    refused, other = read_report(finished).trials
    assert (result.status, refused.status, other.status) == (1, Status.FAILED, Status.SUCCEEDED)
    assert "cuda:99" in refused.error and "cuda:99" in (finished / "report.html").read_text()
    assert np(finished, "run", "--set", "sweep={gpu_device: ['cuda:98', 'cuda:99']}").status == 2


def test_trials_on_different_data_are_pointed_out(finished):
    np(finished, "run", "--set", "sweep={evaluation: [../../../evaluation.npz, ../../../calibration.npz]}")
    assert "The trials are not alike. They were evaluated on different data." in read_report(finished).warnings


@pytest.mark.parametrize(
    "sweep",
    [
        "steps: [[graph_optimize, graph_quantize], [graph_quantize]]",
        "'graph_quantize[0].automatic_mixed_precision': [GREEDY, null]",
    ],
)
def test_an_untouched_detail_file_suits_every_trial(finished, sweep):
    edit(finished / "run.yaml", "W8-A8\n", f"W8-A8\n      automatic_mixed_precision: GREEDY\nsweep: {{{sweep}}}\n")
    without = [configuration(trial) for trial in load_trials(finished)]
    assert np(finished, "experiments", "detail").status == 0
    assert "granularity" in (finished / "run.detail.yaml").read_text()
    assert [configuration(trial) for trial in load_trials(finished)] == without


def test_trials_that_differ_in_the_models_registration_record_it(finished):
    trials = load_trials(finished, ["sweep={model.shapes: [{x: [1, 64]}, {x: [2, 64]}]}"])
    assert [configuration(trial)["model.shapes.x"] for trial in trials] == [[1, 64], [2, 64]]
