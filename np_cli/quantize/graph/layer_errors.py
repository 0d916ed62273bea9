"""How far each layer's output is from the float model's, with the error of every layer before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from np_cli.data.samples import Samples
from np_cli.models.error_measures import snr_db
from np_cli.models.onnx.layers import Layer
from np_cli.models.operators import Operator
from np_cli.progress import Progress
from np_cli.quantize.graph.listing import ModuleRow
from np_cli.quantize.graph.observe import Observer, Tap, observing
from np_cli.quantize.graph.quantizer import Quantizer

TRACED_SAMPLES = 2
_MOST_POSITIONS = 256  # of a sample, evenly spaced, since every layer's are held at once
_CONVOLUTIONS = (Operator.CONV, Operator.CONV_TRANSPOSE)


@dataclass(frozen=True)
class LayerRow(ModuleRow):
    output_snr_db: float | None  # None where there is no weight, or a fused kernel keeps the output to itself


@dataclass
class _Recording:
    samples: list[np.ndarray] = field(default_factory=list)

    def update(self, rows: np.ndarray) -> None:
        self.samples.append(rows[:: -(-len(rows) // _MOST_POSITIONS)].copy())


Recordings = dict[Tap, _Recording]


def with_errors(
    rows: Sequence[ModuleRow],
    quantizer: Quantizer,
    lowered: ir.Model,
    samples: Samples,
    device: str,
    progress: Progress,
) -> list[LayerRow]:
    """`lowered` is what the quantizer built."""
    surviving = {value.name for node in lowered.graph for value in node.outputs}
    taps = {
        layer: Tap(str(layer.output.name), 1 if layer.operator in _CONVOLUTIONS else -1)
        for layer in quantizer.layers
        if layer.output.name in surviving and layer.head.graph is quantizer.model.graph and _is_float32(layer)
    }
    by_tap = output_snrs(quantizer.model, lowered, list(taps.values()), samples, device, progress)
    return rows_with(rows, {member.id: by_tap[tap] for layer, tap in taps.items() for member in layer.members})


def rows_with(rows: Sequence[ModuleRow], snrs: Mapping[int, float | None]) -> list[LayerRow]:
    return [LayerRow(**vars(row), output_snr_db=snrs.get(row.id) if row.shape else None) for row in rows]


def output_snrs(
    before: ir.Model, after: ir.Model, taps: Sequence[Tap], samples: Samples, device: str, progress: Progress
) -> dict[Tap, float | None]:
    """Of float32 tensors that both models have. They are loaded one after the other."""

    def recorded(model: ir.Model) -> Recordings:
        with observing(model, taps, samples.take(TRACED_SAMPLES), device, progress) as observer:
            return record(observer, taps)

    return snrs_between(recorded(before), recorded(after)) if taps else {}


def record(observer: Observer, taps: Sequence[Tap]) -> Recordings:
    recordings = {tap: _Recording() for tap in taps}
    observer.run({tap: [each] for tap, each in recordings.items()}, "Measuring each layer's error")
    return recordings


def snrs_between(expected: Recordings, actual: Recordings) -> dict[Tap, float | None]:
    return {tap: _snr(expected[tap], actual[tap]) for tap in expected}


def _is_float32(layer: Layer) -> bool:
    return layer.weight is not None and (layer.output.dtype or layer.weight.source.dtype) is ir.DataType.FLOAT


def _snr(expected: _Recording, actual: _Recording) -> float | None:
    """None where shapes follow values, as after a detector's threshold, or where a value is not finite."""
    if not expected.samples or [each.shape for each in expected.samples] != [each.shape for each in actual.samples]:
        return None
    wanted, found = (np.concatenate(each.samples, axis=None, dtype=np.float64) for each in (expected, actual))
    if not (np.isfinite(wanted).all() and np.isfinite(found).all()):
        return None
    return round(snr_db(np.square(wanted).sum(), np.square(found - wanted).sum()), 2)
