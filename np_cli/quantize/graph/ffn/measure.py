"""The range and the typical size of activations, measured with none of them rounded."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from np_cli.data.samples import Samples
from np_cli.formats.ranges import Extremes, LeastSquaresRange, Range
from np_cli.progress import Progress
from np_cli.quantize.graph.ffn.pairs import input_rounding
from np_cli.quantize.graph.ffn.parameters import parameter
from np_cli.quantize.graph.observe import Tap, observing


@dataclass(frozen=True)
class ActivationRange:
    extremes: Range
    for_int8: Range  # with the least squared error
    typical: float  # the median magnitude, zeros aside


def unrounded(model: ir.Model) -> ir.Model:
    """A copy whose activations stay in float. Its weights are as they were."""
    copy = model.clone()
    for node in copy.graph:
        for index, value in enumerate(node.inputs):
            if value is not None and (now := input_rounding(value)).roundings and not parameter(value):
                node.replace_input_with(index, now.source)
    RemoveUnusedNodesPass()(copy)
    return copy


def measure(
    model: ir.Model, values: Iterable[ir.Value], samples: Samples, device: str, progress: Progress
) -> dict[ir.Value, ActivationRange]:
    """Leaves out a value that was always empty, or that no range can hold."""
    listeners = {value: (Extremes(), LeastSquaresRange()) for value in values}
    if not listeners:
        return {}
    taps = {Tap(str(value.name), -1): pair for value, pair in listeners.items()}
    with observing(unrounded(model), list(taps), samples, device, progress) as observer:
        observer.run(taps, "Calibrating")
    spreads = {}
    for value, (extremes, histogram) in listeners.items():
        with np.errstate(invalid="ignore"):
            centres, counts = histogram.bins()
        if centres.size and np.isfinite(centres).all() and np.isfinite(np.float32(extremes.range().width / 2)):
            sizes, weights = np.abs(centres[centres != 0]), counts[centres != 0]
            typical = np.quantile(sizes, 0.5, weights=weights, method="inverted_cdf") if sizes.size else 1
            spreads[value] = ActivationRange(extremes.range(), histogram.range(), float(typical))
    return spreads
