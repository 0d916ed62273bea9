"""The quantizer of an ONNX graph. It calibrates in ONNX Runtime, and tries and checks its results in the target."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from np_cli.data.card import TOKENIZER_FILE
from np_cli.data.samples import Batch, Samples
from np_cli.formats.precision import Precision
from np_cli.formats.ranges import ChannelStatistics
from np_cli.machine.devices import CPU
from np_cli.machine.instruction_set import this_instruction_set
from np_cli.measure.ruin import Findings
from np_cli.models.onnx.external_data import graph_bytes
from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.models.onnx.half import narrow_constants
from np_cli.models.onnx.layers import OnnxLayer, find_layers, float_modules
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.onnx.splice import Splicer
from np_cli.models.operators import Operator
from np_cli.models.session import Runnable, Session
from np_cli.optimize.rewrite.rules import RewriteRule
from np_cli.progress import Progress, silent
from np_cli.quantize.graph.calibrate import Calibration
from np_cli.quantize.graph.decide import BY_SCHEME, NOT_FINITE, Decision, decide
from np_cli.quantize.graph.kernels import MATMULS, PER_TENSOR_MATMULS, Assignment, Assignments
from np_cli.quantize.graph.layer_errors import output_snrs
from np_cli.quantize.graph.observe import Activations, Tap, input_taps, observing, output_tap
from np_cli.quantize.graph.onnx import equalize, kernels, trials
from np_cli.quantize.graph.onnx.lower_linear import scalable_norm
from np_cli.quantize.graph.onnx.prepare import prepare
from np_cli.quantize.graph.onnx.segments import Segments
from np_cli.quantize.graph.precision import weight_only
from np_cli.quantize.graph.quantizer import Lowered, Mix, Quantizer
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.quantize.graph.smoothing import Smoothing, choose_smoothing
from np_cli.quantize.graph.trials import LayerOption, Options, OutputError
from np_cli.summaries.graph_quantize import Kernel, OutputCheck

_FRONT_END = "the default for a generating model's convolutions"  # they do little of the work, and cause much error
_STEM = "the default for a narrow first layer before a norm"
_WAVEFORM = "the default for the convolutions between a waveform and a transformer"


@dataclass(frozen=True)
class GraphQuantizer(Quantizer[OnnxLayer]):
    source: Path
    source_opset: int | None
    model: ir.Model  # prepared, and still in float
    device: str
    removed_inputs: Sequence[str] = field(default=(), kw_only=True)
    is_widened: bool = field(default=False, kw_only=True)

    @classmethod
    def open(cls, source: Path, settings: QuantizeSettings, device: str = CPU) -> Self:
        model = load_graph(source)
        has_tokenizer = source.with_name(TOKENIZER_FILE).is_file()
        opset = model.opset_imports.get("")
        prepared = prepare(model, settings, cls.attention_rules(settings), has_tokenizer=has_tokenizer)
        layers = find_layers(model := prepared.model)
        others = float_modules(model, layers)
        decisions = decide(layers, others, settings)
        for layer in layers:
            if layer.weight and not np.isfinite(layer.weight.read()).all():
                decisions[layer.key] = Decision(None, NOT_FINITE)
            elif settings.generates and layer.operator is Operator.CONV and decisions[layer.key].chosen_by == BY_SCHEME:
                decisions[layer.key] = Decision(None, _FRONT_END)
        for layer in kernels.waveform_front_end(layers):
            if (decided := decisions[layer.key]).chosen_by == BY_SCHEME and decided.precision:
                decisions[layer.key] = Decision(weight_only(decided.precision), _WAVEFORM)
        for layer in kernels.narrow_stem(layers):
            if (
                (decided := decisions[layer.key]).chosen_by == BY_SCHEME
                and decided.precision
                and decided.precision.activations
            ):
                decisions[layer.key] = Decision(None, _STEM)
        opened = cls(settings, layers, others, decisions, source, opset, model, device)
        return replace(opened, removed_inputs=prepared.removed_inputs, is_widened=prepared.is_widened)

    @staticmethod
    def attention_rules(settings: QuantizeSettings) -> Sequence[RewriteRule]:
        return ()

    @property
    def is_portable(self) -> bool:
        """Whether it writes standard operators only."""
        return True

    def kernel_for(self, layer: OnnxLayer, precision: Precision) -> Assignment:
        return kernels.kernel_for(
            layer,
            precision,
            self.calibration.statistics,
            nested=layer.head.graph is not self.model.graph,
            is_head=layer.nodes[-1] not in self._before_weights,
            portable=self.is_portable,
        )

    def keep_joins_between_convolutions(self, assigned: dict[str, Assignment]) -> None:
        kernels.keep_joins_between_convolutions(self.layers, assigned)

    def copy(self) -> Self:
        model = self.model.clone()
        return replace(self, model=model, layers=find_layers(model))

    def equalizable(self, convolutions: Sequence[OnnxLayer]) -> Mapping[OnnxLayer, Sequence[OnnxLayer]]:
        return equalize.equalizable(convolutions)

    def rescaled(self, pairs: Sequence[tuple[OnnxLayer, np.ndarray, Sequence[OnnxLayer]]]) -> Self:
        splicer = Splicer(self.model)
        for pair in pairs:
            equalize.rescale(splicer, *pair)
        RemoveUnusedNodesPass()(self.model)
        return replace(self, layers=find_layers(self.model))

    def observed_taps(self, layer: OnnxLayer, assignment: Assignment) -> list[Tap]:
        techniques = self.settings.techniques
        uses_data = (
            techniques.smoothing
            or techniques.outlier_channels
            or techniques.bias_correction
            or techniques.error_feedback
        )
        if layer.head.graph is not self.model.graph or (assignment.kernel is Kernel.DYNAMIC_MATMUL and not uses_data):
            return []
        return kernels.taps(layer, assignment.kernel)

    def uses_gptq(self, layer: OnnxLayer) -> bool:
        """Where it gains much: convolutions, a model's first matmul, and every matmul of a model that generates."""
        source: ir.Value | None = layer.inputs[0]
        while source is not None and (move := source.producer()) and move.op_type in ("Reshape", "Transpose"):
            source = move.inputs[0]
        return layer.operator is Operator.CONV or self.settings.generates or bool(source and source.is_graph_input())

    def observing(
        self, taps: Collection[Tap], samples: Samples, progress: Progress
    ) -> AbstractContextManager[Activations]:
        return observing(self.model, taps, samples, self.device, progress)

    def smoothed(self, calibration: Calibration, wanted: Sequence[Assignments], activations: Activations) -> Self:
        readers: defaultdict[Tap, list[OnnxLayer]] = defaultdict(list)
        for layer in self.layers:
            if layer.head.graph is self.model.graph and any(
                each[layer.key].kernel in PER_TENSOR_MATMULS for each in wanted
            ):
                readers[input_taps(layer)[0]].append(layer)
        # Inputs that meet the same weights, as in ALBERT, share one smoothing, or each would need its own copy of them.
        by_weights: defaultdict[frozenset[ir.Value], list[Tap]] = defaultdict(list)
        for tap, layers in readers.items():
            by_weights[frozenset(layer.weight.source for layer in layers if layer.weight)].append(tap)
        groups_met, smoothings = Counter(weight for weights in by_weights for weight in weights), dict[Tap, Smoothing]()
        for weights, taps in by_weights.items():
            seen = [each for tap in taps if (each := calibration.statistics.get(tap)) and each.is_usable]
            is_alike = len(seen) == len(taps) and len({each.low.shape for each in seen}) == 1
            if is_alike and all(groups_met[weight] == 1 for weight in weights):
                smoothing = choose_smoothing(
                    ChannelStatistics.pooled(seen),
                    readers[taps[0]],
                    self.settings.techniques,
                    smoothing_is_free=all(scalable_norm(readers[tap][0].inputs[0], readers[tap]) for tap in taps),
                    generates=self.settings.generates,
                )
                smoothings |= dict.fromkeys(taps, smoothing)
        useful = {tap: each for tap, each in smoothings.items() if not each.is_identity}
        return replace(self, calibration=calibration.smoothed([useful], activations)[0])

    def measure_errors(
        self, options: Options[OnnxLayer], samples: Samples, progress: Progress
    ) -> Mapping[LayerOption[OnnxLayer], OutputError]:
        segments = Segments(self.model, self.layers)
        return trials.measure_errors(self, segments, self.build, self.open_graph, options, samples, progress)

    def measure_seconds(
        self, options: Options[OnnxLayer], batch: Batch, progress: Progress
    ) -> Mapping[LayerOption[OnnxLayer], float]:
        segments = Segments(self.model, self.layers)
        return trials.measure_seconds(self, segments, self.build, self.open_graph, options, batch, progress)

    def open_source(self) -> Runnable:
        return OnnxSession(self.source, self.device)

    def open_mix(self, mix: Mix) -> Runnable:
        return self.open_graph(self.build(mix))

    @abstractmethod
    def open_graph(self, model: ir.Model) -> Session:
        """In the target's runtime."""

    @abstractmethod
    def check(self, result: Path, samples: Samples, progress: Progress) -> tuple[OutputCheck, Findings]:
        """Raises StepError if the target cannot use the file at all."""

    @abstractmethod
    def integer_layers(self, matmuls: int, convolutions: int, check: OutputCheck) -> Sequence[tuple[str, int, int]]:
        """For each kind of layer that was traced: how many were meant to run on integer kernels, and how many did."""

    @abstractmethod
    def build(self, mix: Mix, part: ir.Model | None = None, progress: Progress = silent) -> ir.Model:
        """The quantized model, or the quantized form of some segments of it."""

    def lower(self, mix: Mix, destination: Path, samples: Samples, progress: Progress) -> Lowered:
        built = self.build(mix, progress=progress)
        if self.is_widened:
            narrow_constants(built)
        save_graph(built, destination)
        check, findings = self.check(destination, samples, progress)
        if overflow := self.overflow_warning():
            findings = replace(findings, ruined=(), warnings=[*findings.ruined, *findings.warnings, overflow])
        warnings = list(self._speed_warnings(self.assign(mix), check))
        if (opset := built.opset_imports.get("")) != self.source_opset:
            warnings.append(f"The opset was raised from {self.source_opset} to {opset}, for these weights or norms.")
        smoothings = self.calibration.smoothings.values()
        complete = partial(
            replace,
            instruction_set=self.settings.quantized_for,
            smoothed_inputs=sum(each.factors is not None for each in smoothings),
            outlier_channels=sum(each.outliers.size for each in smoothings),
            removed_inputs=list(self.removed_inputs) or None,
        )
        snrs, sizes = self.output_snrs(built, samples, progress), (graph_bytes(self.source), graph_bytes(destination))
        return Lowered(check, findings + Findings(warnings=warnings), snrs, complete, file_bytes=sizes)

    def overflow_warning(self) -> str | None:
        if self.settings.quantized_for.saturates or not this_instruction_set().saturates:
            return None
        return (
            f"These weights are for {self.settings.quantized_for}. This machine's kernels overflow on them, "
            "so the model measures as less accurate here than it is there."
        )

    def output_snrs(self, built: ir.Model, samples: Samples, progress: Progress) -> dict[str, float | None]:
        surviving = {value.name for node in built.graph for value in node.outputs}
        layers = [layer for layer in self.layers if layer.output_name in surviving and self._gives_float32(layer)]
        before, after = (
            partial(observing, each, device=self.device, progress=progress) for each in (self.model, built)
        )
        by_tap = output_snrs(before, after, list(map(output_tap, layers)), samples)
        return {layer.key: by_tap[output_tap(layer)] for layer in layers}

    @cached_property
    def _before_weights(self) -> set[ir.Node]:
        return kernels.nodes_before([layer.head for layer in self.layers if layer.weight])

    def _gives_float32(self, layer: OnnxLayer) -> bool:
        if layer.weight is None or layer.head.graph is not self.model.graph:
            return False
        return (layer.output.dtype or layer.weight.source.dtype) is ir.DataType.FLOAT

    def _speed_warnings(self, assignments: Assignments, check: OutputCheck) -> Iterator[str]:
        weighted = [layer for layer in self.layers if layer.weight]
        weight_only = (each for each in assignments.values() if each.kernel is Kernel.WEIGHT_ONLY)
        for reason, count in Counter(
            each.reason for each in weight_only if each.precision and each.precision.activations
        ).items():
            yield f"{count} of {len(weighted)} layers are smaller but still compute in float: {reason}."
        planned = Counter(assignments[layer.key].kernel for layer in weighted if layer.head.graph is self.model.graph)
        counts = sum(planned[kernel] for kernel in MATMULS), planned[Kernel.STATIC_CONVOLUTION]
        for kind, expected, ran in self.integer_layers(*counts, check):
            if ran < expected:
                yield f"The runtime runs only {ran} of {expected} {kind} on integer kernels: expect it to be slow."
