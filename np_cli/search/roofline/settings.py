"""The Roofline's settings. Nothing heavy is imported."""

from dataclasses import dataclass

from np_cli.search.hardware import Hardware
from np_cli.search.modes import Mode


@dataclass(frozen=True)
class RooflineSettings:
    hardware: Hardware
    modes: tuple[Mode, ...]  # from `allowed_modes`
    tensor_parallel_size: int = 1
    isl: int = 8192  # a request's input tokens
    osl: int = 1024  # and its output tokens
    batch: int = 128  # the requests that are served at once
    kv_cache_quant: bool = False
    gpu_memory_utilization: float = 0.9
