"""Where `auto` puts graphs on a machine that has a GPU, for which a stand-in answers."""

from unittest.mock import Mock

import pytest

from np_cli.formats.schemes import Scheme
from np_cli.machine import devices
from np_cli.models.source import ModelSource
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.runner.plan import make_plan
from np_cli.runner.routes import GRAPH, LANGUAGE, graph_device
from np_cli.runner.tasks import Builder
from np_cli.workspace.experiment import load_experiment
from tests.experiments import make_experiment
from tests.quantize.graph.harness import mlp, quantize, residual_cnn

MEASURES = "profile: [INPUT_MODEL, OUTPUT_MODEL]\nevaluate: [OUTPUT_MODEL]\n"


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    monkeypatch.setattr(devices, "_gpus", lambda: [devices._InstalledGpu("Stand-in", 2**30)])
    monkeypatch.setattr(devices, "_has_gpu_runtime", lambda: True)
    monkeypatch.setattr("np_cli.runner.keys.device_descriptions", lambda: {"cuda:0": "Stand-in"})


@pytest.mark.parametrize(
    ("step", "asked", "detail", "expected"),
    [
        ("graph_quantize: {scheme: W8-A8}", "auto", [], "cpu"),
        ("graph_quantize: {scheme: W8-A8}", "cuda:0", [], "cuda:0"),
        ("graph_quantize: {scheme: W4-A8_dynamic}", "auto", [], "cuda:0"),
        ("graph_quantize: {scheme: W4-A8_dynamic, automatic_mixed_precision: GREEDY}", "auto", [], "cpu"),
        ("graph_quantize: {scheme: W8-A8_dynamic}", "auto", ["graph_quantize[0].weight.group_size=32"], "cuda:0"),
        ("ffn_quantize: {}", "auto", [], "cpu"),
        ("graph_optimize: {}", "auto", [], "cuda:0"),
    ],
)
def test_steps_and_measures_share_the_device_that_has_the_kernels(tmp_path, step, asked, detail, expected):
    folder = make_experiment(tmp_path, f"steps:\n  - {step}\n{MEASURES}")
    plan = make_plan(load_experiment(folder, [f"gpu_device={asked}", *detail]), Builder(tmp_path / ".np", Mock()))
    assert {task.job.device for task in (*plan.chain.steps, plan.profile, plan.evaluate)} == {expected}
    assert any("no GPU kernels" in note for note in plan.notes) == (expected == "cpu")


@pytest.mark.parametrize("make", [mlp, residual_cnn])
@pytest.mark.parametrize("scheme", Scheme)
def test_a_file_and_the_settings_that_made_it_agree(tmp_path, make, scheme):
    quantized = quantize(*make(tmp_path), scheme=scheme)
    source, result = ModelSource(str(quantized.source)), ModelSource(str(quantized.path))
    expected = "cpu" if scheme in (Scheme.W8_A8, Scheme.W8_A8_DYNAMIC) else "cuda:0"
    assert graph_device("auto", GRAPH, [source, result])[0] == expected
    assert graph_device("auto", GRAPH, [source], [QuantizeSettings(scheme)])[0] == expected


def test_a_language_models_graph_is_for_the_cpu():
    assert graph_device("auto", LANGUAGE, [])[0] == "cpu"
