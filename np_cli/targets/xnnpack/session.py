"""A .pte file, loaded in ExecuTorch's own runtime."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from np_cli.data.card import Port
from np_cli.data.samples import TensorSpec
from np_cli.errors import InputError, StepError, first_line
from np_cli.machine.devices import cpu_threads
from np_cli.models.session import FAILED_RUN_FIX

with warnings.catch_warnings(action="ignore"):  # it calls itself experimental
    from executorch.extension.pybindings import portable_lib as runtime

FORWARD = "forward"
SIGNATURE = "np_signature"  # a method that returns JSON, since the format keeps no names for inputs and outputs
_SIGNATURE_VERSION = 1
_DTYPES = {
    0: "uint8",
    1: "int8",
    2: "int16",
    3: "int32",
    4: "int64",
    5: "float16",
    6: "float32",
    7: "float64",
    11: "bool",
}


def signature_text(inputs: Sequence[Port], outputs: Sequence[Port], ranked: Sequence[str]) -> str:
    ports = {"inputs": list(map(asdict, inputs)), "outputs": list(map(asdict, outputs))}
    return json.dumps({"version": _SIGNATURE_VERSION, **ports, **({"ranked": ranked} if ranked else {})})


class PteSession:
    """A file that np did not write has inputs `input_0`, `input_1` and so on, at their largest sizes."""

    def __init__(self, source: Path | bytes) -> None:
        self._where = None if isinstance(source, bytes) else str(source)
        self.threads = _start_threads()
        self._content = source if isinstance(source, bytes) else source.read_bytes()  # the runtime points into it
        try:
            self._program = runtime._load_program_from_buffer(
                self._content, program_verification=runtime.Verification.InternalConsistency
            )
            self._method = self._program.load_method(FORWARD)
            meta = self._method.method_meta()
            inputs = [meta.input_tensor_meta(index) for index in range(meta.num_inputs())]
            outputs = [meta.output_tensor_meta(index) for index in range(meta.num_outputs())]
        except RuntimeError as error:
            fix = f"Give a whole .pte file for XNNPACK or the CPU, whose method `{FORWARD}` takes and gives tensors."
            raise InputError(f"ExecuTorch cannot load the model: {first_line(error)}", fix, self._where) from error
        self._signature = self._read_signature()
        self.inputs, self.outputs = self._specs("input", inputs), self._specs("output", outputs)
        self.largest_shapes = {spec.name: tuple(each.sizes()) for spec, each in zip(self.inputs, inputs, strict=True)}

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name, largest in self.largest_shapes.items():
            shape = np.shape(inputs[name])
            if len(shape) != len(largest) or np.greater(shape, largest).any():
                problem = f"'{name}' is {list(shape)}, and the .pte has planned its memory for at most {list(largest)}."
                raise InputError(problem, "Use smaller batches or inputs, or build it for these.", self._where)
        tensors = [torch.from_numpy(np.require(inputs[spec.name], spec.dtype, ("C", "W"))) for spec in self.inputs]
        try:
            results = self._method(tensors)
        except RuntimeError as error:
            shapes = ", ".join(f"{name} {list(np.shape(array))}" for name, array in inputs.items())
            raise StepError(
                f"The model failed on {shapes}: {first_line(error)}", FAILED_RUN_FIX, self._where
            ) from error
        return {spec.name: result.numpy() for spec, result in zip(self.outputs, results, strict=True)}

    def ranked_outputs(self) -> set[str]:
        return set(self._signature.get("ranked", ()))

    def _read_signature(self) -> dict[str, Any]:
        if SIGNATURE not in map(self._program.get_method_name, range(self._program.num_methods())):
            return {}
        stored = json.loads(self._program.load_method(SIGNATURE)([])[0])
        if stored["version"] > _SIGNATURE_VERSION:
            raise InputError("A newer np wrote this file.", "Upgrade np.", self._where)
        return stored

    def _specs(self, side: str, tensors: Sequence[Any]) -> tuple[TensorSpec, ...]:
        if ports := self._signature.get(f"{side}s"):
            return tuple(TensorSpec(port["name"], np.dtype(port["dtype"]), tuple(port["shape"])) for port in ports)
        return tuple(
            TensorSpec(f"{side}_{index}", np.dtype(_DTYPES.get(each.dtype(), object)), tuple(each.sizes()))
            for index, each in enumerate(tensors)
        )


@cache
def _start_threads() -> int:
    """Once, before any model is loaded: each keeps a pointer to the pool."""
    runtime._unsafe_reset_threadpool(cpu_threads())
    return runtime._threadpool_get_thread_count()
