import shutil

import numpy
import onnx
import pytest

from np_cli.runner import ffn
from tests.experiments import keys, np
from tests.processes import contents
from tests.quantize.graph.ffn.harness import Converted, encoder

PROJECT = 'version: "1.0"\nmodel: ../../float.onnx\ngpu_device: cpu\n'


@pytest.fixture
def folder(tmp_path):
    _, samples = encoder(tmp_path, outlier=3000)
    numpy.savez(tmp_path / "data.npz", x=numpy.concatenate([batch.inputs["x"] for batch in samples.batches()]))
    return tmp_path


def experiment(root, body, detail=None, project=PROJECT + "calibration: ../../data.npz\n", before=""):
    (folder := root / "projects" / "tiny" / "ffn").mkdir(parents=True)
    (folder.parent / "project.yaml").write_text(project)
    (folder / "run.yaml").write_text(f'version: "1.0"\nsteps: [{before}ffn_quantize: {{{body}}}]\n')
    if detail:
        (folder / "run.detail.yaml").write_text(f"detail:\n  ffn_quantize[0]:\n    {detail}\n")
    return folder


def step_of(folder, status=0):
    result = np(folder, "run", "--format", "json")
    assert result.status == status, result.err
    return result.json["steps"][-1]


def test_the_listing_as_json_and_as_a_table(folder):
    listing = np(folder, "ffn", "list", "--model", "float.onnx", "--format", "json").json
    assert listing["ffns"][2] == {
        "name": "up0", "node": "up0", "module_id": listing["ffns"][2]["module_id"], "weight": "up0_w", "bias": "up0_b",
        "shape": [32, 64], "activation": "Gelu", "precision": "fp32", "block": "mlp_0",
    }  # fmt: skip
    assert listing["blocks"][1] == {"name": "mlp_0", "type": "mlp", "ffns": ["up0", "down0"]}
    table = np(folder, "ffn", "list", "--model", "float.onnx").out
    assert "FFNs: 12, in blocks: 3 mlp, 3 attention, 0 tail" in table and "excluded: 6" in table
    assert np(folder, "ffn", "quantize", "--input", "float.onnx", "--list-only").out == table
    listed = np(folder, "ffn", "quantize", "--input", "float.onnx", "--list-only", "--output", "o.onnx")
    assert listed.out == table and "o.onnx is not written" in listed.err and not (folder / "o.onnx").exists()


def test_text_models_are_read_and_written(folder):
    (folder / "float.onnxtxt").write_text(onnx.printer.to_text(onnx.load(folder / "float.onnx")))
    flags = ("--model", "float.onnxtxt", "--output", "out.onnxtxt", "--calibration", "data.npz", "--format", "json")
    assert np(folder, "ffn", "quantize", *flags).json["check"]["outputs"]["y"]["snr"] > 17
    listing = np(folder, "ffn", "list", "--model", "out.onnxtxt", "--format", "json").json
    assert {row["precision"] for row in listing["ffns"]} == {"int8"}


def test_every_flag_reaches_the_model(folder):
    flags = "--precision INT8 --layer-filter up|down --calibration data.npz --num-samples 3 --residual int16"
    flags += " --residual-filter mlp_add1 --external-data on --output out/model.onnx"
    result = np(folder, "ffn", "quantize", "--model", "float.onnx", *flags.split())
    assert result.status == 3, result.err  # the filter leaves most of the stream in INT8, which ruins this model
    assert "on 3 samples" in result.out and "model.onnx.data" in result.out
    model = Converted(folder / "out" / "model.onnx")
    readers = ("up0", "qkv0", "attention_add1", "attention_add2")
    assert [model.arrives(name) for name in readers] == ["int8", "fp32", "int8", "int16"]
    assert sorted(file.name for file in (folder / "out").iterdir()) == ["model.onnx", "model.onnx.data"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--output: No output"),
        ("--output .", "This is a folder"),
        ("--output data.npz --calibration data.npz", "data.npz: The output must be a .onnx or .onnxtxt file"),
        ("--output o.onnx --precision int4", "--precision: There is no precision `int4`"),
        ("--output o.onnx --layer-filter (", "--layer-filter: `(` is not a regular expression"),
        ("--output o.onnx --layer-filter dwon", "--layer-filter: `dwon` matches no FFN"),
        ("--output o.onnx --residual-filter up0", "--residual-filter: `up0` matches no residual Add"),
        ("--output o.onnx --residual keep --residual-filter add", "--residual-filter: `keep`"),
        ("--output o.onnx --residual int16", "--residual: INT16 needs the range"),
        ("--output o.onnx --num-samples 4", "Add `--calibration`"),
        ("--output o.onnx --calibration absent.npz", "absent.npz"),
    ],
)
def test_bad_usage_is_explained_and_writes_nothing(folder, flags, message):
    result = np(folder, "ffn", "quantize", "--model", "float.onnx", *flags.split())
    assert result.status == 2 and message in result.err, result.err
    assert not (folder / "o.onnx").exists()


def test_the_step_takes_settings_from_both_files(folder):
    detail = "{residual: fp32, mixed_precision: {by_name: {qkv: bf16, proj0: null, proj1: {weight: {dtype: BF16}}}}}"
    place = experiment(folder, "external_data: on", detail)
    step = step_of(place, status=3)  # INT8 on the way into the norms ruins this model
    assert step["summary"]["ffns"] == step["summary"]["inputs"] == {"int8": 7, "bf16": 4, "fp32": 1}
    assert {row["carry"] for row in step["summary"]["residual_adds"]} == {"fp32", None}
    assert (place / step["artifacts"] / "model.onnx.data").exists()


def test_weights_only_after_graph_optimize(folder):
    step = step_of(experiment(folder, "activations: false", before="graph_optimize: , "))
    assert (step["summary"]["ffns"], step["summary"]["inputs"]) == ({"int8": 12}, {"fp32": 12})


def test_openvino_runs_the_result_in_integers_with_its_bf16_residual_stream(folder):
    place = experiment(folder, "", project=PROJECT + "calibration: ../../data.npz\ntarget: openvino\n")
    with (place / "run.yaml").open("a") as file:
        file.write("profile: [OUTPUT_MODEL]\nevaluate: [{metrics: [SNR]}]\n")
    report = np(place, "run", "--format", "json").json
    [step], [profile] = report["steps"], report["profile"]
    assert "bf16" in {row["carry"] for row in step["summary"]["residual_adds"]}
    assert profile["runtime"] == "openvino" and any(each["operator"].endswith("int8") for each in profile["operators"])
    assert report["evaluate"][0]["metrics"][0]["value"] > 20


def test_activations_without_data_are_refused(folder):
    result = np(experiment(folder, "", "activations: true", PROJECT), "run")
    assert result.status == 2 and "run.detail.yaml:3: ffn_quantize[0] needs calibration data" in result.err


@pytest.mark.parametrize(("body", "is_split"), [("", True), ("activations: false", False)])
def test_results_are_not_measured_on_the_samples_that_calibrated_them(folder, body, is_split):
    place = experiment(folder, body)
    with (place / "run.yaml").open("a") as file:
        file.write("evaluate: [OUTPUT_MODEL]\n")
    result = np(place, "run", "--format", "json")
    assert result.status == 0, result.err
    assert ("so it is split" in result.out) == is_split
    assert result.json["steps"][0]["summary"]["calibration_samples"] in (range(1, 8) if is_split else [0])


def test_two_values_for_one_key_are_refused(folder):
    result = np(experiment(folder, "precision: bf16", "precision: int8"), "validate")
    assert result.status == 2 and "one value in each file" in result.err


def test_the_generated_detail_file_changes_nothing(folder):
    place = experiment(folder, "precision: bf16")
    before = keys(place)
    assert np(place, "experiments", "detail").status == 0
    assert "(now bf16)" in (place / "run.detail.yaml").read_text()
    assert keys(place) == before


def save_with_data(folder, name):
    onnx.save(onnx.load(folder / "float.onnx"), folder / name, save_as_external_data=True, location=f"{name}.data")


@pytest.mark.parametrize("existing", ["o.onnx", "o.onnx.data"])
def test_another_file_is_replaced_only_by_force_and_refused_before_any_work(folder, monkeypatch, existing):
    command = ["ffn", "quantize", "--model", "float.onnx", "--output", "o.onnx", "--external-data", "on"]
    (folder / existing).write_text("mine")
    with monkeypatch.context() as patch:
        patch.delattr(ffn, "quantize_ffns")
        result = np(folder, *command)
    assert (result.status, "--force" in result.err, (folder / existing).read_text()) == (2, True, "mine")
    assert np(folder, *command, "--force").status == 0
    assert sorted(contents(folder, "o.*")) == ["o.onnx", "o.onnx.data"]
    onnx.checker.check_model(folder / "o.onnx")


@pytest.mark.parametrize("flags", [("--model", "o.onnx"), ("--model", "float.onnx", "--force")])
def test_the_weights_of_a_backup_are_never_replaced(folder, flags):
    save_with_data(folder, "o.onnx")
    backup = shutil.copy(folder / "o.onnx", folder / "backup.onnx")
    before = onnx.load(backup)
    result = np(folder, "ffn", "quantize", *flags, "--output", "o.onnx", "--external-data", "on")
    assert result.status == 0 and "and o.1.onnx.data" in result.out, result.err
    assert onnx.load(backup) == before
    assert onnx.TensorProto.INT8 in {tensor.data_type for tensor in onnx.load(folder / "o.onnx").graph.initializer}


def test_a_ruined_result_ends_with_status_3_and_never_replaces_its_input(folder):
    before = contents(folder)
    command = ["ffn", "quantize", "--model", "float.onnx", "--calibration", "data.npz", "--residual", "keep"]
    assert (np(folder, *command, "--output", "float.onnx").status, contents(folder)) == (3, before)
    result = np(folder, *command, "--output", "o.onnx", "--format", "json")
    assert (result.status, bool(result.json["ruined"]), (folder / "o.onnx").exists()) == (3, True, True)
