"""ONNX Runtime's backend. Each method imports what it needs, so that reading the table of targets stays quick."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from np_cli.models.session import OperatorTime, Placement, Session
from np_cli.models.source import ModelSource
from np_cli.progress import Progress
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.summaries.graph_quantize import DecoderExport
from np_cli.targets.graphs import Backend, DecoderBackend

if TYPE_CHECKING:
    import numpy as np
    import onnx_ir as ir

    from np_cli.data.samples import Tensors
    from np_cli.models.language import LocalModel
    from np_cli.optimize.graph import OptimizeResult
    from np_cli.quantize.graph.quantizer import Quantizer


class OnnxRuntime(Backend):
    name = "onnxruntime"
    suffix = ".onnx"

    def open(self, path: Path, device: str) -> Session:
        from np_cli.models.onnx.session import OnnxSession

        return OnnxSession(path, device)

    def placement(self, path: Path, inputs: "Tensors", device: str) -> Placement:
        from np_cli.models.onnx.placement import placement

        return placement(path, inputs, device)

    def time_operators(self, path: Path, inputs: "Tensors", device: str) -> tuple[OperatorTime, ...]:
        from np_cli.models.onnx.placement import time_operators

        return time_operators(path, inputs, device)

    def ranked_outputs(self, *paths: Path) -> set[str]:
        from np_cli.models.onnx.ranking import ranked_outputs

        return ranked_outputs(*paths)

    def open_quantizer(self, source: Path, settings: QuantizeSettings, device: str) -> "Quantizer[Any]":
        from np_cli.targets.onnxruntime.quantizer import OnnxQuantizer

        return OnnxQuantizer.open(source, settings, device)

    def separate_own_operators(self, model: "ir.Model") -> None:
        from np_cli.quantize.graph.onnx.prepare_fused import separate_fused_operators

        separate_fused_operators(model)

    def lacking_gpu_kernels(
        self, models: Sequence[ModelSource], settings: Sequence[object], is_decoder: bool
    ) -> str | None:
        from np_cli.targets.onnxruntime.gpu import has_int8_activations

        if is_decoder:
            return "a language model's attention in float32"
        return "INT8 activations" if has_int8_activations(models, settings) else None


class OnnxDecoders(DecoderBackend):
    def export(
        self, checkpoint: Path, folder: Path, trust_code: bool, progress: Progress
    ) -> tuple[DecoderExport, list[str]]:
        from np_cli.targets.onnxruntime.decoder.export import export_decoder

        return export_decoder(checkpoint, folder, trust_code=trust_code, progress=progress)

    def adopt(self, graph: Path, folder: Path) -> None:
        from np_cli.targets.onnxruntime.decoder.folder import adopt

        adopt(graph, folder)

    def keep_integers(self, graph: "ir.Model", checkpoint: Path, trust_code: bool) -> list[str]:
        from np_cli.targets.onnxruntime.decoder.weights import keep_integers

        return keep_integers(graph, checkpoint, trust_code=trust_code)

    def optimize(
        self,
        source: Path,
        folder: Path,
        handlers: Collection[str],
        windows: "np.ndarray | None",
        device: str,
        progress: Progress,
    ) -> "OptimizeResult":
        from np_cli.targets.onnxruntime.decoder.optimize import optimize_decoder

        return optimize_decoder(source, folder, handlers, windows, device, progress)

    def open_quantizer(self, source: Path, settings: QuantizeSettings, device: str) -> "Quantizer[Any]":
        from np_cli.targets.onnxruntime.decoder.quantizer import DecoderQuantizer

        return DecoderQuantizer.open(source, settings, device)

    def open(self, folder: Path, device: str, batch_size: int) -> "LocalModel":
        from np_cli.targets.onnxruntime.decoder.session import OnnxDecoder

        return OnnxDecoder(folder, device, batch_size)
