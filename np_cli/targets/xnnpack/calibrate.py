"""From samples to everything that lowering needs to know of a program's activations."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np
from torch import fx

from np_cli.data.samples import Samples
from np_cli.formats.ranges import ChannelStatistics, RangeObserver, range_observer
from np_cli.formats.schemes import CalibrationMethod, RangeMethod
from np_cli.models.operators import Operator
from np_cli.models.program.flat import argument, constant
from np_cli.models.program.running import operator
from np_cli.models.session import Runnable
from np_cli.progress import Progress
from np_cli.quantize.graph.calibrate import Calibration
from np_cli.quantize.graph.gptq import Correlations
from np_cli.quantize.graph.kernels import Assignments, Kernel
from np_cli.quantize.graph.observe import Listener, Observer, Tap
from np_cli.quantize.graph.precision import static_range
from np_cli.quantize.graph.settings import Techniques
from np_cli.quantize.graph.smoothing import UNBALANCED, Balance, BalancedObserver, choose_balance, sample_outputs
from np_cli.targets.xnnpack.kernels import PRODUCTS, STATIC, tap
from np_cli.targets.xnnpack.layers import Layer, origin

MOST_CORRELATED_INPUTS = 1024  # their products take time and memory by the square
WORTH_A_MULTIPLY = 1.25  # how much finer a typical channel's steps must become
_MINMAX = CalibrationMethod.MINMAX
_SMOOTHING_ALONE = Techniques(outlier_channels=False)  # a float product cannot join a kernel that rounds its output

Observers = dict[tuple[Tap, RangeMethod], RangeObserver]


@dataclass(frozen=True)
class Observed:
    """One tensor may be balanced in one way as a layer's output, and in another as the next one's input."""

    inputs: Calibration = field(default_factory=Calibration)
    outputs: Calibration = field(default_factory=Calibration)


def calibrate(
    open_tapped: Callable[[Collection[str]], Runnable],
    layers: Sequence[Layer],
    wanted: Sequence[Assignments],
    techniques: Techniques,
    samples: Samples,
    progress: Progress,
) -> Observed:
    """One pass over the samples; two if a balanced tensor's range needs more than its channels' extremes."""
    statistics: dict[Tap, ChannelStatistics] = {}
    observers: Observers = {}
    correlations: dict[Tap, Correlations] = {}
    for layer, assignments in product(layers, wanted):
        kernel, precision = assignments[layer.key].kernel, assignments[layer.key].precision
        if precision is None or kernel is Kernel.LOOKUP or constant(layer.inputs[0]) is not None:
            continue
        if kernel in PRODUCTS and techniques.error_feedback and (windows := correlated_input(layer)):
            correlations[windows] = Correlations()
        for node in (*layer.inputs, layer.output) if kernel in STATIC else layer.inputs:
            statistics.setdefault(tap(layer, node), ChannelStatistics())
            if kernel in STATIC and (method := static_range(precision, layer.operator)).method is not _MINMAX:
                observers[tap(layer, node), method] = range_observer(method)
    if not statistics:
        return Observed()

    observer = Observer(open_tapped({each.tensor for each in statistics}), samples, progress)
    listeners: defaultdict[Tap, list[Listener]] = defaultdict(list)
    by_tap: list[tuple[Tap, Listener]] = [*statistics.items(), *correlations.items()]
    by_tap += ((key[0], each) for key, each in observers.items())
    for each, listener in by_tap:
        listeners[each].append(listener)
    observer.run(listeners, "Calibrating")

    static = [layer for layer in layers if any(each[layer.key].kernel in STATIC for each in wanted)]
    before = _balance_inputs(layers, wanted, statistics) if techniques.smoothing else {}
    after = _balance_outputs(static, statistics) if techniques.smoothing else {}
    again: defaultdict[Tap, list[Listener]] = defaultdict(list)
    sides = []
    for balances in (before, after):
        own = {key: range_observer(key[1]) for key in observers if key[0] in balances}
        for (each, _), ranges in own.items():
            again[each].append(BalancedObserver(balances[each], ranges))
        sides.append(Calibration(statistics, balances, observers | own, correlations))
    if again:
        observer.run(again, "Calibrating the smoothed tensors")
    return Observed(*sides)


def correlated_input(layer: Layer) -> Tap | None:
    """For the layers where error feedback is cheap."""
    shape = constant(layer.weight).shape
    if shape[1:].numel() > MOST_CORRELATED_INPUTS or is_shared(layer):
        return None
    if layer.operator is Operator.LINEAR:
        return tap(layer, layer.inputs[0])
    is_plain = layer.operator is Operator.CONV and layer.groups == 1 and {*argument(layer.head, "dilation")} <= {1}
    return Tap(layer.inputs[0].name, 1, tuple(shape[2:])) if is_plain else None


def is_shared(layer: Layer) -> bool:
    """Such a weight is stored once only while all its layers round it alike."""
    return layer.weight is not None and len(layer.weight.users) > 1


def _balance_inputs(
    layers: Sequence[Layer], wanted: Sequence[Assignments], statistics: Mapping[Tap, ChannelStatistics]
) -> dict[Tap, Balance]:
    readers: defaultdict[Tap, list[Layer]] = defaultdict(list)
    for layer in layers:
        if layer.operator is Operator.LINEAR and any(each[layer.key].kernel in PRODUCTS for each in wanted):
            readers[tap(layer, layer.inputs[0])].append(layer)
    balances = {}
    for each, own in readers.items():
        if each in statistics and statistics[each].is_usable and not any(map(is_shared, own)):
            weight = np.concatenate([sample_outputs(layer.rows()) for layer in own])
            # Beside XNNPACK's product, its multiplication takes too little time to weigh against any gain.
            balance = choose_balance(statistics[each], weight, _SMOOTHING_ALONE, smoothing_is_free=True)
            if balance.factors is not None:
                balances[each] = balance
    return balances


def _balance_outputs(static: Sequence[Layer], statistics: Mapping[Tap, ChannelStatistics]) -> dict[Tap, Balance]:
    """XNNPACK's static kernels round their outputs too. Where those go back to float, a multiplication there gives
    each channel a scale of its own."""
    given = {layer.output for layer in static}
    passed_on: set[fx.Node | None] = {
        origin(node, given) for layer in static if layer.operator is not Operator.LINEAR for node in layer.inputs
    }
    balances = {}
    for layer in static:
        seen = statistics.get(tap(layer, layer.output))
        is_bounded = any(operator(node) != "relu" for node in layer.nodes[1:])
        if layer.weight is None or layer.output in passed_on or is_bounded or not seen or not seen.is_usable:
            continue
        if (balance := _evening(seen)) is not UNBALANCED:
            balances[tap(layer, layer.output)] = balance
    return balances


def _evening(seen: ChannelStatistics) -> Balance:
    """The factors follow each channel's second-largest sample, so that the range allows for a stranger."""
    reach = seen.second_reach
    if not reach.any():
        return UNBALANCED

    def typical_step(balance: Balance) -> float:
        factors = 1.0 if balance.factors is None else np.exp(np.log(balance.factors).mean()) * WORTH_A_MULTIPLY
        return float(balance.extremes(seen).with_zero().width * factors)

    floors = np.quantile(reach[reach > 0], [0.5, 0.1, 0])
    evened = [Balance((np.maximum(reach, floor) / floor).astype(np.float32), UNBALANCED.outliers) for floor in floors]
    return min(UNBALANCED, *evened, key=typical_step)
