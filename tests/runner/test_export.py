import hashlib
import json
import shutil

import pytest

import np_cli
from np_cli.runtimes.instruction_set import this_instruction_set
from tests.experiments import edit, np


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
    assert manifest["instruction_set"] == this_instruction_set()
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


def test_exporting_an_outdated_result_warns(finished, tmp_path):
    edit(finished / "run.yaml", "W8-A8", "W4-A16")
    assert "have changed" in np(finished, "export", "--output", tmp_path / "out").err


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
