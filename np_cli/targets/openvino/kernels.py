"""Which kernels OpenVINO really runs, once it has optimized a model in its own way."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from np_cli.data.samples import Tensors
from np_cli.models.session import OperatorTime
from np_cli.targets.openvino.session import IrSession, read_model

LINEAR, CONVOLUTION = "FullyConnected", "Convolution"
_OF_WEIGHTS = (LINEAR, CONVOLUTION, "Deconvolution", "MatMul")
_TRACED_RUNS = 4


@dataclass(frozen=True)
class RanKernel:
    operator: str
    float_type: str | None  # None if it computed on 8-bit integers
    milliseconds: float

    @property
    def is_matmul(self) -> bool:
        return self.operator in _OF_WEIGHTS


def traced_kernels(session: IrSession) -> list[RanKernel]:
    """Those of a traced session's runs so far, with their mean times."""
    kernels = []
    for node in session.compiled.get_runtime_model().get_ordered_ops():
        facts = {key: value.astype(str) for key, value in node.rt_info.items()}
        if facts["execTimeMcs"].isdecimal() and node.inputs():
            # Not `runtimePrecision`, which says i8 of a float kernel that reads INT8 weights.
            reads = node.input(0).get_element_type().get_type_name()
            computed_in = None if reads in ("u8", "i8") else reads
            kernels.append(RanKernel(facts["layerType"], computed_in, int(facts["execTimeMcs"]) / 1000))
    return kernels


def time_operators(path: Path, inputs: Tensors) -> tuple[OperatorTime, ...]:
    """The slowest first."""
    session = IrSession(read_model(path), str(path), is_traced=True)
    for _ in range(_TRACED_RUNS):
        session.run(inputs)
    calls, times = Counter[str](), dict[str, float]()
    for kernel in traced_kernels(session):
        name = kernel.operator + (f", {kernel.float_type or 'int8'}" if kernel.is_matmul else "")
        calls[name], times[name] = calls[name] + 1, times.get(name, 0) + kernel.milliseconds
    return tuple(OperatorTime(name, times[name], calls[name]) for name in sorted(times, key=lambda name: -times[name]))
