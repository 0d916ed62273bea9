"""The step as a whole: its summary, and its self-check."""

import dataclasses
import json

import numpy as np
import onnx
import pytest

from np_cli.data.samples import Batch
from np_cli.errors import InputError
from np_cli.optimize.graph import optimize_graph
from np_cli.optimize.handlers import registry
from np_cli.optimize.handlers.catalog import HANDLER_NAMES, PROGRAM_HANDLERS
from np_cli.optimize.rewrite import PREFIX
from np_cli.optimize.rewrite.nodes import operand
from tests.optimize.handlers.graphs import assert_equivalent, operators, parse

NETWORK = """(float[n,4,6,6] x, float[4,4,3,3] W, float[4] V) => (y) <int64[1] zero = {0}, int64[1] one = {1}>
    {c = Conv(x, W) i = Identity(c) b = BatchNormalization(i, V, V, V, V) r = Relu(b) y = Slice(r, zero, one)}"""


@pytest.fixture
def optimize(tmp_path):
    def run(model, handlers=HANDLER_NAMES, samples=None):
        onnx.save(model, tmp_path / "in.onnx")
        result = optimize_graph(tmp_path / "in.onnx", tmp_path / "out.onnx", handlers, samples)
        return result, onnx.load(tmp_path / "out.onnx")

    return run


@pytest.fixture
def sabotage(monkeypatch):
    def replace(name, rewrite):
        rules = [
            dataclasses.replace(r, rewrite=rewrite) if r.name == PREFIX + name else r for r in registry.GRAPH_RULES
        ]
        monkeypatch.setattr(registry, "GRAPH_RULES", rules)

    return replace


def test_the_summary(optimize):
    result, after = optimize(parse(NETWORK))
    summary = json.loads(json.dumps(dataclasses.asdict(result.summary), allow_nan=False))
    assert (summary["nodes_before"], summary["nodes_after"]) == (5, len(after.graph.node)) == (5, 3)
    assert summary["fired"][PREFIX + "FuseBNToConv"] == 1
    assert summary["not_applicable"] == list(PROGRAM_HANDLERS)
    assert summary["proof"] == "outputs compared on random inputs"
    assert [shapes["x"][0] for shapes in summary["proof_input_shapes"]] == [1, 3]
    assert summary["proof_snr_db"] > 100
    assert (summary["rejected_handlers"], result.warnings) == ([], ())


def test_the_order_of_the_list_does_not_matter(optimize):
    assert optimize(parse(NETWORK))[1] == optimize(parse(NETWORK), HANDLER_NAMES[::-1])[1]


def drop(g, node):
    return operand(node)


@pytest.mark.parametrize(
    ("name", "rewrite"),
    [
        ("FuseBNToConv", drop),
        ("RemoveNoOpSlice", drop),  # right for a batch of one
        ("FuseBNToConv", lambda g, node: g.op("NoSuchOperator", operand(node))),
        ("FuseBNToConv", lambda g, node: 1 / 0),
        ("FuseBNToConv", lambda g, node: g.copy(node, *node.inputs)),
    ],
    ids=["wrong", "wrong_at_one_size", "does_not_load", "crashes", "loops"],
)
def test_a_faulty_handler_is_found_and_left_out(optimize, sabotage, name, rewrite):
    sabotage(name, rewrite)
    result, after = optimize(parse(NETWORK))
    assert result.summary.rejected_handlers == [PREFIX + name]
    assert PREFIX + name in result.warnings[0]
    assert PREFIX + name not in result.summary.fired
    assert PREFIX + "RemoveNoOpReshape" in result.summary.fired
    assert_equivalent(after, parse(NETWORK))


def test_dropping_a_mask_is_noticed(optimize, sabotage):
    sabotage("RemoveNoOpMath", drop)
    result, _ = optimize(parse("(float[n,s] x, float[n,s] mask) => (y) {y = Mul(x, mask)}"))
    assert result.summary.rejected_handlers == [PREFIX + "RemoveNoOpMath"]


@dataclasses.dataclass
class Given:
    x: np.ndarray
    is_random = False

    def take(self, count):
        return self

    def batches(self):
        yield Batch({"x": self.x}, len(self.x))


def test_calibration_samples_catch_what_random_inputs_cannot(optimize):
    model = parse("(float[1,2] x) => (y) {p = Sigmoid(x) y = ArgMax<axis=1>(p)}")
    assert operators(optimize(model)[1]) == "ArgMax"
    result, after = optimize(model, samples=Given(np.array([[30, 40]], np.float32)))  # both round to 1
    assert result.summary.proof == "outputs compared on calibration samples"
    assert operators(after) == "Sigmoid ArgMax"


@pytest.mark.parametrize(
    ("nodes", "warning"),
    [("l = Log(r)", None), ("l = RandomNormalLike(r)", "random"), ("l = local.Unknown(r)", "not compared")],
    ids=["nan", "random", "unknown_operator"],
)
def test_no_handler_is_blamed_for_the_model_itself(optimize, nodes, warning):
    result, after = optimize(parse(f"(float[n,9] x) => (float[n,9] l) {{r = Identity(x) {nodes}}}"))
    assert len(after.graph.node) == 1
    assert result.summary.rejected_handlers == []
    assert [warning in text for text in result.warnings] == [True] * bool(warning)


def test_raising_the_opset_is_reported(optimize):
    text = """(float[n,4] x) => (y) <float r = {0.70710678}, float h = {0.5}>
        {a = Mul(x, r) e = Erf(a) m = Mul(e, h) p = Add(m, h) y = Mul(x, p)}"""
    result, after = optimize(parse(text, opset=17))
    assert operators(after) == "Gelu"
    assert "raised from 17 to 20" in result.warnings[0]


def test_a_misspelt_handler_is_refused(optimize):
    with pytest.raises(InputError, match="Did you mean `PatternHandlerFuseBNToConv`"):
        optimize(parse(NETWORK), ["PatternHandlerFuseBnToConv"])
