"""The quantizer of a decoder graph: a tied head and embedding stay one tensor, and routers stay in float."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from np_cli.data.samples import Samples
from np_cli.engines.decoder.integers import Blocks, Quantized, replace_product
from np_cli.engines.decoder.join import routes
from np_cli.engines.decoder.quantize.head import HeadInputs, round_head, round_to_nearest
from np_cli.engines.graph.quantize.decide import Choice
from np_cli.engines.graph.quantize.kernels import ONE_INPUT_RANGE, Assignment, Assignments, Kernel
from np_cli.engines.graph.quantize.layers import Layer, find_layers
from np_cli.engines.graph.quantize.lower import lower
from np_cli.engines.graph.quantize.lower_weights import weight_format
from np_cli.engines.graph.quantize.observe import Tap, observing
from np_cli.engines.graph.quantize.precision import Precision
from np_cli.engines.graph.quantize.quantizer import Mix, Quantizer
from np_cli.engines.graph.quantize.settings import Operator, QuantizeSettings
from np_cli.engines.graph.quantize.splice import Editor
from np_cli.numerics.integers import WeightFormat
from np_cli.numerics.schemes import ActivationGranularity, ActivationMode, Scheme
from np_cli.progress import Progress, silent

ROUTING = "its place: it routes tokens to experts"
TIED = "its tie to the head"
UNSMOOTHED = "a tied head cannot be smoothed, so it finds each token's ranges at run time"
_HEAD_SAMPLES = 32


@dataclass(frozen=True)
class DecoderQuantizer(Quantizer):
    head: str | None = None  # the keys of the last linear layer, and of the embedding that has the same weight
    table: str | None = None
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
        return cls(prepared, plain.layers, decisions, plain.target, plain.calibration, head_key, table_key)

    def assign(self, mix: Mix) -> Assignments:
        assigned = dict(super().assign(mix))
        if self.head is None or self.table is None:
            return assigned
        head = assigned[self.head]
        if head.precision and self.decisions[self.table].chosen_by == TIED and self.table not in mix:
            assigned[self.table] = Assignment(Kernel.LOOKUP, head.precision)
        if head.precision and self.is_stored_once(assigned) and head.kernel in (*ONE_INPUT_RANGE, Kernel.TOKEN_PRODUCT):
            reason = UNSMOOTHED if head.kernel in ONE_INPUT_RANGE else None
            assigned[self.head] = Assignment(Kernel.BLOCK_PRODUCT, _by_token(head.precision), reason)
        return assigned

    def is_stored_once(self, assigned: Assignments) -> bool:
        formats = {_format(assigned[key].precision) for key in (self.head, self.table) if key}
        return self.table is not None and len(formats) == 1

    def calibrated(self, mixes: Sequence[Mix], samples: Samples, device: str, progress: Progress) -> "DecoderQuantizer":
        ready, seen, techniques = (
            super().calibrated(mixes, samples, device, progress),
            HeadInputs(),
            self.target.techniques,
        )
        assert isinstance(ready, DecoderQuantizer)
        heads = [layer for layer, mix in product(ready.layers, mixes) if layer.key == self.head and _gains(self, mix)]
        if heads and (techniques.error_feedback or techniques.bias_correction):
            tap = Tap(str(heads[0].inputs[0].name), -1)
            with observing(ready.model, [tap], samples.take(_HEAD_SAMPLES), device, progress) as observer:
                observer.run({tap: [seen]}, "Calibrating the head")
        return replace(ready, head_inputs=seen)

    def build(self, mix: Mix, part: ir.Model | None = None, progress: Progress = silent) -> ir.Model:
        assigned = self.assign(mix)
        ours = {key: each.precision for key, each in assigned.items() if each.kernel is Kernel.BLOCK_PRODUCT}
        if self.is_stored_once(assigned):
            ours |= {key: assigned[key].precision for key in (self.head, self.table) if key}
        others = {**assigned, **dict.fromkeys(ours, Assignment(Kernel.FLOAT))}
        model = lower(part or self.model, others, self.calibration, self.target, progress)

        editor, head = Editor(model), None
        layers = [layer for layer in find_layers(model) if layer.weight and layer.key in ours]
        for done, layer in enumerate(reversed(layers)):  # the head is rounded first, and the embedding then reads it
            progress("Quantizing weights", done, len(layers))
            if (precision := ours[layer.key]) is None:
                continue
            splice, is_head = editor.before(layer.head, layer.name), layer.key == self.head
            if layer.operator is Operator.EMBEDDING:
                blocks = head or Blocks(splice, self._rounded(layer, precision)[0])
                splice.replace(layer.nodes, blocks.lookup(splice, layer.head.inputs[1]))
            else:
                quantized, bias = self._rounded(layer, precision)
                blocks = Blocks(splice, quantized)
                replace_product(splice, layer, blocks.product(splice, layer.inputs[0], bias))
                head = blocks if is_head else head
        model.graph.sort()
        RemoveUnusedNodesPass()(model)
        return model

    def _rounded(self, layer: Layer, precision: Precision) -> tuple[Quantized, np.ndarray | None]:
        rows, format, correction = layer.rows(), weight_format(precision), None
        if layer.key == self.head and format.bits == 4:
            weight, correction = round_head(rows, format, self.head_inputs, self.target.techniques)
        else:
            weight = round_to_nearest(rows, format)
        bias = layer.bias_values(len(rows)) + (0 if correction is None else correction)
        is_float = precision.scheme.activations is ActivationMode.FLOAT
        return Quantized(
            weight, ActivationMode.FLOAT if is_float else ActivationMode.DYNAMIC
        ), bias if bias.any() else None


def _gains(quantizer: DecoderQuantizer, mix: Mix) -> bool:
    """Whether the head is rounded coarsely enough for its inputs to matter."""
    precision = quantizer.assign(mix)[str(quantizer.head)].precision
    return precision is not None and precision.scheme.bits == 4


def _shares_weight(table: Layer, head: Layer) -> bool:
    if table.operator is not Operator.EMBEDDING or table.weight is None or head.weight is None:
        return False
    return table.weight.source is head.weight.source and head.weight.axes == table.weight.axes[::-1]


def _format(precision: Precision | None) -> WeightFormat | None:
    return precision and weight_format(precision)


def _by_token(precision: Precision) -> Precision:
    return replace(
        precision,
        scheme=Scheme.W8_A8_DYNAMIC,
        activation_granularity=ActivationGranularity.TOKEN,
        activation_range=None,
    )
