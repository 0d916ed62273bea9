"""The devices that a test runs on: the CPU, and a GPU where the library can use one."""

import pytest
import torch

from np_cli.models.onnx.session import ort


def _with_gpu(is_usable, reason):
    return ["cpu", pytest.param("cuda:0", marks=pytest.mark.skipif(not is_usable, reason=reason))]


DEVICES = _with_gpu(torch.cuda.is_available(), "needs a GPU")
GRAPH_DEVICES = _with_gpu("CUDAExecutionProvider" in ort.get_available_providers(), "needs onnxruntime-gpu")
