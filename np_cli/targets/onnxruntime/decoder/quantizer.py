"""The quantizer of a decoder graph: a tied head and embedding stay one tensor, and routers stay in float."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from np_cli.data.card import copy_companions
from np_cli.data.samples import Samples
from np_cli.errors import SettingError
from np_cli.formats.format import Format, Granularity
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import ActivationMode, RangeMethod
from np_cli.machine.devices import CPU
from np_cli.measure.ruin import Findings
from np_cli.models.decoder import TokenSamples
from np_cli.models.onnx.blocks import fits_in_memory
from np_cli.models.onnx.files import save_graph
from np_cli.models.onnx.layers import ALREADY_QUANTIZED, OnnxLayer, find_layers
from np_cli.models.onnx.splice import Splicer
from np_cli.models.operators import Operator
from np_cli.models.quality import RUINED_ABOVE_KLD
from np_cli.progress import Progress, silent
from np_cli.quantize.graph.decide import Decision, describe_rule
from np_cli.quantize.graph.kernels import PER_TENSOR_MATMULS, Assignment, Assignments
from np_cli.quantize.graph.observe import input_taps, observing
from np_cli.quantize.graph.precision import dynamic
from np_cli.quantize.graph.quantizer import Lowered, Mix
from np_cli.quantize.graph.settings import Override, QuantizeSettings
from np_cli.quantize.settings import ActivationSettings
from np_cli.summaries.graph_quantize import Kernel, LogitsCheck, QuantizeSummary
from np_cli.targets.onnxruntime.decoder.check import TextOrigin, check_quantized, written_text
from np_cli.targets.onnxruntime.decoder.diagnosis import likely_cause
from np_cli.targets.onnxruntime.decoder.folder import start_token
from np_cli.targets.onnxruntime.decoder.head import HeadInputs, RoundedLayer, round_head, round_to_nearest
from np_cli.targets.onnxruntime.decoder.join import routes
from np_cli.targets.onnxruntime.decoder.session import DecoderSession
from np_cli.targets.onnxruntime.integers import Blocks, IntegerLinear, replace_matmul
from np_cli.targets.onnxruntime.lower import OrtLowering
from np_cli.targets.onnxruntime.quantizer import OnnxQuantizer

ROUTING = "its place: it routes tokens to experts"
TIED = "its tie to the head"
UNSMOOTHED = "a tied head cannot be smoothed, so it finds each token's ranges at run time"
HEAD_SAMPLES = 32
_WRITTEN_WINDOWS = 16
_BUDGET_METRICS = ("AGREEMENT", "COSINE", "KLD", "KURTOSIS", "MAE", "MSE", "PCTL_MAX", "SNR", "WORST_CHANNEL_SNR")


@dataclass(frozen=True)
class DecoderQuantizer(OnnxQuantizer):
    """Its samples are TokenSamples. Where they are random, the model writes a text of its own."""

    head: str | None = None  # the keys of the last linear layer, and of the embedding that has the same weight
    table: str | None = None
    by_tensor: frozenset[str] = frozenset()  # the layers for which TENSOR activations were asked for by name
    head_inputs: HeadInputs = field(default_factory=HeadInputs)

    @classmethod
    def open(cls, source: Path, settings: QuantizeSettings, device: str = CPU) -> Self:
        _refuse_unhonoured(settings)
        plain = super().open(source, settings, device)
        head = [layer for layer in plain.layers if layer.operator is Operator.LINEAR][-1]
        table = next((layer for layer in plain.layers if layer is not head and _shares_weight(layer, head)), None)
        decisions = dict(plain.decisions)
        for layer in plain.free_layers:
            if layer is table or routes(layer):
                decisions[layer.key] = Decision(None, TIED if layer is table else ROUTING)
        asking = {describe_rule(rule) for rule in settings.rules if rule.override and _is_by_tensor(rule.override)}
        by_tensor = frozenset(key for key in decisions if _is_by_tensor(settings) or decisions[key].chosen_by in asking)
        head_key, table_key = head.key if head.weight else None, table.key if table else None
        return replace(plain, decisions=decisions, head=head_key, table=table_key, by_tensor=by_tensor)

    def assign(self, mix: Mix) -> Assignments:
        assigned = dict(super().assign(mix))
        for key, each in assigned.items():
            # One range for a whole prompt is set by its first token, whose values are huge. Blocks also decode faster.
            by_default = each.kernel is Kernel.DYNAMIC_MATMUL and key not in self.by_tensor
            if each.precision and (by_default or each.kernel is Kernel.PER_TOKEN_MATMUL):
                assigned[key] = Assignment(Kernel.BLOCKWISE_MATMUL, dynamic(each.precision, Granularity.TOKEN))
        if self.head is None or self.table is None:
            return assigned
        head = assigned[self.head]
        if head.precision and self.decisions[self.table].chosen_by == TIED and self.table not in mix:
            assigned[self.table] = Assignment(Kernel.EMBEDDING, head.precision)
        if head.precision and self.is_saved_once(assigned) and head.kernel in PER_TENSOR_MATMULS:
            assigned[self.head] = Assignment(
                Kernel.BLOCKWISE_MATMUL, dynamic(head.precision, Granularity.TOKEN), UNSMOOTHED
            )
        return assigned

    def is_saved_once(self, assigned: Assignments) -> bool:
        formats = {_format(assigned[key].precision) for key in (self.head, self.table) if key}
        return self.table is not None and len(formats) == 1

    def calibrated(self, mixes: Sequence[Mix], samples: Samples, progress: Progress) -> Self:
        ready = super().calibrated(mixes, samples, progress)
        if not any(map(self._needs_head_inputs, mixes)) or (samples.is_random and not fits_in_memory(self.source)):
            return ready
        if samples.is_random:
            progress("Writing text for the head, since there is no calibration data", 0, 0)
            samples = self._own_text(samples, _WRITTEN_WINDOWS, seed=1)
        return ready._with_head_inputs(samples, progress)

    def sensitivity_samples(self, samples: Samples, count: int) -> Samples:
        return (self._own_text(samples, count, seed=0) if samples.is_random else samples).take(count)

    def build(self, mix: Mix, part: ir.Model | None = None, progress: Progress = silent) -> ir.Model:
        assigned = self.assign(mix)
        ours = {key: each.precision for key, each in assigned.items() if each.kernel is Kernel.BLOCKWISE_MATMUL}
        if self.is_saved_once(assigned):
            ours |= {key: assigned[key].precision for key in (self.head, self.table) if key}
        others = {**assigned, **dict.fromkeys(ours, Assignment(Kernel.FLOAT))}
        model = OrtLowering(part or self.model, others, self.calibration, self.settings).lowered(progress)

        splicer, head = Splicer(model), None
        layers = [layer for layer in find_layers(model) if layer.weight and layer.key in ours]
        for done, layer in enumerate(reversed(layers)):  # the head is rounded first, and the embedding then reads it
            progress("Quantizing weights", done, len(layers))
            if (precision := ours[layer.key]) is None:
                continue
            splice, is_head = splicer.before(layer.head, layer.name), layer.key == self.head
            if layer.operator is Operator.EMBEDDING:
                blocks = head or Blocks(splice, self._rounded(layer, precision).quantized)
                splice.replace(layer.nodes, blocks.lookup(splice, layer.head.inputs[1]))
            else:
                rounded = self._rounded(layer, precision)
                blocks = Blocks(splice, rounded.quantized)
                replace_matmul(splice, layer, rounded.matmul(splice, blocks, layer.inputs[0]))
                head = blocks if is_head else head
        model.graph.sort()
        RemoveUnusedNodesPass()(model)
        return model

    def lower(self, mix: Mix, destination: Path, samples: Samples, progress: Progress) -> Lowered:
        assert isinstance(samples, TokenSamples)
        copy_companions(self.source.parent, destination.parent)
        built, assigned = self.build(mix, progress=progress), self.assign(mix)
        save_graph(built, destination)
        progress("Checking the result", 0, 0)
        check = check_quantized(self.source.parent, destination.parent, samples, self.device)
        can_trace = not samples.is_random and not self.kept and fits_in_memory(self.source)
        snrs = self.output_snrs(built, samples, progress) if can_trace else {}
        cause = likely_cause(assigned, {layer.name: snrs.get(layer.key) for layer in self.layers})

        def complete(summary: QuantizeSummary) -> QuantizeSummary:
            read_by_head = 0 if samples.is_random else len(self.head_inputs.examples)
            return replace(
                summary,
                instruction_set=self.settings.quantized_for,
                calibration_samples=summary.calibration_samples or read_by_head,
                modules=dict(Counter(each.kernel.value for each in assigned.values() if each.precision)),
                kept=dict(Counter(module.scheme for module in self.kept.values())),
                tied_weights=self.table and ("once" if self.is_saved_once(assigned) else "twice"),
                left_in_float=[
                    each
                    for each in summary.left_in_float
                    if each.weights != "none" and each.reason != ALREADY_QUANTIZED
                ],
            )

        return Lowered(check, self._findings(assigned, check, cause), snrs, complete, cause)

    def _findings(self, assigned: Assignments, check: LogitsCheck, cause: str) -> Findings:
        warnings = []
        if self.table and not self.is_saved_once(assigned):
            warnings.append("The tied head and embedding have different precisions, so their weight is saved twice.")
        asked = (self.settings.activation, *(rule.override.activation for rule in self.settings.rules if rule.override))
        if set(asked) != {ActivationSettings()} and self.head and assigned[self.head].reason == UNSMOOTHED:
            warnings.append(f"The `activation` settings do not reach the head: {UNSMOOTHED}.")
        overflow = (
            self.overflow_warning() if any(each.kernel in PER_TENSOR_MATMULS for each in assigned.values()) else None
        )
        warnings += [overflow] if overflow else []
        if max(check.kld, check.decode_kld / 2) <= RUINED_ABOVE_KLD:  # few tokens are decoded, so they vary more
            return Findings(warnings=warnings)
        figure = f"Quantizing has ruined the model: {check}, where up to {RUINED_ABOVE_KLD} is usable."
        is_certain = check.text != TextOrigin.RANDOM and not overflow
        return Findings([figure], warnings) if is_certain else Findings(warnings=[*warnings, f"{figure} {cause}"])

    def _own_text(self, samples: Samples, count: int, seed: int) -> Samples:
        assert isinstance(samples, TokenSamples)
        folder = self.source.parent
        return replace(
            samples, windows=written_text(DecoderSession(folder, self.device), start_token(folder), count, seed)
        )

    def _needs_head_inputs(self, mix: Mix) -> bool:
        """Whether the head is rounded here, by a technique that looks at what it reads."""
        head, techniques = self.assign(mix).get(str(self.head)), self.settings.techniques
        if head is None or head.precision is None or head.kernel is not Kernel.BLOCKWISE_MATMUL:
            return False
        is_coarse = head.precision.weights.bits == 4
        return techniques.outlier_channels or (is_coarse and (techniques.error_feedback or techniques.bias_correction))

    def _with_head_inputs(self, samples: Samples, progress: Progress) -> Self:
        [tap] = input_taps(next(layer for layer in self.layers if layer.key == self.head))
        blocks, inputs = self.model.clone(), HeadInputs()
        blocks.graph.outputs[0] = ir.convenience.create_value_mapping(blocks.graph)[tap.tensor]
        RemoveUnusedNodesPass()(blocks)  # so that no logits are computed
        with observing(blocks, [tap], samples.take(HEAD_SAMPLES), self.device, progress) as activations:
            activations.run({tap: [inputs]}, "Calibrating the head")
        return replace(self, head_inputs=inputs)

    def _rounded(self, layer: OnnxLayer, precision: Precision) -> RoundedLayer:
        rows, is_float = layer.rows(), precision.activation_mode is ActivationMode.FLOAT
        weight = round_to_nearest(rows, precision)
        quantized = IntegerLinear(weight, ActivationMode.FLOAT if is_float else ActivationMode.DYNAMIC)
        nearest = RoundedLayer(quantized, layer.bias_values(len(rows)))
        return (
            round_head(nearest, rows, self.head_inputs, self.settings.techniques) if layer.key == self.head else nearest
        )


def _refuse_unhonoured(settings: QuantizeSettings) -> None:
    if settings.portable:
        problem = "A language model's graph keeps its KV cache in GroupQueryAttention, which only ONNX Runtime has."
        raise SettingError(problem, "Set `portable: false`.", key=("portable",))
    if not settings.techniques.fused_attention:
        problem = "A language model's attention is fused when it is exported, since that kernel keeps the KV cache."
        raise SettingError(problem, "Set `fused_attention: true`.", key=("techniques", "fused_attention"))
    for limit in settings.budget:
        if limit.metric not in _BUDGET_METRICS:
            key = ("automatic_mixed_precision", "budget", str(limit.metric))
            problem = f"The search compares a language model's logits, and cannot measure {limit.metric}."
            raise SettingError(problem, "Write a budget such as {KLD: 0.05} or {AGREEMENT: 0.9}.", key=key)


def _shares_weight(table: OnnxLayer, head: OnnxLayer) -> bool:
    if table.operator is not Operator.EMBEDDING or table.weight is None or head.weight is None:
        return False
    return table.weight.source is head.weight.source and head.weight.axes == table.weight.axes[::-1]


def _format(precision: Precision | None) -> tuple[Format, RangeMethod] | None:
    return (precision.weights, precision.weight_range) if precision else None


def _is_by_tensor(wish: QuantizeSettings | Override) -> bool:
    return wish.activation.granularity is Granularity.TENSOR
