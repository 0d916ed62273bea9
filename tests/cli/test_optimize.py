import contextlib
import textwrap

import numpy
import onnxruntime
import pytest
import yaml

from np_cli.report.model import read_report
from np_cli.workspace.experiment import load_trials
from np_cli.workspace.layout import WorkspaceDir
from np_cli.workspace.optimizing import Request, create_optimization
from tests.experiments import np, write_inputs
from tests.quantize.graph.harness import normal, write_model
from tests.tiny_language_models import save_tiny_model


def test_it_prunes_what_is_spare_and_ends_with_code_that_loads_the_winner(tmp_path):
    """Three in four of this model's neurons are never active."""
    text = """g (float[N, 64, 128] x) => (float[N, 64, 16] y) {
        a = MatMul(x, up)  b = Add(a, bias)  c = Relu(b)  y = MatMul(c, down) }"""
    bias = numpy.where(numpy.arange(1024) % 4, -1e3, 0).astype("float32")
    source = write_model(tmp_path, text, up=normal(128, 1024), bias=bias, down=normal(1024, 16))
    numpy.save(tmp_path / "x.npy", x := normal(32, 64, 128))
    flags = ("--data", "x.npy", "--require", "snr>=25", "--target", "ONNXRuntime", "--output", "fast")
    result = np(tmp_path, "optimize", source.name, *flags)
    assert result.status == 0, result.err

    report = read_report(folder := tmp_path / "projects/float/optimize")
    winner = report.winning_trial()
    pruned = [trial for trial in report.trials if trial.steps[1].summary]
    assert report.winner.confirmed and pruned
    assert all(0.25 <= each.steps[1].summary["kept"] <= each.settings["graph_prune[0].keep"] for each in pruned)
    assert result.err.count("fit_graph_prune[0]: done") == 1
    assert sum(bool(trial.checkpoints.get("OUTPUT_MODEL")) for trial in report.trials) < len(report.trials)
    assert all(trial.lost for trial in report.trials if trial.trial != winner.trial)
    assert "in onnxruntime) and " in result.out and "x smaller" in result.out

    with contextlib.chdir(tmp_path):
        exec(textwrap.dedent(result.out.partition("To load it:")[2]), scope := {})
    expected, found = (each.run(None, {"x": x})[0] for each in (onnxruntime.InferenceSession(source), scope["model"]))
    assert numpy.square(expected - found).sum() < 10**-2.5 * numpy.square(expected).sum()

    again = np(folder, "run", "--format", "json")
    assert ": done in" not in again.err and again.json["winner"]["trial"] == winner.trial


@pytest.fixture
def create(tmp_path, monkeypatch):
    write_inputs(tmp_path)
    numpy.save(tmp_path / "bare.npy", numpy.zeros((8, 64), "float32"))
    monkeypatch.chdir(tmp_path)

    def made(model="model.onnx", data="evaluation.npz", **flags):
        folder = create_optimization(WorkspaceDir(tmp_path), Request(model, data, **flags))
        return folder, yaml.safe_load((folder / "run.yaml").read_text())

    return made


@pytest.mark.parametrize(
    ("flags", "required"),
    [
        ({}, {"TOP1_ACCURACY": {"max_drop": 0.01}}),
        ({"data": "bare.npy", "max_drop": "0.02"}, {"AGREEMENT": 0.98, "SNR": 14.0}),
        ({"require": ["kld<=0.01", "F1.max_drop=0.1"]}, {"KLD": 0.01, "F1": {"max_drop": 0.1}}),
        ({"require": ["TOP1_ACCURACY=0.8"], "max_drop": "0"}, {"TOP1_ACCURACY": {"value": 0.8, "max_drop": 0}}),
    ],
)
def test_the_flags_become_the_experiments_requirements(create, flags, required):
    folder, run = create(**flags)
    assert run["evaluate"][0]["require"] == required
    assert {trial.project.target for trial in load_trials(folder)} == {"onnxruntime", "openvino"}


def test_asking_again_finds_the_experiment_and_never_replaces_an_edited_one(create):
    first, _ = create()
    assert create()[0] == first
    (first / "run.yaml").write_text(edited := (first / "run.yaml").read_text().replace("15m", "5m"))
    assert create()[0].name == "optimize-2" and (first / "run.yaml").read_text() == edited
    assert create(data="bare.npy")[0].parent.name == f"{first.parent.name}-2"


def test_a_language_model_gets_formats_and_its_size_limit(create, tmp_path):
    save_tiny_model(tmp_path / "chat", "llama")
    (tmp_path / "text.txt").write_text("some text")
    folder, run = create("chat", "text.txt", max_size="90 MB", targets=["onnxruntime"])
    assert run["winner"] == {"by": "latency", "max_size": "90 MB"}
    assert run["evaluate"][0]["require"] == {"PERPLEXITY": {"max_drop": 0.01}}
    assert [len(trial.recipe.steps) for trial in load_trials(folder)] == [3, 2, 2]
    folder, run = create("chat", "text.txt", targets=["vllm"])
    assert run["winner"] == {"by": "size"} and len(load_trials(folder)) == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-drop", "5"], "--max-drop"),
        (["--time-limit", "soon"], "--time-limit: A length of time"),
        (["--max-size", "small"], "--max-size"),
        (["--require", "SNR"], "not METRIC=LIMIT"),
        (["--require", "SRN=3"], "Did you mean `SNR`"),
        (["--require", "SNR=high"], "--require SNR=high"),
        (["--require", "SNR<=3"], "cannot point that way"),
        (["--require", "SNR.max_drop=0.1"], "compares two models"),
        (["--require", "ACCURACY=0.9", "--data", "bare.npy"], "needs labels"),
        (["--target", "vllm"], "--target: The target vllm takes only language models"),
        (["--target", "openvion"], "Did you mean `openvino`"),
        (["--data", "missing.csv"], "--data"),
        (["--output", "fast.onnx"], "a folder, not a file"),
    ],
)
def test_a_wrong_flag_is_named_and_nothing_is_written(create, tmp_path, flags, words):
    result = np(tmp_path, "optimize", "model.onnx", "--data", "evaluation.npz", *flags)
    assert result.status == 2 and words in result.err and not (tmp_path / "projects").exists()
