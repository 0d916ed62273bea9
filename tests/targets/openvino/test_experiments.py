import json
import os
import subprocess
import sys

import numpy
import pytest

from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import DataSource
from np_cli.models.components.loading import open_pipeline
from np_cli.models.source import ModelSource
from np_cli.optimize.settings import OptimizeSettings
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.report.model import read_report
from np_cli.steps import components, convert
from np_cli.steps.checkpoints import stored_components
from np_cli.steps.jobs import ConvertJob, Data, PrepareJob, ProfileJob, StepJob, Timing
from np_cli.targets.openvino.session import ov
from np_cli.targets.openvino.target import KERNELS, OPENVINO
from tests.experiments import PROJECT, keys, make_experiment, np
from tests.models.components.harness import TEXTS, context, save_checkpoint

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


def test_an_encoder_decoder_model_is_quantized_converted_and_timed(tmp_path):
    save_checkpoint(tmp_path / "checkpoint", "t5")
    (text := tmp_path / "data.txt").write_text("\n".join(TEXTS))
    data, folders = Data(DataSource(text)), [tmp_path / name for name in ("float", "lean", "int8", "xml")]
    components.prepare(PrepareJob(ModelSource(str(tmp_path / "checkpoint")), "cpu"), context(folders[0]))
    lean = OptimizeSettings(OPENVINO.graphs.default_handlers)
    components.optimize(StepJob(folders[0], lean, data, -1, "cpu"), context(folders[1]))
    job = StepJob(folders[1], QuantizeSettings(kernels=KERNELS), data, -1, "cpu", target="openvino")
    summary = components.quantize(job, context(folders[2])).summary
    assert all(each["check"]["integer_kernels"] for each in summary["components"].values())
    assert not convert.run(ConvertJob(folders[2], data, "openvino"), context(folders[3])).warnings

    assert sorted(file.name for file in folders[3].glob("*coder.*")) == [
        "decoder.bin",
        "decoder.xml",
        "encoder.bin",
        "encoder.xml",
    ]
    source, result = open_pipeline(folders[0]), open_pipeline(folders[3], runtime=stored_components(folders[3]).runtime)
    batch = next(open_samples(DataSource(text), folders[0]).batches())
    expected = source.run(batch)
    found = result.run(batch, expected).outputs["logits"]
    finite = numpy.isfinite(found)
    assert numpy.corrcoef(expected.outputs["logits"][finite], found[finite])[0, 1] > 0.99
    timed = components.profile(ProfileJob((Timing(folders[3], 2, 10),), data, "cpu", ""), context(tmp_path / "timed"))
    [entry] = json.loads(json.dumps(timed.summary["entries"]))
    assert entry["runtime"] == "openvino" and list(entry["components"]) == ["encoder", "decoder"]
