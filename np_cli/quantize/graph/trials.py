"""One module at a time: the damage that a precision does to the outputs, and the time that it takes."""

import math
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from np_cli.data.samples import Batch, Samples, Tensors
from np_cli.formats.precision import Precision
from np_cli.models.fidelity import Fidelity
from np_cli.models.onnx.layers import Layer
from np_cli.models.operators import Operator
from np_cli.models.session import Runnable
from np_cli.progress import Progress
from np_cli.quantize.graph.decide import Unit
from np_cli.quantize.graph.kernels import Kernel
from np_cli.quantize.graph.observe import open_session
from np_cli.quantize.graph.quantizer import Quantizer
from np_cli.quantize.graph.settings import DamageMetric
from np_cli.targets.onnxruntime.segments import Segments

AnyUnit = TypeVar("AnyUnit", bound=Unit)
Options = Mapping[AnyUnit, Sequence[Precision | None]]
Trial = tuple[AnyUnit, Precision | None]

_RUINED = 1e30  # an output that is not finite; finite itself, so that damages can be subtracted
_TIMING_ROUNDS = 9
TIMING_NOISE = 0.02  # of the timed stretch


@dataclass(frozen=True)
class Damage:
    """Summed over the outputs. Each measure adds up over modules too, while their errors are small and independent."""

    noise: float = 0.0  # its power, as a share of the signal's
    mse: float = 0.0
    kld: float = 0.0

    @classmethod
    def of(cls, fidelity: Fidelity) -> "Damage":
        outputs = [output for output in fidelity.results().values() if output.reference_finite]
        sums = (
            sum(10 ** (-each.snr / 10) for each in outputs),
            sum(each.mse for each in outputs),
            sum(each.kld for each in outputs),
        )
        return cls(*(min(total, _RUINED) for total in sums))

    def by(self, metric: DamageMetric) -> float:
        return {DamageMetric.SNR: self.noise, DamageMetric.MSE: self.mse, DamageMetric.KLD: self.kld}[metric]

    @property
    def snr(self) -> float:
        return -10 * math.log10(max(self.noise, 1e-20))


def measure_damage(
    quantizer: Quantizer, options: Options[Layer], samples: Samples, device: str, progress: Progress
) -> dict[Trial[Layer], Damage]:
    """With everything else in float. Only the activations at one cut of the graph are held at a time."""
    activity, segments = "Measuring each module's damage", Segments(quantizer.model, quantizer.layers)
    progress(activity, 0, len(options))
    floats = [open_session(segments.model(index, index), device) for index in range(len(segments))]

    def outputs(tensors: Tensors, first: int) -> Tensors:
        for index in range(first, len(segments)):
            tensors = segments.advance(tensors, floats[index], index)
        return tensors

    batches = list(samples.batches())
    cached: list[Tensors] = [batch.inputs for batch in batches]
    expected = [batch.judged(outputs(batch.inputs, 0)) for batch in batches]
    all_float: dict[str, Precision | None] = dict.fromkeys(quantizer.decisions)
    damages: dict[Trial[Layer], Damage] = {}
    done = 0
    for index in range(len(segments)):
        part = segments.model(index, index)
        for layer in [layer for layer in options if segments.index_of(layer) == index]:
            for alike in _alike(quantizer, layer, options[layer]):
                fidelity = Fidelity()
                if alike[0] is not None:
                    session = open_session(quantizer.build(all_float | {layer.key: alike[0]}, part), device)
                    for batch, tensors, reference in zip(batches, cached, expected, strict=True):
                        found = outputs(segments.advance(tensors, session, index), index + 1)
                        fidelity.update(reference, batch.judged(found), batch)
                damages |= {(layer, precision): Damage.of(fidelity) for precision in alike}
            progress(activity, done := done + 1, len(options))
        cached = [segments.advance(tensors, floats[index], index) for tensors in cached]
    return damages


def measure_time(
    quantizer: Quantizer, options: Options[Layer], batch: Batch, device: str, progress: Progress
) -> dict[Trial[Layer], float]:
    """The seconds that each option adds to the layer's first, among neighbours that keep their first options.
    So it counts the conversions that the change brings, and the fusions that it breaks."""
    activity, segments = "Timing each module", Segments(quantizer.model, quantizer.layers)
    progress(activity, 0, len(options))
    usual = {layer.key: precisions[0] for layer, precisions in options.items()}
    at_cut: list[Tensors] = [batch.inputs]
    seconds: dict[Trial[Layer], float] = {}
    done = 0
    for index in range(len(segments)):
        layers = [layer for layer in options if segments.index_of(layer) == index]
        # A convolution hands integers to its neighbours, so they must be there to be timed.
        reach = int(any(layer.operator is Operator.CONV for layer in layers))
        first, last = max(index - reach, 0), min(index + reach, len(segments) - 1)
        part = segments.model(first, last)
        base = open_session(quantizer.build(usual, part), device)
        inputs = {spec.name: at_cut[first][spec.name] for spec in base.inputs}
        for layer in layers:
            same, *others = _alike(quantizer, layer, options[layer])
            seconds |= {(layer, precision): 0.0 for precision in same}
            for alike in others:
                changed = open_session(quantizer.build(usual | {layer.key: alike[0]}, part), device)
                seconds |= dict.fromkeys([(layer, each) for each in alike], _extra_seconds(base, changed, inputs))
            progress(activity, done := done + 1, len(options))
        at_cut.append(segments.advance(at_cut[index], open_session(segments.model(index, index), device), index))
        if index:
            at_cut[index - 1] = {}
    return seconds


def _alike(quantizer: Quantizer, layer: Layer, precisions: Sequence[Precision | None]) -> list[list[Precision | None]]:
    """Groups the precisions that lower a layer to the same thing, as static and dynamic do an embedding."""
    groups: dict[Hashable, list[Precision | None]] = {}
    for precision in precisions:
        assignment = quantizer.assign({layer.key: precision})[layer.key]
        form: Hashable = assignment.precision
        if assignment.precision is not None and assignment.kernel in (Kernel.STORED, Kernel.LOOKUP):
            form = assignment.precision.weights, assignment.precision.weight_range
        groups.setdefault(form, []).append(precision)
    return list(groups.values())


def _extra_seconds(base: Runnable, changed: Runnable, inputs: Tensors) -> float:
    """From the best of interleaved runs. A difference lost in the noise counts as a small cost, never as a gain."""
    best = [math.inf, math.inf]
    for _ in range(_TIMING_ROUNDS):
        for index, session in enumerate((base, changed)):
            start = time.perf_counter()
            session.run(inputs)
            best[index] = min(best[index], time.perf_counter() - start)
    extra, noise = best[1] - best[0], TIMING_NOISE * best[0]
    return extra if extra < -5 * noise else max(extra, noise / 2)
