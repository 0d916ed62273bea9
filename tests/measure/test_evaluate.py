import json
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest

from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import DataSource
from np_cli.data.random_inputs import random_samples
from np_cli.errors import InputError
from np_cli.measure.evaluate import evaluate
from np_cli.measure.metrics import Metric, metrics_for
from np_cli.models.onnx.session import OnnxSession
from tests.tiny_models import onnx_pair, prepared, write_graph, write_linear


@pytest.fixture
def source(tmp_path):
    return write_linear(tmp_path / "source.onnx", np.eye(6), batch=4)


@pytest.fixture
def samples(tmp_path, source):
    x = np.random.default_rng(0).standard_normal((10, 6))
    np.savez(tmp_path / "a.npz", x=x, label=x.argmax(1))
    return open_samples(DataSource(tmp_path / "a.npz"), prepared(source), labelled=True)


def test_several_pairs_run_each_model_once(tmp_path, source, samples, monkeypatch):
    runs, run = Counter(), OnnxSession.run
    monkeypatch.setattr(OnnxSession, "run", lambda session, inputs: runs.update([session]) or run(session, inputs))
    targets = [write_linear(tmp_path / f"{gain}.onnx", gain * np.eye(6), batch=4) for gain in (1.1, -1)]
    louder, negated = evaluate([onnx_pair(source, each, (Metric.SNR, Metric.ACCURACY)) for each in targets], samples)
    assert list(runs.values()) == [3 + 2 * 2, 3, 3]  # ruin sends two batches through the source twice more
    assert [result.value for result in louder.metrics] == pytest.approx([20, 1], abs=1e-4)
    assert (negated.metrics[1].source_value, negated.metrics[1].value, negated.metrics[1].samples) == (1, 0, 10)
    assert (louder.target_device, louder.random_inputs) == ("cpu", False)


def test_a_model_that_gives_nan_still_gives_strict_json(tmp_path, source, samples):
    broken = write_linear(tmp_path / "nan.onnx", np.full((6, 6), np.nan), batch=4)
    [evaluation] = evaluate([onnx_pair(source, broken, metrics_for(None))], samples)
    json.dumps(asdict(evaluation), allow_nan=False)
    for result in evaluation.metrics:
        assert result.value == (0 if result.name.needs_labels and not result.name.ranks_documents else None)
        assert "NaN" in result.note


def test_the_worst_output_is_the_value(tmp_path):
    text = "g (float[N,3] x) => (float[N,3] a, float[N,3] b) { a = Identity(x)  b = Mul(x, k) }"
    pair = [write_graph(tmp_path / f"{k}.onnx", text, k=np.array(k, np.float32)) for k in (1, 2)]
    samples = random_samples(OnnxSession(pair[0]).inputs)
    [evaluation] = evaluate([onnx_pair(*pair, (Metric.SNR, Metric.MSE))], samples)
    snr, mse = evaluation.metrics
    assert (snr.value, snr.outputs, evaluation.random_inputs) == (0, {"a": 200, "b": 0}, True)
    assert mse.value == mse.outputs["b"] > 0
    with pytest.raises(InputError, match="needs labels"):
        evaluate([onnx_pair(*pair, (Metric.F1,))], samples)
