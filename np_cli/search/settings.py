"""The search's settings. Nothing heavy is imported."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from np_cli.measure.harness.files import LmTask
from np_cli.search.export_formats import ExportFormat, held_modes
from np_cli.search.roofline.settings import RooflineSettings

DEFAULT_WINDOWS = 64


@dataclass(frozen=True)
class Engine:
    """What evaluates the candidates: transformers, or the runtime of a target."""

    name: str
    # The module, loaded late, with `select_devices` and `start_emulator`. Only these use several GPUs.
    backend: str | None = None
    spare_positions: int = 0  # how many of the model's positions it needs for itself


TORCH = Engine("torch")


@dataclass(frozen=True)
class EngineOptions:
    devices: tuple[str, ...]  # one for each tensor-parallel rank
    max_length: int
    memory_utilization: float | None = None  # the share of a GPU's memory; not used on a CPU
    trust_code: bool = False


class TextMetric(StrEnum):
    PPL = "ppl"
    KLD = "kld"


@dataclass(frozen=True)
class SearchSettings:
    roofline: RooflineSettings
    engine: Engine
    metric: TextMetric | LmTask
    limit: int | None = None  # questions or windows; by default all questions, or DEFAULT_WINDOWS
    sequence_length: int = 512  # of a window
    calibration_windows: int = 16
    max_drop: float = 0.02
    max_configs: int | None = None
    exhaustive: bool = False
    refine: bool = False
    gpu_memory_utilization: float | None = None  # of the engine; by default vLLM's own
    export_best_model: bool = False
    file2file_quantization: bool = False
    export_format: ExportFormat = ExportFormat.QUARK

    @property
    def needs_calibration(self) -> bool:
        usable, _ = self.narrowed()
        return self.refine or usable.kv_cache_quant or any(mode.calibrates for mode in usable.modes)

    def narrowed(self, *, has_calibration: bool = True) -> tuple[RooflineSettings, list[str]]:
        """The Roofline's settings without the modes that this search cannot use, and a warning that names them."""
        modes, kv_cache_quant, warnings = self.roofline.modes, self.roofline.kv_cache_quant, []
        if unheld := [mode for mode in modes if mode not in held_modes(self.export_format)]:
            warnings.append(_removed(unheld, f"{self.export_format} cannot hold them"))
            modes = tuple(mode for mode in modes if mode not in unheld)
        calibrating = [str(mode) for mode in modes if mode.calibrates] + (["kv_cache=fp8"] if kv_cache_quant else [])
        if calibrating and (self.file2file_quantization or not has_calibration):
            why = "there is no text to calibrate on"
            if self.file2file_quantization:
                why = "file-to-file quantization has none"
            warnings.append(_removed(calibrating, f"they need calibration, and {why}"))
            modes, kv_cache_quant = tuple(mode for mode in modes if not mode.calibrates), False
        return replace(self.roofline, modes=modes, kv_cache_quant=kv_cache_quant), warnings


def _removed(modes: Sequence[str], reason: str) -> str:
    return f"Candidates with {' or '.join(modes)} are removed: {reason}."
