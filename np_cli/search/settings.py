"""The search's settings. Nothing heavy is imported."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from np_cli.measure.harness.files import LmTask
from np_cli.quantize.llm.settings import Algorithm
from np_cli.search.export_formats import held_modes
from np_cli.search.roofline.settings import RooflineSettings

DEFAULT_WINDOWS = 64
ADAPTIVE_EVALUATIONS = 20  # the most, unless `max_configs` is set


@dataclass(frozen=True)
class Engine:
    """What evaluates the candidates: transformers, or the runtime of a target."""

    name: str
    # The module, loaded late, with `select_devices`, `engine_arguments` and `start_emulator`.
    backend: str | None = None
    spare_positions: int = 0  # how many of the model's positions it needs for itself


TORCH = Engine("torch")


@dataclass(frozen=True)
class EngineOptions:
    devices: tuple[str, ...]  # one for each tensor-parallel rank
    max_length: int
    memory_utilization: float | None = None  # the share of a GPU's memory; not used on a CPU
    trust_code: bool = False
    arguments: tuple[str, ...] = ()  # the user's flags for it
    frees_devices: bool = False  # when it stops, so that another engine can start


class Walk(StrEnum):
    ADAPTIVE = "adaptive"
    ADJACENT = "adjacent"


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
    walk: Walk = Walk.ADAPTIVE
    refine: bool = False
    algorithm: Algorithm | None = None  # by default GPTQ, if there is text to calibrate on
    gpu_memory_utilization: float | None = None  # if it was stated
    engine_arguments: tuple[str, ...] = ()
    measure_speed: bool | None = None  # by default, if the GPU at hand is the one that is searched for
    export_best_model: bool = False
    file2file_quantization: bool = False

    @property
    def wants_gptq(self) -> bool:
        return self.algorithm is not Algorithm.RTN and not self.file2file_quantization

    @property
    def needs_calibration(self) -> bool:
        usable, _ = self.narrowed()
        has_static_scales = usable.kv_cache_quant or any(mode.calibrates for mode in usable.modes)
        return self.refine or self.wants_gptq or has_static_scales

    def most_evaluations(self, candidates: int) -> int:
        """Of mixes of whole partitions."""
        is_adaptive = self.walk is Walk.ADAPTIVE and not self.exhaustive
        return min(candidates, self.max_configs or (ADAPTIVE_EVALUATIONS if is_adaptive else candidates))

    def narrowed(self, *, has_calibration: bool = True) -> tuple[RooflineSettings, list[str]]:
        """The Roofline's settings without the modes that this search cannot use, and a warning that names them."""
        modes, kv_cache_quant, warnings = self.roofline.modes, self.roofline.kv_cache_quant, []
        format = self.roofline.export_format
        if unheld := [mode for mode in modes if format and mode not in held_modes(format)]:
            warnings.append(_removed(unheld, f"{format} cannot hold them"))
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
