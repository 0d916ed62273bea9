import numpy as np
import pytest

from np_cli.errors import InputError, StepError
from np_cli.models.onnx import session as onnx_session
from np_cli.models.onnx.session import OnnxSession
from tests.tiny_models import write_linear


@pytest.fixture
def linear(tmp_path):
    return write_linear(tmp_path / "m.onnx", np.eye(4))


def test_a_file_and_its_bytes_run_alike(linear):
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    for model in (linear, linear.read_bytes()):
        np.testing.assert_array_equal(OnnxSession(model).run({"x": x})["y"], x)


def test_a_failed_run_names_the_shapes(linear):
    with pytest.raises(StepError, match=r"m\.onnx.*x \[2, 5\]"):
        OnnxSession(linear).run({"x": np.ones((2, 5), np.float32)})


def test_a_runtime_without_a_gpu_provider_is_refused(linear, monkeypatch):
    monkeypatch.setattr(onnx_session.ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(InputError, match="gpu_device: cpu"):
        OnnxSession(linear, "cuda:0")


@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", "ROCMExecutionProvider", "MIGraphXExecutionProvider"])
def test_the_gpus_number_is_passed_on_and_a_silent_fallback_is_refused(linear, monkeypatch, provider):
    """A stand-in records what np asks for, then starts on the CPU, as the runtime does without its GPU libraries."""
    asked, real = [], onnx_session.ort.InferenceSession

    def on_cpu(path, options, providers, **settings):
        asked.extend(providers)
        return real(path, options, providers=["CPUExecutionProvider"])

    monkeypatch.setattr(onnx_session.ort, "get_available_providers", lambda: [provider, "CPUExecutionProvider"])
    monkeypatch.setattr(onnx_session.ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnx_session.ort, "InferenceSession", on_cpu)
    with pytest.raises(InputError, match=f"could not start {provider}"):
        OnnxSession(linear, "cuda:3")
    assert (asked[0][0], asked[0][1]["device_id"]) == (provider, "3")
