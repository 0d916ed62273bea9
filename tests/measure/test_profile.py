import json
from dataclasses import asdict, replace

import numpy as np
import pytest

from np_cli.data.card import Tokenizing, read_card, write_card
from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import DataSource
from np_cli.data.random_inputs import random_samples
from np_cli.data.samples import TensorSpec
from np_cli.errors import InputError
from np_cli.measure.profile import TimingRequest, profile
from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.steps import profile as profile_step
from np_cli.steps.jobs import ProfileJob, Timing
from np_cli.targets.onnxruntime.backend import OnnxRuntime
from tests.models.components.harness import context
from tests.tiny_models import prepared, write_graph, write_linear


def random_rows(width):
    return random_samples([TensorSpec("x", np.dtype("float32"), ("N", width))])


def test_models_take_turns_each_with_its_own_settings_size_and_memory(tmp_path):
    small, large = write_linear(tmp_path / "small.onnx", np.ones((4096, 1))), tmp_path / "large.onnx"
    save_graph(load_graph(write_linear(large, np.ones((4096, 4096), np.float32))), large, external_data=True)
    counts = []
    requests = [TimingRequest(large, 20), TimingRequest(small, 10), TimingRequest(small, 10, timeout=1e-9)]
    first, second, cut_short = profile(
        requests, [OnnxRuntime()] * 3, random_rows(4096), progress=lambda activity, done, total: counts.append(done)
    )

    assert counts[:7] == [0, 2, 3, 4, 6, 7, 8]
    assert [(each.executions, each.timed_out) for each in (first, second, cut_short)] == [
        (20, False),
        (10, False),
        (1, True),
    ]
    assert 0 < 1000 * min(first.turn_seconds) <= first.latency_ms.median and len(first.turn_seconds) == 10
    assert [each is None for each in cut_short.turn_seconds] == [False] + [True] * 9
    assert first.size_bytes == large.stat().st_size + 2**26
    assert first.peak_memory_bytes > second.peak_memory_bytes + 2**25
    assert 0 < first.latency_ms.median <= first.latency_ms.p90
    assert (first.device, first.input_shapes, first.random_inputs) == ("cpu", {"x": (1, 4096)}, True)
    json.dumps(asdict(first), allow_nan=False)


def test_a_sample_of_median_size_is_timed(tmp_path):
    path = write_graph(tmp_path / "m.onnx", "g (float[N,T] x) => (float[N,T] y) { y = Relu(x) }")
    (tmp_path / "set").mkdir()
    for index, length in enumerate([90, 2, 7, 3, 40]):
        np.save(tmp_path / f"set/{index}.npy", np.ones((1, length)))
    [result] = profile(
        [TimingRequest(path, 1)], [OnnxRuntime()], open_samples(DataSource(tmp_path / "set"), prepared(path))
    )
    assert (result.input_shapes, result.random_inputs) == ({"x": (1, 7)}, False)


def test_a_bad_model_is_a_clear_error(tmp_path):
    (tmp_path / "m.onnx").write_text("no model")
    with pytest.raises(InputError, match=r"m\.onnx.*cannot load"):
        profile([TimingRequest(tmp_path / "m.onnx")], [OnnxRuntime()], random_rows(4))


def test_a_random_text_is_no_longer_than_the_model_has_positions_for(tmp_path):
    text = "g (int64[N,T] input_ids) => (int64[N,T] y) { y = Identity(input_ids) }"
    folder = prepared(write_graph(tmp_path / "m.onnx", text))
    write_card(replace(read_card(folder), text=Tokenizing(max_length=8)), folder)
    job = ProfileJob((Timing(folder, 1, 60),), None, "cpu", "here")
    [entry] = profile_step.run(job, context(tmp_path / "out")).summary["entries"]
    assert entry["input_shapes"] == {"input_ids": (1, 8)}
