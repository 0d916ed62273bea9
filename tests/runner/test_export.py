import hashlib
import json
import shutil

import pytest

import np_cli
from tests.experiments import edit, make_experiment, np
from tests.processes import contents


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
    export = ["export", "--output", tmp_path / "out"]
    assert [np(folder, "run").status, np(folder, *export).status] == [0, 0]
    assert contents(tmp_path / "out", "[!m]*") | contents(tmp_path / "out", "model*") == contents(own)
    assert "own folder" in np(folder, "export", "--force", "--output", own).err

    (own / "model-1-of-1.safetensors").rename(own / "model.safetensors")
    assert "not those that the last run read" in np(folder, *export, "--force").err
    assert [np(folder, "run").status, np(folder, *export, "--force").status] == [0, 0]
    assert contents(tmp_path / "out").keys() == {*contents(own), "manifest.json"}  # the old shard has gone


def test_a_result_never_replaces_the_model_that_it_was_made_from(finished):
    root = finished.parents[2]
    original, result = (root / "model.onnx").read_bytes(), np(finished, "export", "--force", "--output", root)
    assert (result.status, "own folder" in result.err) == (2, True)
    assert (root / "model.onnx").read_bytes() == original
