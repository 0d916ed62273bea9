"""From samples to everything that lowering needs to know of the activations."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np
import onnx_ir as ir

from np_cli.data.samples import Samples
from np_cli.formats.integer_arrays import IntegerWeight
from np_cli.formats.ranges import ChannelStatistics, Range, RangeObserver, range_observer
from np_cli.formats.schemes import CalibrationMethod, RangeMethod
from np_cli.models.onnx.constants import stored
from np_cli.models.onnx.layers import Layer, is_dilated
from np_cli.models.operators import Operator
from np_cli.progress import Progress
from np_cli.quantize.graph.gptq import Correlations, round_with_feedback
from np_cli.quantize.graph.kernels import ONE_INPUT_RANGE, Assignments, Kernel, Statistics, taps
from np_cli.quantize.graph.observe import Listener, Tap, observing
from np_cli.quantize.graph.precision import static_range
from np_cli.quantize.graph.smoothing import UNBALANCED, Balance, BalancedObserver, choose_balance, sample_outputs
from np_cli.targets.onnxruntime.lower_weights import Target

MOST_CORRELATED_INPUTS = 768  # their products take time and memory by the square
HEADROOM, MOST_HEADROOM = 8, 0.5  # as shares of a range; the first is divided by the root of the number of tokens


@dataclass(frozen=True)
class Calibration:
    statistics: Statistics = field(default_factory=dict)
    balances: Mapping[Tap, Balance] = field(default_factory=dict)
    observers: Mapping[tuple[Tap, RangeMethod], RangeObserver] = field(default_factory=dict)
    correlations: Mapping[Tap, Correlations] = field(default_factory=dict)

    def balance(self, tap: Tap) -> Balance:
        return self.balances.get(tap, UNBALANCED)

    def rounded(
        self, layer: Layer, rows: np.ndarray, nearest: IntegerWeight, balance: Balance = UNBALANCED
    ) -> IntegerWeight:
        """Better than to the nearest level, where it is known how the layer's inputs move together."""
        tap = _correlated_input(layer, any_product=True)
        seen = self.correlations.get(tap) if tap else None
        if seen is None or not seen.is_usable or not (products := balance.integer_products(seen.products)).any():
            return nearest
        return round_with_feedback(rows, nearest, products)

    def range_with_headroom(self, tap: Tap) -> Range:
        """Wider than the extremes, the more so the fewer tokens they came from: other texts will pass them."""
        seen = self.statistics[tap]
        room = 1 + min(MOST_HEADROOM, HEADROOM / math.sqrt(seen.count))
        return Range(*(room * end for end in self.balance(tap).extremes(seen).with_zero()))

    def range(self, tap: Tap, method: RangeMethod) -> Range:
        """Of the tensor as the integer kernel gets it, after balancing."""
        if method.method is CalibrationMethod.MINMAX:
            return self.balance(tap).extremes(self.statistics[tap])
        return self.observers[tap, method].range()


def calibrate(
    model: ir.Model,
    layers: Sequence[Layer],
    wanted: Sequence[Assignments],
    target: Target,
    samples: Samples,
    device: str,
    progress: Progress,
) -> Calibration:
    """One pass over the samples; two if a balanced input's range needs more than its channels' extremes."""
    techniques = target.techniques
    balancing = techniques.smoothing or techniques.outlier_channels
    statistics: dict[Tap, ChannelStatistics] = {}
    observers: dict[tuple[Tap, RangeMethod], RangeObserver] = {}
    correlations: dict[Tap, Correlations] = {}
    readers: defaultdict[Tap, list[Layer]] = defaultdict(list)
    for layer, assignments in product(layers, wanted):
        kernel, precision = assignments[layer.key].kernel, assignments[layer.key].precision
        helped = balancing or techniques.bias_correction or techniques.error_feedback
        if precision is None or layer.head.graph is not model.graph or not (precision.is_static or helped):
            continue
        windows = _correlated_input(layer, any_product=target.generates) if taps(layer, kernel) else None
        if techniques.error_feedback and windows:
            correlations[windows] = Correlations()
        for tap in taps(layer, kernel):
            statistics[tap] = ChannelStatistics()
            method = static_range(precision, layer.operator)
            if kernel is not Kernel.DYNAMIC_PRODUCT and method.method is not CalibrationMethod.MINMAX:
                observers[tap, method] = range_observer(method)
            if kernel in ONE_INPUT_RANGE and layer not in readers[tap]:
                readers[tap].append(layer)
    if not statistics:
        return Calibration()

    with observing(model, list(statistics), samples, device, progress) as observer:
        listeners: dict[Tap, list[Listener]] = {tap: [channels] for tap, channels in statistics.items()}
        for (tap, _), ranges in observers.items():
            listeners[tap].append(ranges)
        for tap, products in correlations.items():
            listeners.setdefault(tap, []).append(products)
        observer.run(listeners, "Calibrating")

        balances = _balance_inputs(readers, statistics, target) if balancing else {}
        again: defaultdict[Tap, list[Listener]] = defaultdict(list)
        for tap, method in [key for key in observers if key[0] in balances]:
            observers[tap, method] = range_observer(method)
            again[tap].append(BalancedObserver(balances[tap], observers[tap, method]))
        if again:
            observer.run(again, "Calibrating the smoothed inputs")
    return Calibration(statistics, balances, observers, correlations)


def scalable_norm(value: ir.Value, readers: Sequence[Layer]) -> ir.Node | None:
    """The norm that gives a value, if only these layers read it, so that its gain can take a smoothing."""
    norm, heads = value.producer(), {layer.head for layer in readers}
    if norm is None or norm.domain or norm.op_type not in ("LayerNormalization", "RMSNormalization"):
        return None
    if value.is_graph_output() or any(use.node not in heads and use.node.op_type != "Shape" for use in value.uses()):
        return None
    parameters = [stored(each) for each in norm.inputs[1:] if each is not None]
    by_channel = all(each and len(each.shape) == 1 and each.dtype is ir.DataType.FLOAT for each in parameters)
    return norm if by_channel else None


def _correlated_input(layer: Layer, *, any_product: bool) -> Tap | None:
    """For the layers where error feedback is cheap and gains much: small convolutions, and a model's first product."""
    if layer.weight is None:
        return None
    source, attributes = layer.inputs[0], layer.head.attributes
    if layer.operator is Operator.CONV:
        plain = attributes.get_int("group", 1) == 1 and not is_dilated(layer.head)
        small = math.prod(layer.weight.shape[1:]) <= MOST_CORRELATED_INPUTS
        return Tap(str(source.name), 1, layer.weight.shape[2:]) if plain and small else None
    given: ir.Value | None = source
    while given is not None and (move := given.producer()) and move.op_type in ("Reshape", "Transpose"):
        given = move.inputs[0]
    inputs = layer.weight.shape[attributes.get_int("transB", 0)]
    wanted = any_product or (given and given.is_graph_input())
    return Tap(str(source.name), -1) if wanted and inputs <= MOST_CORRELATED_INPUTS else None


def _balance_inputs(
    readers: Mapping[Tap, Sequence[Layer]], statistics: Statistics, target: Target
) -> dict[Tap, Balance]:
    # A weight that meets several inputs would need a copy for each one's balance, and the file would grow.
    inputs_met = Counter(source for layers in readers.values() for source in _weights(layers))
    balances = {}
    for tap, layers in readers.items():
        if statistics[tap].is_usable and all(inputs_met[source] == 1 for source in _weights(layers)):
            weight = np.concatenate([sample_outputs(layer.rows()) for layer in layers])
            free = scalable_norm(layers[0].inputs[0], layers) is not None
            balance = choose_balance(
                statistics[tap], weight, target.techniques, smoothing_is_free=free, generates=target.generates
            )
            if balance.factors is not None or balance.outliers.size:
                balances[tap] = balance
    return balances


def _weights(layers: Sequence[Layer]) -> set[ir.Value]:
    return {layer.weight.source for layer in layers if layer.weight is not None}
