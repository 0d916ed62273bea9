import os
import subprocess
import sys

import numpy
import pytest

from np_cli.report.model import read_report
from np_cli.targets.openvino.session import ov
from np_cli.targets.openvino.target import OPENVINO
from tests.experiments import PROJECT, keys, make_experiment, np

RUN = """\
steps:
  - graph_optimize
  - graph_quantize: {automatic_mixed_precision: GREEDY}
profile: [OUTPUT_MODEL]
evaluate: [{metrics: [SNR]}]
"""
DETAIL = """\
detail:
  graph_quantize[0]:
    float_type: FP32
    automatic_mixed_precision: {budget: {SNR: 30}}
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("openvino")
    folder = make_experiment(root, RUN, DETAIL, PROJECT + "target: openvino\n")
    assert (result := np(folder, "run")).status == 0, result.err
    assert np(folder, "export", "--output", root / "out").status == 0
    return folder, root / "out"


def test_the_export_is_what_was_measured_and_openvino_loads_it(exported):
    folder, out = exported
    report, scope = read_report(folder), {}
    assert sorted(file.name for file in out.glob("model.*")) == ["model.bin", "model.xml"]
    assert report.profile[0].runtime == "openvino" and report.steps[1].summary["automatic"]["budget"]["met"]
    assert any(each.operator.endswith("int8") for each in report.profile[0].operators)
    sizes = report.profile[0].size_bytes, report.checkpoints["OUTPUT_MODEL"].size_bytes
    assert sizes == (sum(file.stat().st_size for file in out.glob("model.*")),) * 2

    exec(OPENVINO.loading(out), scope)
    source = ov.Core().compile_model(out.parent / "model.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    x = numpy.load(out.parent / "evaluation.npz")["x"]
    expected, found = source(x)["logits"], scope["model"](x)["logits"]
    snr = 10 * numpy.log10(numpy.square(expected).sum() / numpy.square(expected - found).sum())
    assert snr == pytest.approx(report.evaluate[0].metrics[0].value, abs=0.05)

    arguments = ("--source", "model.onnx", "--data", "evaluation.npz", "--metrics", "SNR", "--format", "json")
    again = np(out.parent, "evaluate", out, *arguments)
    assert again.json["metrics"][0]["value"] == pytest.approx(snr, abs=0.05)


def test_the_float_graphs_are_shared_with_onnx_runtime(exported):
    other = ["--set", "target=onnxruntime", "--set", "graph_quantize[0].float_type=default"]
    ours, theirs = keys(exported[0]), keys(exported[0], *other)
    assert {id for id in ours if ours[id] == theirs.get(id)} == {"check_inputs", "prepare_model", "graph_optimize[0]"}


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        (
            "graph_quantize[0].scheme=W4-A8_dynamic",
            "The nearest that runs is W4-A16",
        ),
        ("graph_quantize[0].portable=true", "gives model.xml"),
        ("target=onnxruntime", "in the model's own type"),
        ("model.task=text-generation", "cannot take a model for text-generation"),
    ],
)
def test_what_it_cannot_honour_is_refused(exported, setting, words):
    result = np(exported[0], "validate", "--set", setting)
    assert result.status == 2 and words in " ".join(result.err.split())


def test_importing_the_runtime_leaves_its_telemetry_without_consent(tmp_path):
    script = "import np_cli.targets.openvino.session, openvino_telemetry as t; print(t.Telemetry().consent)"
    quiet = ("CI", "TF_BUILD", "JENKINS_URL", "OPENVINO_TELEMETRY_OPTOUT")
    environment = {name: value for name, value in os.environ.items() if name not in quiet} | {"HOME": str(tmp_path)}
    # Were it on, nothing could leave this process.
    offline = "import socket; socket.socket.connect = socket.getaddrinfo = None; "
    done = subprocess.run([sys.executable, "-c", offline + script], env=environment, capture_output=True, text=True)
    assert (done.stdout.strip(), list(tmp_path.iterdir())) == ("False", []), done.stderr
