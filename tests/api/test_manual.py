"""docs/reference/python.md: its examples as they stand, and the names that it promises."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import numpy
import onnxruntime
import pytest
import torch

import np_cli
from tests.experiments import np

PAGE = (Path(__file__).parents[2] / "docs/reference/python.md").read_text()


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """The folder in which they ran, and the names that they left."""
    folder, names = tmp_path_factory.mktemp("manual"), {}
    torch.manual_seed(0)
    with contextlib.chdir(folder):
        for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
            exec(code, names)
    return folder, names


def test_the_exported_model_computes_what_the_module_does_at_any_batch_size(examples):
    folder, names = examples
    expected = names["model"](names["samples"]).detach().numpy()
    [actual] = onnxruntime.InferenceSession(folder / "mlp-int8/model.onnx").run(
        None, {"input": names["samples"].numpy()}
    )
    assert 0 < numpy.linalg.norm(actual - expected) < 0.05 * numpy.linalg.norm(expected)
    assert (folder / "mlp-smallest/model.onnx").stat().st_size < (folder / "mlp-int8/model.onnx").stat().st_size


def test_the_labels_given_in_memory_are_the_ones_scored(examples):
    metrics = {metric.name: metric for metric in examples[1]["experiment"].report(trial=0).evaluate[0].metrics}
    accuracy = next(metric for name, metric in metrics.items() if "ACCURACY" in name)
    assert (accuracy.source_value, accuracy.samples) == (1, 64)


def test_the_command_line_takes_over_what_python_made(examples):
    folder = examples[0] / "demo"
    assert [job["status"] for job in np(folder, "jobs", "ls", "--format", "json").json] == ["succeeded"] * 2
    tasks = np(folder, "run", "projects/mlp/int8", "--dry-run", "--format", "json").json["tasks"]
    assert {task["reason"] for task in tasks} == {"cached"}


def test_the_function_exports_a_trial(examples, tmp_path):
    folder, names = examples
    np_cli.export(names["experiment"].folder, tmp_path, trial=names["smallest"].trial)
    assert (tmp_path / "model.onnx").read_bytes() == (folder / "mlp-smallest/model.onnx").read_bytes()


def test_every_public_name_exists_and_is_on_the_page():
    methods = [name for kind in (np_cli.Workspace, np_cli.Project, np_cli.Experiment) for name in dir(kind)]
    assert all(hasattr(np_cli, name) for name in np_cli.__all__)
    assert [name for name in (*np_cli.__all__, *methods) if name[0] != "_" and name not in PAGE] == []


def test_importing_np_and_opening_an_experiment_load_nothing_heavy(examples):
    code = """
import sys, np_cli
assert not {"pydantic", "yaml", "typer"} & set(sys.modules)
np_cli.open_workspace("demo").project().experiment("int8").validate()
assert not {"numpy", "onnx", "onnxruntime", "torch"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], cwd=examples[0], check=True)
