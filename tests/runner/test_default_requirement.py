import json

import numpy
import pytest

from tests.experiments import RUN, edit, make_experiment, np

GATED = RUN.replace("profile: [INPUT_MODEL, OUTPUT_MODEL]\n", "").replace("  - graph_optimize:\n", "")
CLIPPED = "detail:\n  graph_quantize[0]:\n    activation: {calibration_method: PERCENTILE, percentile: 55}\n"


@pytest.fixture
def miscalibrated(tmp_path):
    folder = make_experiment(tmp_path, GATED)
    numpy.savez(tmp_path / "calibration.npz", x=numpy.load(tmp_path / "evaluation.npz")["x"] * 255)
    return folder


def test_a_model_that_evaluation_finds_ruined_fails_until_the_user_requires_less(miscalibrated):
    result = np(miscalibrated, "run")
    assert result.status == 3
    assert "calibration values of 'x' are 255 times the evaluation's" in result.err
    assert "The result is ruined." in result.out
    assert "255 times" in (miscalibrated / "report.html").read_text()
    assert np(miscalibrated, "run").status == 3  # cached

    edit(miscalibrated / "run.yaml", "    metrics:", "    require: {SNR: -50}\n    metrics:")
    result = np(miscalibrated, "run")
    assert (result.status, "Warning: evaluate[0]: OUTPUT_MODEL against INPUT_MODEL" in result.out) == (0, True)


def test_a_budget_that_holds_only_on_calibration_samples_accepts_no_ruin(miscalibrated):
    edit(miscalibrated / "run.yaml", "scheme: W8-A8", "automatic_mixed_precision: GREEDY")
    budget = "detail:\n  graph_quantize[0]:\n    automatic_mixed_precision:\n      budget: {SNR: 15}\n"
    (miscalibrated / "run.detail.yaml").write_text(budget + "      candidates: [{scheme: W8-A8}]\n")
    assert np(miscalibrated, "run").status == 3
    report = json.loads((miscalibrated / "report.json").read_text())
    assert (report["steps"][0]["unmet"], len(report["evaluate"][0]["ruined"])) == ([], 1)


def test_a_steps_own_check_fails_a_run_whose_requirement_is_on_another_checkpoint(tmp_path):
    run = RUN.partition("profile:")[0] + "evaluate:\n  - {target_model: GRAPH_OPTIMIZE, require: {SNR: 50}}\n"
    result = np(make_experiment(tmp_path, run, CLIPPED), "run")
    assert (result.status, "Error: graph_quantize[0]: Output 'logits' is ruined" in result.err) == (3, True)


def test_evaluating_a_ruined_model_with_no_project_ends_with_status_3(miscalibrated, tmp_path):
    assert np(miscalibrated, "run").status == 3
    model = miscalibrated / "01_graph_quantize/artifacts/model.onnx"
    result = np(tmp_path, "evaluate", model, "--source", "model.onnx", "--data", "evaluation.npz", "--format", "json")
    assert (result.status, "Output 'logits' is ruined" in result.err) == (3, True)
    assert result.json["metrics"][0]["value"] < 10 and len(result.json["ruined"]) == 1
