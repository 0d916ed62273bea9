import os
from unittest.mock import patch

import pytest

from np_cli.errors import InputError
from np_cli.machine import devices
from np_cli.machine.devices import Device, list_devices, passed_over_gpu, resolve_device
from np_cli.targets.vllm.language_model import select_devices


@pytest.fixture
def no_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(devices, "_AMD_NODES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def two_gpus(no_gpu, tmp_path):
    """A stand-in for nvidia-smi."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Small, 1024, GPU-aa'\necho 'Large, 2048, GPU-bb'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)


def test_without_a_gpu(no_gpu):
    assert resolve_device("auto") == resolve_device("CPU") == "cpu"
    with pytest.raises(InputError, match=r"(?s)no GPU.*gpu_device: cpu"):
        resolve_device("cuda:0")
    with pytest.raises(InputError, match="Unknown device"):
        resolve_device("gpu")


def test_auto_needs_a_runtime_that_can_use_the_gpu(two_gpus, monkeypatch):
    monkeypatch.setattr(devices, "GPU_RUNTIMES", ("not-installed",))
    assert resolve_device("auto") == "cpu"
    assert "cannot use the Small" in passed_over_gpu("auto")
    assert passed_over_gpu("cpu") is None
    monkeypatch.setattr(devices, "GPU_RUNTIMES", ("pytest",))
    assert (resolve_device("auto"), passed_over_gpu("auto")) == ("cuda:0", None)


@pytest.mark.parametrize("visible", ["1", "GPU-bb", "1,7,0"])
def test_hidden_gpus_are_absent(two_gpus, monkeypatch, visible):
    assert resolve_device("cuda:1") == "cuda:1"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert list_devices()[1:] == [Device("cuda:0", "Large", 2**31)]
    with pytest.raises(InputError, match="only cuda:0"):
        resolve_device("cuda:1")


@pytest.mark.parametrize(("before", "after"), [(None, "2,1"), ("4,5,6", "6,5")])
def test_vllm_is_shown_only_the_gpus_that_were_named(before, after):
    with patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": before} if before else {}, clear=True):
        assert select_devices(select_devices(("cuda:2", "cuda:1"))) == ("cuda:0", "cuda:1")
        assert os.environ["CUDA_VISIBLE_DEVICES"] == after
