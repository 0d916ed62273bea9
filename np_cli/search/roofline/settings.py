"""The Roofline's settings. Nothing heavy is imported."""

from dataclasses import dataclass, fields, replace

from np_cli.search.hardware import Hardware
from np_cli.search.kernels import ExportFormat, KernelTable, Server, minor_version
from np_cli.search.modes import Mode
from np_cli.summaries.roofline import Serving


@dataclass(frozen=True)
class RooflineSettings:
    hardware: Hardware
    modes: tuple[Mode, ...]  # from `allowed_modes`
    kernels: KernelTable
    tensor_parallel_size: int = 1
    isl: int = 8192  # a request's input tokens
    osl: int = 1024  # and its output tokens
    batch: int = 128  # the most requests that are served at once
    kv_cache_quant: bool = False
    gpu_memory_utilization: float = 0.9
    separate_mlps: bool = False
    exclude: tuple[str, ...] = ()
    export_format: ExportFormat | None = None  # `candidates.with_format` chooses it for a model
    vllm_version: str | None = None  # such as 0.33; by default the newest in the table

    @property
    def server(self) -> Server:
        version = minor_version(self.vllm_version) if self.vllm_version else self.kernels.newest
        return Server(self.kernels, version, self.hardware.architecture, self.export_format or ExportFormat.QUARK)

    def serving(self) -> Serving:
        stated = Serving(**{each.name: getattr(self, each.name) for each in fields(Serving)})
        return replace(stated, vllm_version=f"0.{self.server.version}")
