"""The target xnnpack, through the `np` command."""

import numpy
import pytest

from np_cli.optimize.handlers.catalog import GRAPH_HANDLERS, PROGRAM_HANDLERS
from np_cli.targets import target
from tests.experiments import PROJECT, RUN, edit, keys, make_experiment, np
from tests.tiny_models import write_bert

XNNPACK = PROJECT.replace("model.onnx", "model.pt2") + "target: xnnpack\n"


@pytest.fixture
def unopened(tmp_path):
    """An experiment whose model no command here opens."""
    (tmp_path / "model.pt2").write_bytes(b"a program")
    return make_experiment(tmp_path, project=XNNPACK)


def test_an_onnx_model_is_refused_with_the_reason(tmp_path):
    result = np(make_experiment(tmp_path, project=PROJECT + "target: xnnpack\n"), "validate")
    assert result.status == 2
    assert "project.yaml:2" in result.err and "lowers from a PyTorch program" in result.err


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("graph_quantize[0].scheme=W8-A16", "no kernel for W8-A16"),
        ("graph_quantize[0].weight.group_size=32", "GROUP weights of 8 bits"),
        ("graph_quantize[0].portable=true", "`portable` chooses among ONNX"),
        ("graph_quantize[0].instruction_set=ARM", "`instruction_set` has no meaning"),
        ("gpu_device=cuda:0", "on the CPU alone"),
    ],
)
def test_what_xnnpack_cannot_honour_is_refused(unopened, setting, problem):
    result = np(unopened, "run", "--dry-run", "--set", setting)
    assert result.status == 2 and problem in result.err


@pytest.mark.parametrize(
    ("step", "problem"), [("ffn_quantize", "cannot reach the target"), ("graph_quantize", "quantized again")]
)
def test_steps_that_cannot_reach_the_target_are_refused(unopened, step, problem):
    edit(unopened / "run.yaml", "profile:", f"  - {step}:\nprofile:")
    assert problem in np(unopened, "validate").err


def test_a_missing_extra_is_named(unopened, monkeypatch):
    monkeypatch.setattr(target, "find_spec", lambda name: None)
    result = np(unopened, "run")
    assert result.status == 2 and "np-cli[executorch]" in result.err


def test_only_what_reaches_the_target_is_scaffolded(unopened):
    pytest.importorskip("executorch")
    before = keys(unopened)
    assert np(unopened, "experiments", "detail").status == 0
    text = (unopened / "run.detail.yaml").read_text()
    assert all(f"- {name}\n" in text for name in PROGRAM_HANDLERS)
    assert not any(name in text for name in (*GRAPH_HANDLERS, "portable", "instruction_set", "fused_attention"))
    assert keys(unopened) == before
    assert np(unopened, "validate", "--format", "json").json["warnings"] == []

    edit(unopened / "run.detail.yaml", "PatternHandlerRemovePositive", "PatternHandlerFuseQKV")
    [warning] = np(unopened, "validate", "--format", "json").json["warnings"]
    assert "run.detail.yaml" in warning and "PatternHandlerFuseQKV cannot reach the target xnnpack" in warning
    assert keys(unopened)["capture_model"] != before["capture_model"]


@pytest.mark.slow
def test_a_text_classifier_from_its_folder_to_an_export(tmp_path):
    runtime = pytest.importorskip("executorch.runtime")
    import torch

    model = write_bert(tmp_path / "bert")
    texts = [
        f"the {a} is {b} {c}" for a in ("film", "fox", "dog") for b in ("", "very", "not") for c in ("good", "bad")
    ]
    (tmp_path / "texts.csv").write_text("text,label\n" + "".join(f"{text},positive\n" for text in texts))
    project = "model: ../../bert\ncalibration: ../../texts.csv\nevaluation: ../../texts.csv\ntarget: xnnpack\n"
    detail = """\
detail:
  graph_optimize[0]: {pattern_handlers: [PatternHandlerRemoveGraphAssertsPass, PatternHandlerFuseQKV]}
  graph_quantize[0]: {mixed_precision: {by_name: {classifier: null}}}
"""
    folder = make_experiment(tmp_path, RUN, detail, project)
    result = np(folder, "run", "--format", "json")
    assert result.status == 0, result.err
    optimize, quantize = result.json["steps"]
    assert "PatternHandlerFuseQKV cannot reach" in optimize["warnings"][0]
    assert "native_layer_norm" in [each["operator"] for each in quantize["summary"]["not_delegated"]]
    assert [entry["runtime"] for entry in result.json["profile"]] == ["executorch"] * 2
    snr = result.json["evaluate"][0]["metrics"][0]["value"]
    assert 15 < snr < 80
    listed = {row["name"]: row["precision"] for row in np(folder, "modules", "ls", "--format", "json").json}
    assert (listed["classifier"], listed["bert.pooler.dense"]) == ("float", "W8-A8")

    export = tmp_path / "export"
    assert np(folder, "export", "--output", export).status == 0
    assert {"model.pte", "tokenizer.json", "manifest.json"} <= {file.name for file in export.iterdir()}
    assert not list(export.glob("*.pt2"))
    forward = runtime.Runtime.get().load_program(export / "model.pte").load_method("forward")
    ids = torch.tensor([[2, 5, 7, 8, 10, 3], [2, 5, 15, 8, 11, 3]])
    [logits] = forward.execute([ids, torch.ones_like(ids), torch.zeros_like(ids)])
    numpy.testing.assert_allclose(logits, model(ids).logits.detach(), atol=0.5)

    arguments = (export / "model.pte", "--data", "texts.csv", "--format", "json")
    assert np(tmp_path, "profile", *arguments).json["runtime"] == "executorch"
    compared = np(tmp_path, "evaluate", *arguments, "--source", "bert", "--metrics", "SNR")
    assert compared.json["metrics"][0]["value"] == pytest.approx(snr, abs=0.1)
