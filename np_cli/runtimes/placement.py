"""Which kernels ONNX Runtime really runs, and where, once it has optimized a graph in its own way."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from np_cli.runtimes.devices import CPU
from np_cli.runtimes.onnx_session import CPU_PROVIDER, OnnxSession

_SUFFIX = "_kernel_time"
_SHAPE_TYPES = {"int64", "int32", "bool"}


@dataclass(frozen=True)
class Kernel:
    name: str
    operator: str  # without its domain, such as QLinearConv or MatMulNBits
    provider: str
    input_types: tuple[str, ...]  # such as float or uint8; a weight that the kernel has packed may be absent
    output_types: tuple[str, ...]
    microseconds: int


@dataclass(frozen=True)
class Placement:
    device: str  # cpu, cuda:N, or cuda:N+cpu when some of the work fell back
    cpu_operators: tuple[str, ...] = ()  # those that fell back


def trace_kernels(path: Path, inputs: Mapping[str, np.ndarray], device: str = CPU) -> list[Kernel]:
    """The kernels of one run, in order. One inside a loop appears once for each turn."""
    with tempfile.TemporaryDirectory() as folder:
        session = OnnxSession(path, device, trace_in=Path(folder))
        try:
            session.run(inputs)
        finally:
            trace = session.end_trace()
        events = json.loads(trace.read_bytes())
    return [
        Kernel(
            name=event["name"].removesuffix(_SUFFIX),
            operator=event["args"]["op_name"],
            provider=event["args"]["provider"],
            input_types=tuple(dtype for tensor in event["args"]["input_type_shape"] for dtype in tensor),
            output_types=tuple(dtype for tensor in event["args"]["output_type_shape"] for dtype in tensor),
            microseconds=event["dur"],
        )
        for event in events
        if event["cat"] == "Node" and event["name"].endswith(_SUFFIX)
    ]


def placement(path: Path, inputs: Mapping[str, np.ndarray], device: str) -> Placement:
    """Where a model that is asked to run on `device` does its work."""
    return Placement(CPU) if device == CPU else summarize_placement(trace_kernels(path, inputs, device), device)


def summarize_placement(kernels: Sequence[Kernel], device: str) -> Placement:
    """Copies between devices are not work, and nor is the arithmetic on shapes that always stays on the CPU."""
    work = [
        kernel
        for kernel in kernels
        if not kernel.operator.startswith("Memcpy") and not {*kernel.input_types, *kernel.output_types} <= _SHAPE_TYPES
    ]
    fell_back = tuple(sorted({kernel.operator for kernel in work if kernel.provider == CPU_PROVIDER}))
    if all(kernel.provider == CPU_PROVIDER for kernel in work):
        return Placement(CPU, fell_back)
    return Placement(f"{device}+{CPU}" if fell_back else device, fell_back)
