"""XNNPACK's backend. Each method imports what it needs: ExecuTorch and PyTorch are slow to load."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from np_cli.models.session import Session
from np_cli.models.source import ModelSource
from np_cli.progress import Progress
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.summaries.graph_quantize import LoweringSummary
from np_cli.targets.graphs import Backend, ProgramBackend

if TYPE_CHECKING:
    from np_cli.quantize.graph.quantizer import Quantizer

PTE_FILE = "model.pte"


class ExecuTorch(Backend):
    name = "executorch"
    suffix = ".pte"
    needs_torch = True

    def open(self, path: Path, device: str) -> Session:
        from np_cli.targets.xnnpack.session import PteSession

        return PteSession(path)

    def ranked_outputs(self, *paths: Path) -> set[str]:
        from np_cli.targets.xnnpack.session import PteSession

        return {name for path in paths for name in PteSession(path).ranked_outputs()}

    def open_quantizer(self, source: Path, settings: QuantizeSettings, device: str) -> "Quantizer[Any]":
        from np_cli.targets.xnnpack.quantizer import ProgramQuantizer

        return ProgramQuantizer.open(source.parent, settings)


class XnnpackPrograms(ProgramBackend):
    def capture(
        self,
        model: ModelSource,
        folder: Path,
        handlers: Collection[str],
        batch_size: int,
        trust_code: bool,
        progress: Progress,
    ) -> None:
        from np_cli.targets.xnnpack.capture import capture_model

        capture_model(model, folder, handlers, batch_size, trust_code=trust_code, progress=progress)

    def lower_float(self, folder: Path, destination: Path, progress: Progress) -> LoweringSummary:
        from np_cli.targets.xnnpack.pte import lower_float

        return lower_float(folder, destination, progress)
