"""A prepared and calibrated graph, from which any mix of precisions can be built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from np_cli.data.samples import Samples
from np_cli.formats.precision import Precision
from np_cli.models.onnx.layers import Layer, find_layers
from np_cli.models.operators import Operator
from np_cli.progress import Progress, silent
from np_cli.quantize.graph.calibrate import Calibration, calibrate
from np_cli.quantize.graph.decide import BY_SCHEME, FRONT_END, NOT_FINITE, Choice, Decisions, decide
from np_cli.quantize.graph.equalize import equalize_convolutions
from np_cli.quantize.graph.kernels import Assignments, Kernel, assign_kernels
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.targets.onnxruntime.lower import lower
from np_cli.targets.onnxruntime.lower_weights import Target

Mix = Mapping[str, Precision | None]
"""The layers that depart from the settings' own decisions, by `Layer.key`."""


@dataclass(frozen=True)
class Quantizer:
    model: ir.Model
    layers: Sequence[Layer]
    decisions: Decisions
    target: Target
    calibration: Calibration

    @classmethod
    def of(cls, prepared: ir.Model, settings: QuantizeSettings) -> "Quantizer":
        layers = find_layers(prepared)
        target = Target(settings.quantized_for, settings.portable, settings.techniques, settings.generates)
        unbounded = [layer for layer in layers if layer.weight and not np.isfinite(layer.weight.read()).all()]
        decisions = decide(layers, settings) | {layer.key: Choice(None, NOT_FINITE) for layer in unbounded}
        if settings.generates:
            convolutions = (layer.key for layer in layers if layer.operator is Operator.CONV)
            decisions |= {key: Choice(None, FRONT_END) for key in convolutions if decisions[key].chosen_by == BY_SCHEME}
        return cls(prepared, layers, decisions, target, Calibration())

    @property
    def free_layers(self) -> list[Layer]:
        """Those with weights that no rule has fixed."""
        return [layer for layer in self.layers if layer.weight and self.decisions[layer.key].chosen_by == BY_SCHEME]

    def uniform(self, precision: Precision | None) -> Mix:
        return {layer.key: precision for layer in self.free_layers}

    def joining_at(self, precision: Precision) -> "Quantizer":
        """With another precision for the Adds and pools between convolutions, where no rule has fixed it."""
        joins = [each for each in self.layers if not each.weight and self.decisions[each.key].chosen_by == BY_SCHEME]
        return replace(self, decisions={**self.decisions, **{each.key: Choice(precision, BY_SCHEME) for each in joins}})

    def calibrated(self, mixes: Sequence[Mix], samples: Samples, device: str, progress: Progress) -> "Quantizer":
        """Ready for these mixes, and for any that gives each layer its precision from one of them."""
        wanted = [self.assign(mix) for mix in mixes]
        model = self.model.clone()
        if self.target.techniques.smoothing:
            kernel = Kernel.INTEGER_CONVOLUTION
            integer = [
                layer for layer in find_layers(model) if any(each[layer.key].kernel is kernel for each in wanted)
            ]
            equalize_convolutions(model, integer, samples, device, progress)
            RemoveUnusedNodesPass()(model)
        layers = find_layers(model)
        calibration = calibrate(model, layers, wanted, self.target, samples, device, progress)
        return replace(self, model=model, layers=layers, calibration=calibration)

    def assign(self, mix: Mix) -> Assignments:
        decisions = {
            **self.decisions,
            **{key: Choice(precision, "the automatic search") for key, precision in mix.items()},
        }
        statistics = self.calibration.statistics
        return assign_kernels(self.model.graph, self.layers, decisions, statistics, portable=self.target.portable)

    def build(self, mix: Mix, part: ir.Model | None = None, progress: Progress = silent) -> ir.Model:
        """The quantized model, or the quantized form of a stretch of it."""
        return lower(part or self.model, self.assign(mix), self.calibration, self.target, progress)
