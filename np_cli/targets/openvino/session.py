"""OpenVINO's models and sessions. The only module that imports the runtime, so that its telemetry is always off."""

import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from np_cli.data.samples import TensorSpec
from np_cli.errors import InputError, StepError
from np_cli.machine.devices import cpu_threads
from np_cli.models.onnx import ranking
from np_cli.models.onnx.files import read_graph
from np_cli.models.session import FAILED_RUN_FIX
from np_cli.quantize.graph.settings import FloatType

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import openvino as ov

FLOAT_TYPE_KEY = "np.float_type"  # in an ONNX graph's metadata
PRECISION_HINTS = {FloatType.FP32: "f32", FloatType.BF16: "bf16"}
# What a model.xml records, in its `rt_info`. OpenVINO itself reads only `runtime_options`.
_PRECISION_HINT, _RANKED = ["np", "INFERENCE_PRECISION_HINT"], ["np", "ranked_outputs"]
_ACTIVATION_GROUPS = ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"]


@cache
def _core() -> ov.Core:
    core = ov.Core()
    core.set_property({"ENABLE_MMAP": False})  # a trial's file is gone before its session runs
    return core


def has_bf16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def read_model(path: Path) -> ov.Model:
    """A model.xml, or an ONNX graph as it will stand in one."""
    is_onnx = path.suffix.lower() == ".onnx"
    try:
        model = _core().read_model(path)
    except RuntimeError as error:
        fix = "Choose another `target`." if is_onnx else f"Check the file, and that {path.stem}.bin lies beside it."
        raise InputError(f"OpenVINO cannot read the model: {_reason(error)}", fix, str(path)) from error
    if is_onnx:
        graph = read_graph(path)
        outputs = [str(value.name) for value in graph.graph.outputs]
        inputs = {value.name for value in graph.graph.inputs}
        for port in model.inputs:  # a tensor also gets the names of all that the reader merged into it
            port.tensor.set_names(port.names & inputs)
        for port, name in zip(model.outputs, outputs, strict=True):
            port.tensor.set_names({name})
        float_type = FloatType(graph.metadata_props.get(FLOAT_TYPE_KEY, FloatType.FP32))
        model.set_rt_info(PRECISION_HINTS[float_type], _PRECISION_HINT)
        model.set_rt_info("0", _ACTIVATION_GROUPS)  # or it would round the inputs of weight-only layers, unasked
        if ranked := ranking.ranked_outputs(path):
            model.set_rt_info(" ".join(str(outputs.index(name)) for name in sorted(ranked)), _RANKED)
    return model


def save_model(model: ov.Model, path: Path) -> None:
    ov.save_model(model, path, compress_to_fp16=False)


def compile_settings(model: ov.Model) -> dict[str, str]:
    """Those that it was evaluated with. Another tool's file has none, and runs as OpenVINO chooses."""
    is_recorded = model.has_rt_info(_PRECISION_HINT)
    return {_PRECISION_HINT[1]: model.get_rt_info(_PRECISION_HINT).astype(str)} if is_recorded else {}


def ranked_outputs(path: Path) -> set[str]:
    model = read_model(path)
    places = model.get_rt_info(_RANKED).astype(str).split() if model.has_rt_info(_RANKED) else ()
    return {_spec(model.outputs[int(place)]).name for place in places}


class IrSession:
    def __init__(self, model: ov.Model, where: str | None = None, *, is_traced: bool = False) -> None:
        self._where, self.threads = where, cpu_threads()
        self.inputs, self.outputs = tuple(map(_spec, model.inputs)), tuple(map(_spec, model.outputs))
        # Pinned threads would crowd onto the first cores with those of every other process.
        config = {"INFERENCE_NUM_THREADS": self.threads, "ENABLE_CPU_PINNING": False, "PERF_COUNT": is_traced}
        try:
            self.compiled = _core().compile_model(model, "CPU", config | compile_settings(model))
        except RuntimeError as error:
            problem = f"OpenVINO cannot load the model: {_reason(error)}"
            raise InputError(problem, "Choose another `target`.", where) from error
        self.request = self.compiled.create_infer_request()

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            found = self.request.infer([inputs[spec.name] for spec in self.inputs], share_inputs=True)
        except RuntimeError as error:
            shapes = ", ".join(f"{name} {list(np.shape(array))}" for name, array in inputs.items())
            raise StepError(f"The model failed on {shapes}: {_reason(error)}", FAILED_RUN_FIX, self._where) from error
        return {spec.name: found[index] for index, spec in enumerate(self.outputs)}


def _spec(port: ov.Output) -> TensorSpec:
    shape = port.partial_shape
    sizes = tuple(each.get_length() if each.is_static else None for each in shape) if shape.rank.is_static else None
    return TensorSpec(port.any_name if port.names else port.node.friendly_name, port.element_type.to_dtype(), sizes)


def _reason(error: Exception) -> str:
    """The runtime's message without the places in its own source."""
    return " ".join(re.sub(r"(Exception from|Check '.*?' failed at) \S+:\d+:", "", str(error)).split())
