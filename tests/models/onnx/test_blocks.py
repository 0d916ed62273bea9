"""A graph that runs a block at a time gives what ONNX Runtime gives for the whole file."""

import numpy as np
import pytest

from np_cli.models.onnx import blocks
from np_cli.models.onnx.blocks import BlockSession, open_graph, run_batches
from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.optimize import graph as optimize
from np_cli.optimize.graph import optimize_graph
from np_cli.optimize.handlers.catalog import HANDLER_NAMES
from np_cli.optimize.rewrite.rules import Phase, RewriteRule
from tests.quantize.graph.harness import Arrays, mlp, normal, quantize, residual_cnn, run, write_model


@pytest.fixture(autouse=True)
def no_memory(monkeypatch):
    monkeypatch.setattr(blocks, "available_memory", lambda: 1)


def tangled(folder):
    """A shared weight, a branch that reads from outside itself, a sequence, a default, and a constant output."""
    text = """g (float[N, 8] x, bool flag, float gain) => (float[N, 8] y, float[N, 8] a, float[8, 8] t) {
        a = MatMul(x, w1)  list = SequenceConstruct(a, x)  t = Transpose(w1)  b = MatMul(a, t)
        c = If(flag) <then_branch = p () => (float[N, 8] d) { d = MatMul(b, w2) },
                      else_branch = q () => (float[N, 8] e) { e = Neg(a) }>
        f = MatMul(c, w3)  first = SequenceAt(list, zero)  h = Add(f, first)  y = Mul(h, gain) }"""
    weights = {f"w{seed}": normal(8, 8, seed=seed) for seed in (1, 2, 3)}
    path = write_model(folder, text, **weights, zero=np.int64(0), gain=np.float32(2))
    return path, [{"x": normal(rows, 8), "flag": np.array(rows == 2)} for rows in (2, 3)]


def tangled_with_gain(folder):
    path, batches = tangled(folder)
    return path, [batch | {"gain": np.array(5, np.float32)} for batch in batches]


def integer_cnn(folder):
    quantized = quantize(*residual_cnn(folder))
    return quantized.path, [batch.inputs for batch in quantized.samples.items]


def external(folder):
    path, _ = mlp(folder)
    save_graph(load_graph(path), path, external_data=True)
    return path, [{"x": normal(2, tokens, 64)} for tokens in (1, 5)]


@pytest.mark.parametrize("make", [tangled, tangled_with_gain, integer_cnn, external])
def test_blocks_give_the_whole_graphs_outputs(tmp_path, make):
    path, batches = make(tmp_path)
    session = open_graph(path)
    assert isinstance(session, BlockSession) and len(session) > 1
    for batch, found in zip(batches, run_batches(session, batches), strict=True):
        for expected, actual in zip(run(path, batch), found.values(), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_a_wrong_handler_is_caught_in_a_model_that_does_not_fit(tmp_path, monkeypatch):
    source, name = mlp(tmp_path)[0], HANDLER_NAMES[0]
    wrong = RewriteRule(name, Phase.FUSE, ("Relu",), lambda g, node: g.op("Abs", node.inputs[0]), False)
    monkeypatch.setattr(optimize, "graph_rules", lambda handlers: [wrong] * len(handlers))
    summary = optimize_graph(source, tmp_path / "new.onnx", [name], Arrays.of(x=normal(4, 3, 64))).summary
    assert (summary.rejected_handlers, summary.proof) == ([name], "outputs compared on calibration samples")
