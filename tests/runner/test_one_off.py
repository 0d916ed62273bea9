import numpy

from np_cli.report.model import read_report
from tests.experiments import np, write_inputs
from tests.tiny_models import write_graph


def test_profile_outside_a_workspace_leaves_nothing_behind(tmp_path):
    write_inputs(tmp_path)
    result = np(tmp_path, "profile", "model.onnx", "--num-executions", 5, "--shape", "x=3x64", "--format", "json").json
    assert (result["executions"], result["input_shapes"], result["random_inputs"]) == (5, {"x": [3, 64]}, True)
    assert len(list(tmp_path.iterdir())) == 3


def test_evaluating_an_export_repeats_the_runs_figures(finished):
    root = finished.parents[2]
    np(finished, "export", "--output", root / "out")
    flags = ["--data", "evaluation.npz", "--source", "model.onnx", "--metrics", "snr,top1_accuracy", "--format", "json"]
    values = [metric["value"] for metric in np(root, "evaluate", "out", *flags).json["metrics"]]
    assert values == [metric.value for metric in read_report(finished).evaluate[0].metrics]


def test_a_model_alone_is_measured_against_labels_only(finished):
    command = ["evaluate", "model.onnx", "--data", "evaluation.npz"]
    [metric] = np(finished.parents[2], *command, "--format", "json").json["metrics"]
    assert (metric["name"], metric["value"], metric["source_value"]) == ("TOP1_ACCURACY", 1, None)
    refused = np(finished.parents[2], *command, "--metrics", "SNR")
    assert (refused.status, "--source" in refused.err) == (2, True)


def test_an_error_names_the_users_model_and_not_its_copy_in_the_store(tmp_path):
    text = "g (float[N,64] x) => (float[a,b] y) { y = Reshape(x, shape) }"
    model = write_graph(tmp_path / "broken.onnx", text, shape=numpy.array([-1, 7]))
    result = np(tmp_path, "profile", "broken.onnx")
    assert (result.status, f"Error: {model}: The model failed on x [1, 64]" in result.err) == (1, True)
