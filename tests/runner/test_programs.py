"""A .pt2 model, and the handlers that act on it, through `np run`."""

import numpy
import onnxruntime
import torch
from torch import nn

from tests.experiments import PROJECT, edit, keys, make_experiment, np

RUN = 'version: "1.0"\nsteps:\n  - graph_optimize:\n'
RELU, FOLD = "PatternHandlerReplaceInplaceRelu", "PatternHandlerCommuteBNBeforeLinearOp"


def test_a_pt2_model_is_rewritten_before_and_after_its_conversion(tmp_path):
    module = nn.Sequential(nn.Linear(64, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 4)).eval()
    folder = make_experiment(tmp_path, RUN, project=PROJECT.replace("model.onnx", "model.pt2"))
    module.forward = lambda x: nn.Sequential.forward(module, x)  # the data's column is named x
    program = torch.export.export(module, (torch.randn(2, 64),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "model.pt2")

    result = np(folder, "run", "--format", "json")
    assert result.status == 0, result.err
    summary = result.json["steps"][0]["summary"]
    assert (summary["fired"][RELU], summary["fired"][FOLD]) == (1, 1)
    assert summary["not_applicable"] == summary["rejected_handlers"] == []
    assert (summary["nodes_after"], summary["proof"]) == (3, "outputs compared on calibration samples")
    x = torch.randn(5, 64)
    session = onnxruntime.InferenceSession(folder / "01_graph_optimize/artifacts/model.onnx")
    numpy.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], module(x).detach(), atol=1e-5)

    export = keys(folder)["prepare_model"]
    assert np(folder, "experiments", "detail").status == 0
    edit(folder / "run.detail.yaml", f"- {FOLD}", f"# - {FOLD}")
    assert keys(folder)["prepare_model"] == export
    edit(folder / "run.detail.yaml", f"- {RELU}", f"# - {RELU}")
    assert not {RELU, FOLD} & set(np(folder, "run", "--format", "json").json["steps"][0]["summary"]["fired"])


def test_program_handlers_do_not_apply_to_an_onnx_model(first_run):
    assert RELU in np(first_run[0], "report", "--format", "json").json["steps"][0]["summary"]["not_applicable"]
