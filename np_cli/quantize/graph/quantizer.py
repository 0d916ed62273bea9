"""A prepared model, from which any mix of precisions can be built. Each target fills in what is particular to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Generic, Self

import numpy as np

from np_cli.data.samples import Batch, Samples
from np_cli.formats.precision import Precision
from np_cli.formats.ranges import ChannelStatistics
from np_cli.measure.ruin import Findings
from np_cli.models.layers import AnyLayer, Member, Shape
from np_cli.models.operators import Operator
from np_cli.models.session import Runnable
from np_cli.progress import Progress
from np_cli.quantize.graph import equalize
from np_cli.quantize.graph.calibrate import Calibration, hessian_tap
from np_cli.quantize.graph.decide import BY_SCHEME, Decision, Decisions
from np_cli.quantize.graph.gptq import Hessian
from np_cli.quantize.graph.kernels import CONVOLUTIONS, STATIC_KERNELS, Assignment, Assignments
from np_cli.quantize.graph.observe import Activations, Tap, output_tap
from np_cli.quantize.graph.precision import static_range
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.quantize.graph.trials import LayerOption, Options, OutputError
from np_cli.summaries.graph_quantize import Kernel, LogitsCheck, OutputCheck, QuantizeSummary

Mix = Mapping[str, Precision | None]
"""The layers that depart from the settings' own decisions, by `Layer.key`."""


@dataclass(frozen=True)
class KeptModule:
    """One that an earlier step quantized, whose integers stay as they are."""

    operator: Operator
    shape: Shape
    scheme: str


@dataclass(frozen=True)
class Lowered:
    """What a target says of the file that it wrote and checked."""

    check: OutputCheck | LogitsCheck
    findings: Findings
    output_snrs: Mapping[str, float | None]  # by `Layer.key`
    complete: Callable[[QuantizeSummary], QuantizeSummary]  # adds the target's own fields
    cause: str | None = None  # of ruin, if the target can tell
    file_bytes: tuple[int, int] | None = None  # of the source and the result, where the two can be compared


@dataclass(frozen=True)
class Quantizer(ABC, Generic[AnyLayer]):
    settings: QuantizeSettings
    layers: Sequence[AnyLayer]
    float_modules: Mapping[Member, str]  # those that are always in float, such as norms, with their operators
    decisions: Decisions
    kept: Mapping[Member, KeptModule] = field(default_factory=dict, kw_only=True)
    calibration: Calibration = field(default_factory=Calibration, kw_only=True)

    @property
    def free_layers(self) -> list[AnyLayer]:
        """The layers that can be quantized, and whose precision no rule has fixed."""
        free = (layer for layer in self.layers if self.decisions[layer.key].chosen_by == BY_SCHEME)
        return [layer for layer in free if layer.has_weight and not layer.obstacle]

    def uniform(self, precision: Precision | None) -> Mix:
        return {layer.key: precision for layer in self.free_layers}

    def with_joins_at(self, precision: Precision) -> Self:
        """With another precision for the Adds and pools between convolutions, where no rule has fixed it."""
        joins = (layer.key for layer in self.layers if not layer.has_weight)
        free = {key: Decision(precision, BY_SCHEME) for key in joins if self.decisions[key].chosen_by == BY_SCHEME}
        return replace(self, decisions={**self.decisions, **free})

    def assign(self, mix: Mix) -> Assignments:
        """Before calibration, the most that can be in integers; after it, less whatever the ranges rule out."""
        assigned = {}
        for layer in self.layers:
            decision = (
                Decision(mix[layer.key], "the automatic search") if layer.key in mix else self.decisions[layer.key]
            )
            if layer.obstacle or decision.precision is None:
                reason = layer.obstacle or f"because of {decision.chosen_by}"
                assigned[layer.key] = Assignment(Kernel.FLOAT, reason=reason)
            else:
                assigned[layer.key] = self.kernel_for(layer, decision.precision)
        self.keep_joins_between_convolutions(assigned)
        return assigned

    def calibrated(self, mixes: Sequence[Mix], samples: Samples, progress: Progress) -> Self:
        """Ready for these mixes, and for any that gives each layer its precision from one of them."""
        if samples.is_random:
            return self
        wanted = [self.assign(mix) for mix in mixes]
        ready = self._equalized(wanted, samples, progress) if self.settings.techniques.smoothing else self
        calibration = ready._requests(wanted)
        if not calibration.statistics:
            return ready
        with ready.observing(calibration.statistics, samples, progress) as activations:
            calibration.collect(activations)
            return ready.smoothed(calibration, wanted, activations)

    def lowered_alike(self, layer: AnyLayer, precisions: Sequence[Precision | None]) -> list[list[Precision | None]]:
        """The precisions, in groups that lower the layer to the same thing."""
        groups: dict[object, list[Precision | None]] = {}
        for precision in precisions:
            groups.setdefault(self.assign({layer.key: precision})[layer.key].lowered_form, []).append(precision)
        return list(groups.values())

    def sensitivity_samples(self, samples: Samples, count: int) -> Samples:
        return samples.take(count)

    def _equalized(self, wanted: Sequence[Assignments], samples: Samples, progress: Progress) -> Self:
        copy = self.copy()
        convolutions = [
            layer for layer in copy.layers if any(each[layer.key].kernel in CONVOLUTIONS for each in wanted)
        ]
        if not (readers := copy.equalizable(convolutions)):
            return copy
        statistics = {output_tap(layer): ChannelStatistics() for layer in readers}
        with copy.observing(statistics, samples.take(equalize.SAMPLES), progress) as activations:
            activations.run({tap: [each] for tap, each in statistics.items()}, "Measuring channels")
        factors = {layer: equalize.channel_factors(statistics[output_tap(layer)]) for layer in readers}
        return copy.rescaled([(layer, each, readers[layer]) for layer, each in factors.items() if each is not None])

    def _requests(self, wanted: Sequence[Assignments]) -> Calibration:
        calibration, most_inputs = Calibration(), self.settings.kernels.most_gptq_inputs
        for layer, assignments in product(self.layers, wanted):
            assignment = assignments[layer.key]
            if assignment.precision is None or not (taps := self.observed_taps(layer, assignment)):
                continue
            is_static = assignment.kernel in STATIC_KERNELS
            for tap in taps:
                calibration.request(tap, static_range(assignment.precision, layer.operator) if is_static else None)
            rows = hessian_tap(layer) if self.settings.techniques.error_feedback else None
            if rows and layer.fan_in <= most_inputs and self.uses_gptq(layer):
                calibration.hessians[rows] = Hessian()
        return calibration

    # Deciding

    @abstractmethod
    def kernel_for(self, layer: AnyLayer, precision: Precision) -> Assignment: ...

    @abstractmethod
    def keep_joins_between_convolutions(self, assigned: dict[str, Assignment]) -> None:
        """An integer Add or pool only pays where it saves a round trip through float. This returns the others to
        float, so masks, residual streams and a detector's last joins are never quantized."""

    # Calibrating

    @abstractmethod
    def copy(self) -> Self:
        """With a graph of its own, which may be changed."""

    @abstractmethod
    def equalizable(self, convolutions: Sequence[AnyLayer]) -> Mapping[AnyLayer, Sequence[AnyLayer]]:
        """Maps a convolution to its readers, if all of those are among these convolutions too."""

    @abstractmethod
    def rescaled(self, pairs: Sequence[tuple[AnyLayer, np.ndarray, Sequence[AnyLayer]]]) -> Self:
        """Divides each convolution's output channels by the factors, and multiplies its readers' weights by them."""

    @abstractmethod
    def observed_taps(self, layer: AnyLayer, assignment: Assignment) -> list[Tap]:
        """The tensors whose statistics lowering this layer needs."""

    @abstractmethod
    def uses_gptq(self, layer: AnyLayer) -> bool: ...

    @abstractmethod
    def observing(
        self, taps: Collection[Tap], samples: Samples, progress: Progress
    ) -> AbstractContextManager[Activations]: ...

    @abstractmethod
    def smoothed(self, calibration: Calibration, wanted: Sequence[Assignments], activations: Activations) -> Self:
        """With this calibration, and the smoothings that it suggests."""

    # Searching

    @abstractmethod
    def measure_errors(
        self, options: Options[AnyLayer], samples: Samples, progress: Progress
    ) -> Mapping[LayerOption[AnyLayer], OutputError]:
        """The error at the outputs under each option, with every other layer in float."""

    @abstractmethod
    def measure_seconds(
        self, options: Options[AnyLayer], batch: Batch, progress: Progress
    ) -> Mapping[LayerOption[AnyLayer], float]:
        """What each option adds to the time of its layer's first."""

    @abstractmethod
    def open_source(self) -> Runnable: ...

    @abstractmethod
    def open_mix(self, mix: Mix) -> Runnable:
        """It may emulate the target, where lowering for it is slow."""

    # Lowering

    def open_lowered(self, mix: Mix, progress: Progress) -> Runnable:
        """In the target's own runtime."""
        return self.open_mix(mix)

    @abstractmethod
    def lower(self, mix: Mix, destination: Path, samples: Samples, progress: Progress) -> Lowered:
        """Writes the model, and checks it. Raises StepError if it cannot be used at all."""
