"""The quantizer of a decoder graph: a tied head and embedding stay one tensor, and routers stay in float."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from np_cli.data.samples import Samples
from np_cli.formats.format import Format, Granularity
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import ActivationMode, RangeMethod
from np_cli.models.onnx.layers import Layer, find_layers
from np_cli.models.onnx.splice import Splicer
from np_cli.models.operators import Operator
from np_cli.progress import Progress, silent
from np_cli.quantize.graph.decide import Choice, describe_rule
from np_cli.quantize.graph.kernels import ONE_INPUT_RANGE, Assignment, Assignments, Kernel
from np_cli.quantize.graph.observe import Tap, observing
from np_cli.quantize.graph.precision import dynamic
from np_cli.quantize.graph.quantizer import Mix, Quantizer
from np_cli.quantize.graph.settings import Override, QuantizeSettings
from np_cli.targets.onnxruntime.decoder.integers import Blocks, Quantized, replace_product
from np_cli.targets.onnxruntime.decoder.join import routes
from np_cli.targets.onnxruntime.decoder.quantize.head import HeadInputs, RoundedLayer, round_head, round_to_nearest
from np_cli.targets.onnxruntime.lower import lower

ROUTING = "its place: it routes tokens to experts"
TIED = "its tie to the head"
UNSMOOTHED = "a tied head cannot be smoothed, so it finds each token's ranges at run time"
HEAD_SAMPLES = 32


@dataclass(frozen=True)
class DecoderQuantizer(Quantizer):
    head: str | None = None  # the keys of the last linear layer, and of the embedding that has the same weight
    table: str | None = None
    by_tensor: frozenset[str] = frozenset()  # the layers for which TENSOR activations were asked for by name
    head_inputs: HeadInputs = field(default_factory=HeadInputs)

    @classmethod
    def of(cls, prepared: ir.Model, settings: QuantizeSettings) -> "DecoderQuantizer":
        plain = Quantizer.of(prepared, settings)
        head = [layer for layer in plain.layers if layer.operator is Operator.LINEAR][-1]
        table = next((layer for layer in plain.layers if layer is not head and _shares_weight(layer, head)), None)
        decisions = dict(plain.decisions)
        for layer in plain.free_layers:
            if layer is table or routes(layer):
                decisions[layer.key] = Choice(None, TIED if layer is table else ROUTING)
        head_key, table_key = head.key if head.weight else None, table.key if table else None
        asking = {describe_rule(rule) for rule in settings.rules if rule.override and _is_by_tensor(rule.override)}
        by_tensor = frozenset(key for key in decisions if _is_by_tensor(settings) or decisions[key].chosen_by in asking)
        return cls(prepared, plain.layers, decisions, plain.target, plain.calibration, head_key, table_key, by_tensor)

    def assign(self, mix: Mix) -> Assignments:
        assigned = dict(super().assign(mix))
        for key, each in assigned.items():
            # One range for a whole prompt is set by its first token, whose values are huge. Blocks also decode faster.
            by_default = each.kernel is Kernel.DYNAMIC_PRODUCT and key not in self.by_tensor
            if each.precision and (by_default or each.kernel is Kernel.TOKEN_PRODUCT):
                assigned[key] = Assignment(Kernel.BLOCK_PRODUCT, dynamic(each.precision, Granularity.TOKEN))
        if self.head is None or self.table is None:
            return assigned
        head = assigned[self.head]
        if head.precision and self.decisions[self.table].chosen_by == TIED and self.table not in mix:
            assigned[self.table] = Assignment(Kernel.LOOKUP, head.precision)
        if head.precision and self.is_stored_once(assigned) and head.kernel in ONE_INPUT_RANGE:
            assigned[self.head] = Assignment(
                Kernel.BLOCK_PRODUCT, dynamic(head.precision, Granularity.TOKEN), UNSMOOTHED
            )
        return assigned

    def is_stored_once(self, assigned: Assignments) -> bool:
        formats = {_format(assigned[key].precision) for key in (self.head, self.table) if key}
        return self.table is not None and len(formats) == 1

    def calibrated(self, mixes: Sequence[Mix], samples: Samples, device: str, progress: Progress) -> "DecoderQuantizer":
        ready = super().calibrated(mixes, samples, device, progress)
        assert isinstance(ready, DecoderQuantizer)
        return ready.with_head_inputs(samples, device, progress) if any(map(self.needs_head_inputs, mixes)) else ready

    def needs_head_inputs(self, mix: Mix) -> bool:
        """Whether the head is rounded here, by a technique that looks at what it reads."""
        head, techniques = self.assign(mix).get(str(self.head)), self.target.techniques
        if head is None or head.precision is None or head.kernel is not Kernel.BLOCK_PRODUCT:
            return False
        is_coarse = head.precision.weights.bits == 4
        return techniques.outlier_channels or (is_coarse and (techniques.error_feedback or techniques.bias_correction))

    def with_head_inputs(self, samples: Samples, device: str, progress: Progress) -> "DecoderQuantizer":
        head = next(layer for layer in self.layers if layer.key == self.head)
        tap, seen = Tap(str(head.inputs[0].name), -1), HeadInputs()
        blocks = self.model.clone()
        blocks.graph.outputs[0] = ir.convenience.create_value_mapping(blocks.graph)[tap.tensor]
        RemoveUnusedNodesPass()(blocks)  # so that no logits are computed
        with observing(blocks, [tap], samples.take(HEAD_SAMPLES), device, progress) as observer:
            observer.run({tap: [seen]}, "Calibrating the head")
        return replace(self, head_inputs=seen)

    def build(self, mix: Mix, part: ir.Model | None = None, progress: Progress = silent) -> ir.Model:
        assigned = self.assign(mix)
        ours = {key: each.precision for key, each in assigned.items() if each.kernel is Kernel.BLOCK_PRODUCT}
        if self.is_stored_once(assigned):
            ours |= {key: assigned[key].precision for key in (self.head, self.table) if key}
        others = {**assigned, **dict.fromkeys(ours, Assignment(Kernel.FLOAT))}
        model = lower(part or self.model, others, self.calibration, self.target, progress)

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
                replace_product(splice, layer, rounded.product(splice, blocks, layer.inputs[0]))
                head = blocks if is_head else head
        model.graph.sort()
        RemoveUnusedNodesPass()(model)
        return model

    def _rounded(self, layer: Layer, precision: Precision) -> RoundedLayer:
        rows, is_float = layer.rows(), precision.activation_mode is ActivationMode.FLOAT
        weight = round_to_nearest(rows, precision)
        quantized = Quantized(weight, ActivationMode.FLOAT if is_float else ActivationMode.DYNAMIC)
        nearest = RoundedLayer(quantized, layer.bias_values(len(rows)))
        return (
            round_head(nearest, rows, self.head_inputs, self.target.techniques) if layer.key == self.head else nearest
        )


def _shares_weight(table: Layer, head: Layer) -> bool:
    if table.operator is not Operator.EMBEDDING or table.weight is None or head.weight is None:
        return False
    return table.weight.source is head.weight.source and head.weight.axes == table.weight.axes[::-1]


def _format(precision: Precision | None) -> tuple[Format, RangeMethod] | None:
    return (precision.weights, precision.weight_range) if precision else None


def _is_by_tensor(wish: QuantizeSettings | Override) -> bool:
    return wish.activation.granularity is Granularity.TENSOR
