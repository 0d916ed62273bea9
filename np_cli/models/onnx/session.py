"""ONNX Runtime sessions. The only module that imports the runtime, so that its telemetry is always off."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from np_cli.data.samples import TensorSpec
from np_cli.errors import InputError, StepError
from np_cli.machine.devices import CHOOSE_CPU, CPU, INSTALL_GPU_RUNTIME, cpu_threads
from np_cli.models.session import FAILED_RUN_FIX

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

CPU_PROVIDER = "CPUExecutionProvider"
_GPU_PROVIDERS = ("CUDAExecutionProvider", "ROCMExecutionProvider", "MIGraphXExecutionProvider")
_DTYPES = {"float": "float32", "double": "float64"} | {
    name: name for name in ("float16", "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
}

Provider = tuple[str, dict[str, str]]


class UnloadableModel(InputError):
    """The runtime refuses the graph itself, whatever its inputs."""


class OnnxSession:
    """A model file or serialized model, loaded on `cpu` or `cuda:N`.

    `trace_in` is a folder to record kernels in, and `weights_in` the folder of a serialized model's external data."""

    def __init__(
        self,
        path: Path | bytes,
        device: str = CPU,
        *,
        optimize: bool = True,
        threads: int | None = None,
        trace_in: Path | None = None,
        shapes_repeat: bool = True,
        weights_in: Path | None = None,
    ) -> None:
        self._where = None if isinstance(path, bytes) else str(path)
        self.threads = threads or cpu_threads()
        options = ort.SessionOptions()
        options.log_severity_level = 4  # its errors arrive as exceptions too
        options.intra_op_num_threads = self.threads
        # Threads may spin within a run, but not after it, when another session wants the cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = shapes_repeat  # it plans memory anew for each new set of input shapes
        if weights_in:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights_in))
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if trace_in:
            options.enable_profiling = True
            options.profile_file_prefix = str(trace_in / "trace")
        providers = _providers(device)
        try:
            self._session = ort.InferenceSession(path, options, providers=providers, enable_fallback=False)
        except Exception as error:  # the runtime's errors share no narrower base
            fix = "Export the model again, with an opset and operators that this ONNX Runtime has."
            raise UnloadableModel(f"ONNX Runtime cannot load the model: {_reason(error)}", fix, self._where) from error
        if providers[0][0] not in self._session.get_providers():
            problem = f"ONNX Runtime could not start {providers[0][0]} on {device}."
            raise InputError(problem, f"Install the GPU libraries that it needs. Or: {CHOOSE_CPU}")
        self.inputs = tuple(map(_spec, self._session.get_inputs()))
        self.outputs = tuple(map(_spec, self._session.get_outputs()))

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        names = [output.name for output in self.outputs]
        try:
            return dict(zip(names, map(_comparable, self._session.run(names, dict(inputs))), strict=True))
        except Exception as error:
            shapes = ", ".join(f"{name} {list(np.shape(array))}" for name, array in inputs.items())
            raise StepError(f"The model failed on {shapes}: {_reason(error)}", FAILED_RUN_FIX, self._where) from error

    def end_trace(self) -> Path:
        return Path(self._session.end_profiling())


def _providers(device: str) -> list[Provider]:
    if device == CPU:
        return [(CPU_PROVIDER, {})]
    match = re.fullmatch(r"cuda:(\d+)", device)
    if not match:
        raise InputError(f"Unknown device '{device}'.", "Write cpu or cuda:N.")
    name = next((name for name in _GPU_PROVIDERS if name in ort.get_available_providers()), None)
    if name is None:
        fix = f"{INSTALL_GPU_RUNTIME} Or: {CHOOSE_CPU}"
        raise InputError(f"The installed ONNX Runtime cannot use {device}: it was built for CPUs only.", fix)
    settings = {"device_id": match[1]}
    if name == "CUDAExecutionProvider":
        settings["use_tf32"] = "0"  # float32 is the reference, and TF32 keeps only 10 bits of it
        ort.preload_dlls()  # finds CUDA and cuDNN where pip puts them
    return [(name, settings), (CPU_PROVIDER, {})]


def _comparable(output: Any) -> Any:
    """A classifier's list of maps, from each class to its score, becomes [samples, classes] for the metrics to read."""
    is_scores = isinstance(output, list) and output and all(isinstance(row, dict) for row in output)
    return np.array([list(row.values()) for row in output], np.float32) if is_scores else output


def _spec(argument: ort.NodeArg) -> TensorSpec:
    element = argument.type.removeprefix("tensor(").removesuffix(")")
    return TensorSpec(argument.name, np.dtype(_DTYPES.get(element, object)), tuple(argument.shape))


def _reason(error: Exception) -> str:
    """The runtime's message without its status code and the places in its own source."""
    message = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", str(error))
    return " ".join(re.sub(r"\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)? ", "", message).split())
