import hashlib
import json
import shutil

import numpy
import onnx
import pytest

import np_cli
from np_cli.errors import RequirementError
from np_cli.models.source import ModelSource, locate_model
from np_cli.workspace.jobs import Jobs
from np_cli.workspace.layout import find_experiment
from tests.experiments import edit, make_experiment, np
from tests.processes import contents
from tests.tiny_models import write_linear


def test_an_export_is_a_copy_that_its_manifest_describes(finished, tmp_path):
    output, model = tmp_path / "out", (finished / "02_graph_quantize/artifacts/model.onnx").read_bytes()
    np_cli.validate(finished)
    assert output / "model.onnx" in np_cli.export(finished, output)
    shutil.rmtree(finished.parents[2])
    manifest = json.loads((output / "manifest.json").read_text())
    assert (output / "model.onnx").read_bytes() == model
    assert (output / "model.onnx").stat().st_mode & 0o200
    assert manifest["files"]["model.onnx"] == hashlib.sha256(model).hexdigest()
    assert {path.name for path in output.iterdir()} == {*manifest["files"], "manifest.json"}
    assert (manifest["instruction_set"], manifest["safe_on"]) == ("AVX2", ["AVX2", "VNNI", "ARM"])
    assert [metric["name"] for metric in manifest["metrics"]] == ["SNR", "TOP1_ACCURACY"]


def test_other_files_are_replaced_only_when_asked(finished, tmp_path):
    export = ["export", "--output", tmp_path / "out"]
    assert [np(finished, *export).status for _ in range(2)] == [0, 0]
    quantized = (tmp_path / "out/model.onnx").read_bytes()
    (tmp_path / "out/mine.txt").write_text("mine")
    result = np(finished, *export, "--checkpoint", "input_model")
    assert (result.status, "--force" in result.err) == (2, True)
    assert (tmp_path / "out/model.onnx").read_bytes() == quantized
    assert np(finished, *export, "--checkpoint", "input_model", "--force").status == 0
    assert (tmp_path / "out/model.onnx").stat().st_size > 2 * len(quantized)
    assert (tmp_path / "out/mine.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("file", "old", "new", "is_outdated"),
    [
        ("run.yaml", "scheme: W8-A8", "scheme: w8-a8  # the default", False),
        ("run.yaml", "W8-A8", "W4-A16", True),
        ("run.yaml", "W8-A8", "W9", True),
        ("run.yaml", "TOP1_ACCURACY]", "TOP1_ACCURACY]\n    require: {SNR: 15}", True),
        ("run.detail.yaml", "timeout: 60", "timeout: 5", True),
        ("../project.yaml", "evaluation.npz", "calibration.npz", True),
    ],
)
def test_a_result_is_outdated_by_another_meaning_not_another_spelling(finished, tmp_path, file, old, new, is_outdated):
    assert np(finished, "experiments", "detail").status == 0
    edit(finished / file, old, new)
    for command in (["report"], ["status"], ["experiments", "ls"]):
        result = np(finished, *command)
        assert (result.status, "have changed" in result.out + result.err) == (0, is_outdated)
    assert np(finished, "export", "--output", tmp_path / "out").status == (2 if is_outdated else 0)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder: (folder / "report.json").unlink(), "no result yet"),
        (lambda folder: (folder / "report.json").write_text("{"), "damaged"),
        (lambda folder: edit(folder / "report.json", '"1.0"', '"2.0"'), "newer np"),
        (lambda folder: shutil.rmtree(folder.parents[2] / ".np"), "no longer in the store"),
    ],
)
def test_nothing_to_export(finished, tmp_path, spoil, words):
    spoil(finished)
    result = np(finished, "export", "--output", tmp_path / "out")
    assert (result.status, words in result.err) == (2, True)
    assert not (tmp_path / "out").exists()


def test_the_users_own_checkpoint_is_exported_as_the_run_read_it(tmp_path):
    folder, own = make_experiment(tmp_path, "steps: []\n", project="model: ../../llama\n"), tmp_path / "llama"
    own.mkdir()
    (own / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    (own / "tokenizer.json").write_text("{}")
    (own / "model-1-of-1.safetensors").write_text("weights")
    (own / "model.safetensors.index.json").write_text('{"weight_map": {"w": "model-1-of-1.safetensors"}}')
    export = ["export", "--output", tmp_path / "out"]
    assert [np(folder, "run").status, np(folder, *export).status] == [0, 0]
    assert contents(tmp_path / "out", "[!m]*") | contents(tmp_path / "out", "model*") == contents(own)
    assert "own folder" in np(folder, "export", "--force", "--output", own).err

    (own / "model-1-of-1.safetensors").rename(own / "model.safetensors")
    (own / "model.safetensors.index.json").unlink()
    assert "not those that the last run read" in np(folder, *export, "--force").err
    assert [np(folder, "run").status, np(folder, *export, "--force").status] == [0, 0]
    assert contents(tmp_path / "out").keys() == {*contents(own), "manifest.json"}  # the old shard has gone


def test_a_result_never_replaces_the_model_that_it_was_made_from(finished):
    root = finished.parents[2]
    original, result = (root / "model.onnx").read_bytes(), np(finished, "export", "--force", "--output", root)
    assert (result.status, "own folder" in result.err) == (2, True)
    assert (root / "model.onnx").read_bytes() == original


def retrain(root):
    model = onnx.load(root / "model.onnx")
    model.graph.initializer[1].raw_data = model.graph.initializer[1].raw_data[::-1]
    onnx.save(model, root / "model.onnx")


def end_as(status):
    return lambda folder: edit(folder / "report.json", '"status": "succeeded"', f'"status": "{status}"')


def kill_a_later_job(folder):
    Jobs(find_experiment(folder)[0]).create(folder, ["--force"], is_detached=False)[1].close()


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda folder: retrain(folder.parents[2]), "The files of the model have changed"),
        (lambda folder: (folder.parents[2] / "config.json").write_text("{}"), "The files of the model have changed"),
        (lambda folder: numpy.savez(folder.parents[2] / "calibration.npz", x=[0]), "the calibration data have changed"),
        (lambda folder: (folder.parents[2] / "evaluation.npz").unlink(), "no such data set"),
        (lambda folder: edit(folder / "run.yaml", "W8-A8", "W8-A16"), "settings have changed"),
        (end_as("failed"), "The last run failed"),
        (end_as("cancelled"), "The last run was cancelled"),
        (kill_a_later_job, "Job 2 failed"),
    ],
)
def test_a_doubtful_result_is_exported_only_anyway_and_its_manifest_says_why(finished, tmp_path, spoil, reason):
    spoil(finished)
    result = np(finished, "export", "--force", "--output", output := tmp_path / "out")
    assert (result.status, reason in result.err, output.exists()) == (2, True, False)
    assert np(finished, "export", "--anyway", "--output", output).status == 0
    manifest = json.loads((output / "manifest.json").read_text())
    [recorded] = manifest["anyway_reasons"]
    assert manifest["anyway"] is True and reason in recorded
    assert (output / "model.onnx").read_bytes() == (finished / "02_graph_quantize/artifacts/model.onnx").read_bytes()


def test_a_result_that_misses_a_requirement_is_refused_with_status_3(finished, tmp_path):
    assert np(finished, "run", "--set", "evaluate[0].require.SNR=150").status == 3
    assert np(finished, "export", "--output", tmp_path / "out").status == 3
    with pytest.raises(RequirementError, match="SNR"):
        np_cli.export(finished, tmp_path / "out")
    assert tmp_path / "out/model.onnx" in np_cli.export(finished, tmp_path / "out", anyway=True)


def test_a_changed_model_is_known_to_every_view_until_it_is_put_back(finished, tmp_path):
    root = finished.parents[2]
    original = (root / "model.onnx").read_bytes()
    views = (["report"], ["status"], ["experiments", "ls"])
    retrain(root)
    assert all("have changed" in (result := np(finished, *view)).out + result.err for view in views)
    (root / "model.onnx").write_bytes(original)
    assert np(finished, "export", "--anyway", "--output", tmp_path / "out").status == 0
    assert "anyway" not in json.loads((tmp_path / "out/manifest.json").read_text())


def test_a_trial_is_judged_alone(swept, tmp_path):
    edit(swept / "run.yaml", "hidden", "relu")
    statuses = [np(swept, "export", "--trial", trial, "--output", tmp_path / str(trial)).status for trial in (0, 2)]
    assert statuses == [0, 2]


def as_np_0_1_wrote_it(folder, change=lambda report: None):
    report = json.loads((folder / "report.json").read_text())
    del report["environment"]["hash_version"]
    change(report)
    (folder / "report.json").write_text(json.dumps(report))


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (lambda report: None, 0),
        (lambda report: report["evaluate"][0]["metrics"][0].update(value=-4.4), 3),
        (lambda report: report["evaluate"][0]["metrics"][1].update(value=0.15), 3),
        (lambda report: report["steps"][1]["warnings"].append("Quantizing has badly damaged output 'y'."), 3),
        (lambda report: report["steps"][1]["warnings"].append("It has badly damaged 'y' on random inputs."), 0),
    ],
)
def test_a_result_of_np_0_1_is_refused_if_what_it_stored_shows_ruin(finished, tmp_path, change, status):
    as_np_0_1_wrote_it(finished, change)
    assert "have changed" not in np(finished, "report").err
    assert np(finished, "export", "--output", tmp_path / "out").status == status


def test_full_range_weights_are_never_passed_off_as_right_everywhere(finished, tmp_path):
    def safe_on(folder, name):
        assert np(folder, "export", "--output", tmp_path / name).status == 0
        return json.loads((tmp_path / name / "manifest.json").read_text())["safe_on"]

    assert np(finished, "run", "--set", "graph_quantize[0].instruction_set=VNNI").status == 0
    as_np_0_1_wrote_it(finished)
    assert safe_on(finished, "asked") == ["VNNI", "ARM"]

    default = {"graph_quantize[0].instruction_set": "default (VNNI, this machine's)"}
    report = json.loads((finished / "report.json").read_text())
    (finished / "report.json").write_text(json.dumps(report | {"configuration": report["configuration"] | default}))
    result = np(finished, "export", "--output", tmp_path / "unasked")
    assert (result.status, "an x86 without VNNI computes wrongly" in result.err) == (2, True)

    again = make_experiment(tmp_path / "again", "steps: [graph_optimize]\n")
    shutil.copyfile(tmp_path / "asked/model.onnx", tmp_path / "again/model.onnx")
    assert np(again, "run").status == 0
    assert safe_on(again, "optimized") == ["VNNI", "ARM"]


def test_another_programs_config_beside_a_graph_brings_no_files_with_it(tmp_path):
    model = write_linear(tmp_path / "model.onnx", numpy.eye(2))
    (tmp_path / "train.log").touch()
    for config, is_listed in (({}, False), ({"model_type": "bert"}, True)):
        (tmp_path / "config.json").write_text(json.dumps(config | {"log": "train.log"}))
        assert ("train.log" in locate_model(ModelSource(str(model))).files) == is_listed
