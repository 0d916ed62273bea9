"""What a target that takes graph steps declares. Nothing heavy is imported."""

from dataclasses import dataclass

from np_cli.models.session import Runtime
from np_cli.quantize.graph.settings import KernelSupport


@dataclass(frozen=True)
class GraphSupport:
    file: str  # of a model of one graph
    runtime: Runtime
    kernels: KernelSupport
    handlers: tuple[str, ...]  # those that can reach it
    default_handlers: tuple[str, ...]
    lowers_programs: bool = False  # it takes a PyTorch program, and never sees ONNX
    runs_on_gpus: bool = False
