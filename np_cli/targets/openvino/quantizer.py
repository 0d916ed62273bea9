"""The quantizer of an ONNX graph, for OpenVINO. Its result is standard ONNX, which becomes model.xml unchanged."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import onnx_ir as ir

from np_cli.data.samples import Samples
from np_cli.errors import SettingError
from np_cli.formats.format import Granularity
from np_cli.formats.precision import Precision
from np_cli.machine.devices import CPU
from np_cli.measure.ruin import Findings
from np_cli.models.fidelity import Fidelity
from np_cli.models.onnx.blocks import temporary_file
from np_cli.models.onnx.layers import OnnxLayer
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.operators import Operator
from np_cli.models.session import Runnable
from np_cli.progress import Progress, silent
from np_cli.quantize.graph.check import CHECKED_SAMPLES
from np_cli.quantize.graph.kernels import Assignment
from np_cli.quantize.graph.onnx.quantizer import GraphQuantizer
from np_cli.quantize.graph.onnx_check import compare_outputs
from np_cli.quantize.graph.precision import dynamic, possible_precisions
from np_cli.quantize.graph.quantizer import Lowered, Mix
from np_cli.quantize.graph.settings import FloatType, QuantizeSettings
from np_cli.quantize.graph.trials import OutputError, best_seconds
from np_cli.summaries.graph_quantize import FloatChoice, Kernel, OutputCheck
from np_cli.targets.openvino.kernels import traced_kernels
from np_cli.targets.openvino.lower import OpenVinoLowering
from np_cli.targets.openvino.session import FLOAT_TYPE_KEY, IrSession, has_bf16, read_model

# BF16 must save this share of the time, and either cost no more decibels than these or leave an SNR above those.
_LEAST_SAVING, _MOST_LOSS_DB, _AMPLE_DB = 0.03, 1.0, 35.0
_TIMING_ROUNDS = 9
_COMPARED_SAMPLES, _MISCOMPUTED_DB = 4, 9.0


@dataclass(frozen=True)
class OpenVinoQuantizer(GraphQuantizer):
    floats: FloatChoice = field(default=FloatChoice(FloatType.FP32, "this processor has no BF16"), kw_only=True)

    @classmethod
    def open(cls, source: Path, settings: QuantizeSettings, device: str = CPU) -> Self:
        if settings.float_type is FloatType.BF16 and not has_bf16():
            problem = "This processor has no BF16, so np could not measure what would run."
            raise SettingError(problem, "Remove it, or run on a processor that has.", key=("float_type",))
        opened = super().open(source, settings, device)
        return opened._in(settings.float_type, "`float_type` says so") if settings.float_type else opened

    def kernel_for(self, layer: OnnxLayer, precision: Precision) -> Assignment:
        if layer.operator is Operator.RECURRENT and any(
            each and each.activations for each in possible_precisions(self.settings)
        ):
            return Assignment(Kernel.FLOAT, reason="beside INT8 activations, OpenVINO loads it only with float weights")
        found = super().kernel_for(layer, precision)
        if found.kernel is not Kernel.DYNAMIC_MATMUL:
            return found
        return Assignment(Kernel.PER_TOKEN_MATMUL, dynamic(precision, Granularity.TOKEN), found.reason)

    def calibrated(self, mixes: Sequence[Mix], samples: Samples, progress: Progress) -> Self:
        """The float type is chosen here, so that any search that follows judges what will run."""
        ready = super().calibrated(mixes, samples, progress)
        if self.settings.float_type or not has_bf16():
            return ready
        if samples.is_random:
            return ready._in(FloatType.FP32, "there are no samples to try BF16 on")
        progress("Trying BF16", 0, 0)
        return ready._in(*ready._better_float_type(mixes[0], samples.take(CHECKED_SAMPLES)))

    def open_graph(self, model: ir.Model) -> IrSession:
        with temporary_file(model) as path:
            return IrSession(read_model(path))

    def build(self, mix: Mix, part: ir.Model | None = None, progress: Progress = silent) -> ir.Model:
        model = OpenVinoLowering(part or self.model, self.assign(mix), self.calibration, self.settings).lowered(
            progress
        )
        model.metadata_props[FLOAT_TYPE_KEY] = str(self.floats.name)
        return model

    def lower(self, mix: Mix, destination: Path, samples: Samples, progress: Progress) -> Lowered:
        lowered = super().lower(mix, destination, samples, progress)
        return replace(lowered, complete=lambda summary: replace(lowered.complete(summary), float_type=self.floats))

    def check(self, result: Path, samples: Samples, progress: Progress) -> tuple[OutputCheck, Findings]:
        session = IrSession(read_model(result), is_traced=True)
        check, findings = compare_outputs(self.source, lambda _: session, samples.take(CHECKED_SAMPLES), CPU, progress)
        findings += Findings(warnings=self._miscomputed(result, session, samples.take(_COMPARED_SAMPLES)))
        ran = [kernel for kernel in traced_kernels(session) if kernel.is_matmul]
        in_integers = Counter(kernel.operator for kernel in ran if not kernel.float_type)
        in_float = Counter(f"{kernel.operator}, {kernel.float_type}" for kernel in ran if kernel.float_type)
        return replace(check, device=CPU, integer_kernels=dict(in_integers), float_kernels=dict(in_float)), findings

    def integer_layers(self, matmuls: int, convolutions: int, check: OutputCheck) -> Sequence[tuple[str, int, int]]:
        ran = sum((check.integer_kernels or {}).values())  # a linear layer may run as either kind
        return [("linear layers and convolutions", matmuls + convolutions, ran)]

    def _in(self, float_type: FloatType, reason: str) -> Self:
        return replace(self, floats=FloatChoice(float_type, reason))

    def _miscomputed(self, result: Path, session: Runnable, samples: Samples) -> list[str]:
        """OpenVINO rewrites Q/DQ pairs freely, so it is held to what they give as they are written."""
        written, ran = self._snrs([OnnxSession(result, optimize=False), session], samples)
        if ran >= min(written - _MISCOMPUTED_DB, _AMPLE_DB):
            return []
        return [
            f"OpenVINO runs this model at {ran:.1f} dB, though its integers give {written:.1f}. Try another `target`."
        ]

    def _snrs(self, sessions: Sequence[Runnable], samples: Samples) -> list[float]:
        source, fidelities = self.open_source(), [Fidelity() for _ in sessions]
        for batch in samples.batches():
            expected = batch.judged(source.run(batch.inputs))
            for session, fidelity in zip(sessions, fidelities, strict=True):
                fidelity.update(expected, batch.judged(session.run(batch.inputs)), batch)
        return [OutputError.of(each).snr for each in fidelities]

    def _better_float_type(self, mix: Mix, samples: Samples) -> tuple[FloatType, str]:
        built, inputs, sessions = self.build(mix), next(samples.batches()).inputs, []
        for float_type in FloatType:
            built.metadata_props[FLOAT_TYPE_KEY] = str(float_type)
            sessions.append(self.open_graph(built))
        before, after = best_seconds([partial(each.run, inputs) for each in sessions], _TIMING_ROUNDS)
        return choose_float_type(after / before, *self._snrs(sessions, samples))


def choose_float_type(time_share: float, fp32_snr: float, bf16_snr: float) -> tuple[FloatType, str]:
    is_better = time_share < 1 - _LEAST_SAVING and bf16_snr >= min(fp32_snr - _MOST_LOSS_DB, _AMPLE_DB)
    measured = f"BF16 took {time_share:.0%} of FP32's time, at {bf16_snr:.1f} dB against {fp32_snr:.1f}"
    return FloatType.BF16 if is_better else FloatType.FP32, measured
