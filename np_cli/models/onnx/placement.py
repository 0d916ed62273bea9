"""Which kernels ONNX Runtime really runs, and where, once it has optimized a graph in its own way."""

import json
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from np_cli.machine.devices import CPU
from np_cli.models.onnx.session import CPU_PROVIDER, OnnxSession
from np_cli.models.session import OperatorTime, Placement

_SUFFIX = "_kernel_time"
_SHAPE_TYPES = {"int64", "int32", "bool"}
_CONTROL_FLOW = ("If", "Loop", "Scan")  # whose times hold those of the kernels inside them
_MOST_TRACED_RUNS = 6
_TRACING_SECONDS = 0.5


@dataclass(frozen=True)
class TracedKernel:
    name: str
    operator: str  # without its domain, such as QLinearConv or MatMulNBits
    provider: str
    input_types: tuple[str, ...]  # such as float or uint8; a weight that the kernel has packed may be absent
    output_types: tuple[str, ...]
    microseconds: int


def trace_kernels(path: Path, inputs: Mapping[str, np.ndarray], device: str = CPU) -> list[TracedKernel]:
    """The kernels of one run, in order. One inside a loop appears once for each turn."""
    return _trace(path, inputs, device, 1)[0]


def time_operators(
    path: Path, inputs: Mapping[str, np.ndarray], device: str = CPU, part: str = ""
) -> tuple[OperatorTime, ...]:
    """Medians over a few warm runs, the slowest first. On a GPU there are none: the trace would time only launches."""
    if device != CPU:
        return ()
    cold, *warm = _trace(path, inputs, device, _MOST_TRACED_RUNS)
    runs = warm or [cold]
    totals = [Counter[str]() for _ in runs]
    for total, kernels in zip(totals, runs, strict=True):
        for kernel in kernels:
            total[kernel.operator] += kernel.microseconds
    times = (
        OperatorTime(operator, statistics.median(total[operator] for total in totals) / 1000, calls, part)
        for operator, calls in Counter(kernel.operator for kernel in runs[0]).items()
        if operator not in _CONTROL_FLOW
    )
    return tuple(sorted(times, key=lambda each: -each.milliseconds))


def _trace(path: Path, inputs: Mapping[str, np.ndarray], device: str, most_runs: int) -> list[list[TracedKernel]]:
    """Each run's kernels. A slow model runs only twice."""
    with tempfile.TemporaryDirectory() as folder:
        session = OnnxSession(path, device, trace_in=Path(folder))
        deadline = time.perf_counter() + _TRACING_SECONDS
        try:
            for done in range(most_runs):
                if done < 2 or time.perf_counter() < deadline:
                    session.run(inputs)
        finally:
            trace = session.end_trace()
        events = json.loads(trace.read_bytes())
    runs: list[list[TracedKernel]] = [[]]
    for event in events:  # each is written as it ends
        if event["cat"] == "Node" and event["name"].endswith(_SUFFIX):
            runs[-1].append(_kernel(event))
        elif event["name"] == "model_run":
            runs.append([])
    return runs[:-1] or runs  # the runtime stops recording at a million events


def _kernel(event: Mapping[str, Any]) -> TracedKernel:
    return TracedKernel(
        name=event["name"].removesuffix(_SUFFIX),
        operator=event["args"]["op_name"],
        provider=event["args"]["provider"],
        input_types=tuple(dtype for tensor in event["args"]["input_type_shape"] for dtype in tensor),
        output_types=tuple(dtype for tensor in event["args"]["output_type_shape"] for dtype in tensor),
        microseconds=event["dur"],
    )


def placement(path: Path, inputs: Mapping[str, np.ndarray], device: str) -> Placement:
    """Where a model that is asked to run on `device` does its work."""
    return Placement(CPU) if device == CPU else summarize_placement(trace_kernels(path, inputs, device), device)


def summarize_placement(kernels: Sequence[TracedKernel], device: str) -> Placement:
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
