"""What np 0.1 stored opens whole, and is not called out of date. make.py says how these files were made."""

import csv
import html
import json
import shutil

import pytest

from np_cli.report.model import read_report
from np_cli.runner.configuration import configuration
from np_cli.runner.freshness import changes
from np_cli.runner.released_reports import language_model_faults
from np_cli.workspace.experiment import load_experiment
from tests.experiments import edit, np
from tests.processes import contents
from tests.released.make import EXPERIMENTS, HERE, write_experiments
from tests.report.edits import assert_declared, released


@pytest.fixture
def experiment(tmp_path):
    return shutil.copytree(HERE / "workspace", tmp_path / "workspace", symlinks=True) / "projects" / "tiny" / "int8"


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """The experiments behind reports/, with their models made again."""
    return write_experiments(tmp_path_factory.mktemp("others"))


def quietly(folder, *arguments):
    result = np(folder, *arguments)
    assert (result.status, result.err) == (0, "")
    return result


def holds(now, then):
    """Whether a document has every key and value of an earlier one."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], item) for key, item in then.items())
    return len(now) == len(then) and all(map(holds, now, then)) if isinstance(then, list) else now == then


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_steps_report_opens_in_every_format(experiment, name):
    shutil.copyfile(HERE / "reports" / f"{name}.json", experiment / "report.json")
    assert_declared(report := released(name))
    trial = ["--trial", 0] if report.trials else []
    assert holds(
        np(experiment, "report", "--format", "json").json, json.loads((experiment / "report.json").read_text())
    )
    lines = [line for step in (report.trials or [report])[0].steps for line in step.highlights]
    for format in ("table", "html"):
        text = html.unescape(np(experiment, "report", *trial, "--format", format).out)
        assert lines and [line for line in lines if line not in text] == []
    assert "## Steps" in np(experiment, "report", *trial, "--format", "markdown").out
    [row] = csv.DictReader(np(experiment, "report", "--format", "csv").out.splitlines())
    assert row["experiment"] == f"{name}/first"


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_steps_settings_keep_their_keys_and_are_up_to_date(others, name):
    """A step's settings are recorded by their fields' names, so this fails if one is renamed."""
    report, folder = released(name), others[name]
    assert configuration(load_experiment(folder)).keys() >= (report.trials or [report])[0].configuration.keys()
    edit(folder / "run.yaml", "steps:", "# Only a comment is new.\nsteps:")
    assert changes(folder, report, of_inputs=False) == []


@pytest.mark.parametrize(
    ("name", "target", "summary", "fault"),
    [
        ("decoder", "onnxruntime", {}, "left-padded"),
        ("components", "onnxruntime", {}, None),
        ("advanced_quantize", "onnxruntime", {}, None),
        ("advanced_quantize", "vllm", {"precisions": {"W4-A8_dynamic, groups of 32": 7}}, None),
        ("advanced_quantize", "onnxruntime", {"precisions": {"W4-A8_dynamic, groups of 32": 7}}, "compute it wrongly"),
        ("advanced_quantize", "vllm", {"unused_tensors": ["mtp.fc.weight", "rotary.inv_freq"]}, "left 1 of"),
    ],
)
def test_a_language_model_that_is_known_to_be_wrong_is_doubted(name, target, summary, fault):
    report = released(name)
    steps = [step.model_copy(update={"summary": step.summary | summary}) for step in report.steps]
    report = report.model_copy(update={"configuration": report.configuration | {"target": target}})
    found = list(language_model_faults(report, steps))
    assert [fault in each for each in found] == [True] if fault else found == []


def test_the_workspace_opens_and_is_up_to_date(experiment):
    assert_declared(read_report(experiment))
    edit(experiment / "run.yaml", "steps:", "# Only a comment is new.\nsteps:")
    for format in ("table", "markdown", "html"):
        assert "Every requirement is met." in quietly(experiment, "report", "--format", format).out
    job = quietly(experiment, "status", "--format", "json").json
    [listed] = quietly(experiment, "experiments", "ls", "--format", "json").json
    assert (job["id"], job["status"], job["result"]) == (1, "succeeded", listed["result"])
    entries = quietly(experiment, "cache", "ls", "--format", "json").json
    assert len(entries) == 6 and all(entry["task"] and entry["used_by"] == ["tiny/int8"] for entry in entries)


def test_a_real_change_is_still_noticed(experiment):
    edit(experiment / "run.yaml", "W8-A8", "W8-A16")
    assert "settings have changed" in np(experiment, "status").err


def test_the_result_is_exported_as_it_was_and_an_export_is_a_model(experiment, tmp_path):
    assert np(experiment, "export", "--output", tmp_path / "again").status == 0
    for name in ("model.onnx", "np_model.json"):
        assert (tmp_path / "again" / name).read_bytes() == (HERE / "export" / name).read_bytes()
    old = shutil.copytree(HERE / "export", tmp_path / "old")
    assert np(experiment, "export", "--output", old, "--force").status == 0
    assert contents(old).keys() == contents(tmp_path / "again").keys()
    quietly(experiment, "validate", "--set", f"model={HERE / 'export'}")


def test_a_mix_is_exported_with_its_search(others, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = others["roofline"].parents[2] / "llama"
    flags = ["--model_dir", model, "--from_mix", HERE / "search" / "mix.json", "--output_dir", "mixed"]
    result = np(tmp_path, "search", *flags)
    assert result.status == 0, result.err
    assert (
        json.loads((tmp_path / "mixed" / "config.json").read_text())["quantization_config"]["quant_method"] == "quark"
    )
    for name in ("mix.json", "search.json"):
        assert holds(*(json.loads((folder / name).read_text()) for folder in (tmp_path / "mixed", HERE / "search")))
