"""From samples to everything that lowering needs to know of the activations."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from np_cli.formats.integer_arrays import IntegerWeight, QuantParams
from np_cli.formats.precision import Precision
from np_cli.formats.ranges import ChannelStatistics, Range, RangeObserver, range_observer
from np_cli.formats.schemes import CalibrationMethod, RangeMethod
from np_cli.models.layers import Layer
from np_cli.models.operators import Operator
from np_cli.quantize.graph.gptq import Hessian, gptq_round
from np_cli.quantize.graph.observe import Activations, Listener, Tap, input_taps
from np_cli.quantize.graph.precision import static_range
from np_cli.quantize.graph.smoothing import NO_SMOOTHING, Smoothing

_HEADROOM, _MOST_HEADROOM = 8, 0.5  # as shares of a range; the first is divided by the root of the number of tokens

Statistics = Mapping[Tap, ChannelStatistics]
Smoothings = Mapping[Tap, Smoothing]


@dataclass(frozen=True)
class Calibration:
    statistics: dict[Tap, ChannelStatistics] = field(default_factory=dict)
    ranges: dict[tuple[Tap, RangeMethod], RangeObserver] = field(default_factory=dict)
    hessians: dict[Tap, Hessian] = field(default_factory=dict)
    smoothings: Smoothings = field(default_factory=dict)

    def request(self, tap: Tap, method: RangeMethod | None) -> None:
        """Has `collect` gather a tensor's statistics, and what a static range by that method needs."""
        self.statistics[tap] = ChannelStatistics()
        if method and method.method is not CalibrationMethod.MINMAX:
            self.ranges[tap, method] = range_observer(method)

    def collect(self, activations: Activations) -> None:
        listeners: defaultdict[Tap, list[Listener]] = defaultdict(list)
        for tap, statistics in self.statistics.items():
            listeners[tap].append(statistics)
        for (tap, _), observer in self.ranges.items():
            listeners[tap].append(observer)
        for tap, hessian in self.hessians.items():
            listeners[tap].append(hessian)
        activations.run(listeners, "Calibrating")

    def smoothed(self, sides: Sequence[Smoothings], activations: Activations) -> list["Calibration"]:
        """This calibration under each set of smoothings. A range that needs more than the extremes is measured anew."""
        listeners: defaultdict[Tap, list[Listener]] = defaultdict(list)
        results = []
        for smoothings in sides:
            ranges = {(tap, method): range_observer(method) for tap, method in self.ranges if tap in smoothings}
            for (tap, _), observer in ranges.items():
                listeners[tap].append(_SmoothedRange(smoothings[tap], observer))
            results.append(replace(self, ranges=self.ranges | ranges, smoothings=smoothings))
        if listeners:
            activations.run(listeners, "Calibrating the smoothed tensors")
        return results

    def smoothing(self, tap: Tap) -> Smoothing:
        return self.smoothings.get(tap, NO_SMOOTHING)

    def quant_params(self, tap: Tap, layer: Layer, precision: Precision) -> QuantParams:
        """The scale and zero point of one of a static layer's tensors."""
        return QuantParams.covering(self.range(tap, static_range(precision, layer.operator)))

    def range(self, tap: Tap, method: RangeMethod) -> Range:
        """The range of the tensor as the integer kernel gets it, after smoothing."""
        if method.method is CalibrationMethod.MINMAX:
            return self.smoothing(tap).extremes(self.statistics[tap])
        return self.ranges[tap, method].range()

    def range_with_headroom(self, tap: Tap) -> Range:
        """Wider than the extremes, the more so the fewer tokens they came from: other texts will exceed them."""
        statistics = self.statistics[tap]
        widening = 1 + min(_MOST_HEADROOM, _HEADROOM / math.sqrt(statistics.count))
        low, high = self.smoothing(tap).extremes(statistics).with_zero()
        return Range(widening * low, widening * high)

    def hessian(self, layer: Layer) -> np.ndarray | None:
        """The Hessian of a layer's inputs, if enough of them were collected."""
        tap = hessian_tap(layer)
        found = self.hessians.get(tap) if tap else None
        return found.matrix if found and found.is_usable else None

    def with_gptq(
        self, layer: Layer, rows: np.ndarray, nearest: IntegerWeight, smoothing: Smoothing = NO_SMOOTHING
    ) -> IntegerWeight:
        """The weight rounded again by GPTQ, or `nearest` where there is no Hessian."""
        if (hessian := self.hessian(layer)) is None or not (hessian := smoothing.integer_hessian(hessian)).any():
            return nearest
        return gptq_round(rows, nearest, hessian)


def hessian_tap(layer: Layer) -> Tap | None:
    """The rows that a linear layer or a plain convolution multiplies by its weight."""
    if layer.weight_shape is None:
        return None
    if layer.operator is Operator.LINEAR:
        return input_taps(layer)[0]
    is_plain = layer.operator is Operator.CONV and layer.groups == 1 and not layer.is_dilated
    return replace(input_taps(layer)[0], window=layer.weight_shape[2:]) if is_plain else None


@dataclass(frozen=True)
class _SmoothedRange:
    smoothing: Smoothing
    observer: RangeObserver

    def update(self, rows: np.ndarray) -> None:
        self.observer.update(self.smoothing.integer_input(rows))
