"""What a target that takes graph steps declares. Nothing heavy is imported: a backend loads its libraries late."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from np_cli.data.card import MODEL_FILE
from np_cli.models.session import Runtime
from np_cli.models.source import ModelSource
from np_cli.progress import Progress
from np_cli.quantize.graph.settings import KernelSupport, QuantizeSettings
from np_cli.summaries.graph_quantize import DecoderExport, LoweringSummary

if TYPE_CHECKING:
    import numpy as np
    import onnx_ir as ir

    from np_cli.models.language import LocalModel
    from np_cli.optimize.graph import OptimizeResult
    from np_cli.quantize.graph.quantizer import Quantizer

PROGRAM_FILE = "model.pt2"


class Backend(Runtime):
    """Lowers a model, besides running it and listing its kernels."""

    @abstractmethod
    def open_quantizer(self, source: Path, settings: QuantizeSettings, device: str) -> "Quantizer[Any]":
        """`source` is an ONNX file, or the program that `ProgramBackend.capture` wrote."""

    def separate_own_operators(self, model: "ir.Model") -> None:
        """Writes out any of the runtime's own operators that hide a layer among other work."""

    def lacking_gpu_kernels(
        self, models: Sequence[ModelSource], settings: Sequence[object], is_decoder: bool
    ) -> str | None:
        """What would fall back from a GPU, in these models or in what steps with these settings make of them."""
        return None


class ProgramBackend(ABC):
    """For a target that lowers a PyTorch program, and never sees ONNX."""

    @abstractmethod
    def capture(
        self,
        model: ModelSource,
        folder: Path,
        handlers: Collection[str],
        batch_size: int,
        trust_code: bool,
        progress: Progress,
    ) -> None:
        """Writes PROGRAM_FILE, with the model's card and tokenizer."""

    @abstractmethod
    def lower_float(self, folder: Path, destination: Path, progress: Progress) -> LoweringSummary: ...


class Converter(ABC):
    """For a target whose steps act on ONNX, and whose runtime has files of its own."""

    @abstractmethod
    def convert(self, graph: Path, destination: Path) -> None:
        """Changes no number. Raises InputError for a graph that the runtime cannot take."""


class DecoderBackend(ABC):
    """For a target that runs a language model as a graph with a KV cache. Each model is a folder."""

    @abstractmethod
    def export(
        self, checkpoint: Path, folder: Path, trust_code: bool, progress: Progress
    ) -> tuple[DecoderExport, list[str]]:
        """The summary, and any warnings."""

    @abstractmethod
    def adopt(self, graph: Path, folder: Path) -> None:
        """Takes in a graph that np exported before."""

    @abstractmethod
    def keep_integers(self, graph: "ir.Model", checkpoint: Path, trust_code: bool) -> list[str]:
        """Puts a checkpoint's integers into a graph that was exported from it, and names the modules that got them."""

    @abstractmethod
    def optimize(
        self,
        source: Path,
        folder: Path,
        handlers: Collection[str],
        windows: "np.ndarray | None",
        device: str,
        progress: Progress,
    ) -> "OptimizeResult": ...

    @abstractmethod
    def open_quantizer(self, source: Path, settings: QuantizeSettings, device: str) -> "Quantizer[Any]": ...

    @abstractmethod
    def open(self, folder: Path, device: str, batch_size: int) -> "LocalModel": ...


@dataclass(frozen=True)
class GraphSupport:
    file: str  # of a model of one graph
    runtime: Backend
    kernels: KernelSupport
    handlers: tuple[str, ...]  # those that can reach it
    default_handlers: tuple[str, ...]
    programs: ProgramBackend | None = None
    converter: Converter | None = None
    decoders: DecoderBackend | None = None  # without one, it takes no language model
    runs_on_gpus: bool = False

    @property
    def step_file(self) -> str:
        """What a step writes."""
        return MODEL_FILE if self.converter else self.file
