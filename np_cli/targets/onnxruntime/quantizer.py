"""The quantizer of an ONNX graph, for ONNX Runtime."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import onnx_ir as ir

from np_cli.data.samples import Samples
from np_cli.machine.devices import CPU
from np_cli.measure.ruin import Findings
from np_cli.models.onnx.blocks import open_session
from np_cli.models.session import Session
from np_cli.optimize.rewrite.rules import RewriteRule
from np_cli.progress import Progress, silent
from np_cli.quantize.graph.onnx.quantizer import GraphQuantizer
from np_cli.quantize.graph.onnx_check import CONVOLUTION_KERNELS, MATMUL_KERNELS, check_onnx, kernels_run
from np_cli.quantize.graph.quantizer import Mix
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.summaries.graph_quantize import OutputCheck
from np_cli.targets.onnxruntime.attention import ATTENTION_RULES
from np_cli.targets.onnxruntime.integers import quantized_modules
from np_cli.targets.onnxruntime.lower import OrtLowering


@dataclass(frozen=True)
class OnnxQuantizer(GraphQuantizer):
    @classmethod
    def open(cls, source: Path, settings: QuantizeSettings, device: str = CPU) -> Self:
        opened = super().open(source, settings, device)
        return replace(opened, kept=quantized_modules(opened.model))

    @staticmethod
    def attention_rules(settings: QuantizeSettings) -> Sequence[RewriteRule]:
        return ATTENTION_RULES if settings.techniques.fused_attention and not settings.portable else ()

    @property
    def is_portable(self) -> bool:
        return self.settings.portable

    def open_graph(self, model: ir.Model) -> Session:
        return open_session(model, self.device)

    def build(self, mix: Mix, part: ir.Model | None = None, progress: Progress = silent) -> ir.Model:
        return OrtLowering(part or self.model, self.assign(mix), self.calibration, self.settings).lowered(progress)

    def check(self, result: Path, samples: Samples, progress: Progress) -> tuple[OutputCheck, Findings]:
        return check_onnx(self.source, result, samples, self.device, progress)

    def integer_layers(self, matmuls: int, convolutions: int, check: OutputCheck) -> Sequence[tuple[str, int, int]]:
        kinds = ("linear layers", matmuls, MATMUL_KERNELS), ("convolutions", convolutions, CONVOLUTION_KERNELS)
        return [(kind, count, ran) for kind, count, names in kinds if (ran := kernels_run(check, names)) is not None]
