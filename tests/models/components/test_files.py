"""ONNX files that a registration names as components."""

import json

import numpy as np
import pytest

from np_cli.data.card import read_card
from np_cli.data.descriptions import DataSource
from np_cli.errors import InputError, SettingError
from np_cli.formats.schemes import CalibrationMethod, Scheme
from np_cli.measure.metrics import Metric
from np_cli.models.components.loading import open_pipeline
from np_cli.models.source import ModelSource
from np_cli.steps import components, graph_quantize
from np_cli.steps.jobs import CheckJob, Data, EvaluateJob, Labels, ModulesJob, Pair, PrepareJob
from np_cli.steps.samples import open_data
from tests.experiments import edit
from tests.experiments import np as command
from tests.models.components.harness import context, quantize_job, quantized, resolved
from tests.tiny_models import write_graph

GENERATOR = np.random.default_rng(0)
FIRST, SECOND = (GENERATOR.normal(size=shape).astype("f") for shape in ((32, 16), (16, 4)))
X, BIAS = (GENERATOR.normal(size=(16, width)).astype("f") for width in (32, 4))


def source_of(folder, **graphs):
    """Each graph is written as `inputs > outputs`, whose one output is the first input's negation."""
    paths = {}
    for name, text in graphs.items():
        inputs, outputs = text.split(" > ")
        body = f"{outputs.split()[-1]} = Neg({inputs.split(', ')[0].split()[-1]})"
        paths[name] = str(write_graph(folder / f"{name}.onnx", f"g ({inputs}) => ({outputs}) {{ {body} }}"))
    return ModelSource(next(iter(paths.values())), components=paths)


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    body = "g (float[N,32] x) => (float[N,16] features) { [fc] features = MatMul(x, w) }"
    head = (
        "g (float[N,16] features, float[N,4] bias) => (float[N,4] y) { [out] p = MatMul(features, w) y = Add(p, bias) }"
    )
    files = {
        "head": write_graph(folder / "h.onnx", head, w=SECOND),
        "trunk": write_graph(folder / "t.onnx", body, w=FIRST),
    }
    source = ModelSource(str(files["head"]), components={name: str(path) for name, path in files.items()})
    components.prepare(PrepareJob(source, "cpu"), context(folder / "float"))
    np.savez(folder / "data.npz", x=X, bias=BIAS, label=(X @ FIRST @ SECOND + BIAS).argmax(1))
    return folder / "float", folder / "data.npz", source


def test_outputs_feed_inputs_of_their_name_and_arrays_feed_the_rest(chain):
    model, data, _ = chain
    card = read_card(model)
    assert [[each.name for each in group] for group in (card.components, card.inputs, card.outputs)] == [
        ["trunk", "head"],
        ["x", "bias"],
        ["y"],
    ]
    (batch,) = open_data(Data(DataSource(data), batch_size=16), model).batches()
    np.testing.assert_allclose(open_pipeline(model).run(batch).outputs["y"], X @ FIRST @ SECOND + BIAS, atol=1e-4)


def test_each_component_is_quantized_and_measured_alone_and_against_labels(chain, tmp_path):
    model, data, _ = chain
    quantized(model, data, tmp_path / "q", components={"head": {"scheme": "W4-A16"}})
    pair = Pair(model, tmp_path / "q", (Metric.SNR, Metric.ACCURACY), False)
    job = EvaluateJob((pair,), Data(DataSource(data), batch_size=4), Labels.NEEDED, "cpu")
    snr, accuracy = components.evaluate(job, context(tmp_path / "e")).summary["entries"][0]["metrics"]
    assert snr["components"]["trunk"] > 35 > 28 > snr["components"]["head"] > 15
    assert snr["value"] == pytest.approx(snr["components"]["head"], abs=1)
    assert accuracy["source_value"] == 1 and accuracy["components"]["trunk"] > 0.9


def test_a_registration_goes_through_the_command_line_and_an_override_changes_one_file(chain, tmp_path):
    _, data, source = chain
    (tmp_path / "two.yaml").write_text(json.dumps({"components": dict(source.components)}))
    folder, detail = tmp_path / "projects" / "p" / "e", tmp_path / "projects" / "p" / "e" / "run.detail.yaml"
    command(tmp_path, "models", "register", "two.yaml")
    command(tmp_path, "projects", "create", "p", "--model", "two", "--calibration", data, "--gpu-device", "cpu")
    folder.mkdir()
    (folder / "run.yaml").write_text('version: "1.0"\nsteps: [graph_quantize]')
    command(folder, "experiments", "detail")
    files = []
    for block in ("", " {weight: {granularity: TENSOR}}"):
        edit(detail, "      head:", f"      head:{block}")
        assert command(folder, "run").status == command(folder, "export", "--output", "out", "--force").status == 0
        files.append({file.name: file.read_bytes() for file in (folder / "out").glob("*.onnx")})
    assert {name: files[0][name] == files[1][name] for name in files[0]} == {"trunk.onnx": True, "head.onnx": False}


def test_a_budget_holds_for_the_whole_pipeline(chain, tmp_path):
    model, data, _ = chain
    settings = {"scheme": "W4-A16", "automatic": "GREEDY", "automatic_mixed_precision": {"budget": {"SNR": "30"}}}
    outcome = quantized(model, data, tmp_path / "q", **settings)
    assert not outcome.unmet and outcome.summary["check"]["outputs"]["y"] > 30
    assert "at least 33.01" in outcome.summary["components"]["head"]["automatic"]["budget"]["verdicts"][0]
    job = ModulesJob(model, resolved(**settings).settings, outcome.summary["automatic"]["modules"])
    rows = components.modules(job, None).summary["modules"]
    assert [row["chosen_by"] for row in rows if row["shape"]] == ["automatic"] * 2


def test_leaving_every_component_in_float_is_a_warning(chain, tmp_path):
    blocks = {name: {"scheme": "FLOAT"} for name in ("trunk", "head")}
    assert "no smaller or faster" in quantized(*chain[:2], tmp_path / "q", components=blocks).warnings[0]


def test_data_that_cannot_feed_a_component_is_refused(chain, tmp_path):
    np.savez(tmp_path / "short.npz", x=X)
    job = CheckJob(chain[2], Data(DataSource(tmp_path / "short.npz")), None, Labels.UNUSED)
    with pytest.raises(InputError, match="no array named 'bias'"):
        components.check(job, context(tmp_path / "out"))


def test_unlike_tensors_of_one_name_are_told_apart(tmp_path):
    source = source_of(tmp_path, a="float[N,2] x > float[N,2] y", b="float[N,3] x > float[N,3] y")
    components.prepare(PrepareJob(source, "cpu"), context(tmp_path / "out"))
    np.savez(tmp_path / "data.npz", **{"a.x": X[:1, :2], "b.x": X[:1, 2:5]})
    (batch,) = open_data(Data(DataSource(tmp_path / "data.npz")), tmp_path / "out").batches()
    outputs = open_pipeline(tmp_path / "out").run(batch).outputs
    np.testing.assert_array_equal(np.hstack([outputs["a.y"], outputs["b.y"]]), -X[:1, :5])


@pytest.mark.parametrize(
    ("graphs", "message"),
    [
        ({"a": "float[N] x > float[N] y", "b": "float[N] y > float[N] x"}, "in a circle"),
        ({"a": "float[2] x > float[2] y", "b": "float[3] y > float[3] z"}, r"a gives 'y' float32 \[2\], and b takes"),
        (
            {"a": "float[N] x > float[N] y", "b": "float[N] x > float[N] y", "c": "float[N] y > float[N] z"},
            "both a and b",
        ),
        ({"a b": "float[N] x > float[N] y"}, "name of a file"),
    ],
)
def test_files_that_do_not_fit_together_are_refused(tmp_path, graphs, message):
    with pytest.raises(InputError, match=message):
        components.prepare(PrepareJob(source_of(tmp_path, **graphs), "cpu"), context(tmp_path / "out"))


@pytest.mark.parametrize(
    ("detail", "message", "key"),
    [
        ({"components": {"haed": {"portable": True}}}, "Did you mean `head`", ("components", "haed")),
        ({"mixed_precision": {"by_module": {"0": None}}}, "numbers its own", ("mixed_precision", "by_module", "0")),
        (
            {"mixed_precision": {"by_name": {"ouy": None}}},
            "nearest names are `out`",
            ("mixed_precision", "by_name", "ouy"),
        ),
        (
            {"components": {"head": {"mixed_precision": {"by_module": {"9": None}}}}},
            "In head: `9`",
            ("components", "head", "mixed_precision", "by_module", "9"),
        ),
    ],
)
def test_a_name_that_the_model_lacks_is_refused_at_its_key(chain, detail, message, key):
    with pytest.raises(SettingError, match=message) as refusal:
        components.check_rules(quantize_job(chain[0], None, **detail), None)
    assert refusal.value.key == key


def test_a_model_of_one_graph_has_no_components(tmp_path):
    with pytest.raises(SettingError, match="one graph"):
        graph_quantize.check_rules(quantize_job(tmp_path, None, components={"decoder": {"portable": True}}), None)


def test_a_component_inherits_what_it_does_not_state():
    step = {"activation": {"calibration_method": "PERCENTILE", "percentile": 99.9}, "techniques": {"smoothing": False}}
    assert resolved(**step, components={"a": None, "b": {"weight": {"granularity": "default"}}}) == resolved(**step)
    blocks = {
        "a": {"activation": {"calibration_method": "MINMAX"}, "techniques": {"error_feedback": False}},
        "b": {"weight": {"granularity": "GROUP", "group_size": 32}, "parameters": {"calibration": {"num_samples": 3}}},
    }
    found = resolved(**step, components=blocks)
    a, b = found.settings.components
    assert not found.errors and not a.settings.techniques.smoothing and not a.settings.techniques.error_feedback
    assert (a.settings.activation.calibration_method, a.settings.activation.percentile) == (
        CalibrationMethod.MINMAX,
        None,
    )
    assert (b.settings.scheme, b.num_samples) == (Scheme.W8_A8_DYNAMIC, 3)


def test_a_components_own_faults_and_needs_are_known_without_the_model():
    found = resolved("W8-A16", components={"a": {"scheme": "W8-A8"}, "b": {"weight": {"group_size": 7}}})
    assert [error.key for error in found.errors] == [("components", "b", "weight", "group_size")]
    assert found.needs_calibration.key == "components"
