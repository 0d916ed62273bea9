"""Smoothing a program's tensors. One may be smoothed in one way as an output, and in another as the next input."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from torch import fx

from np_cli.formats.ranges import ChannelStatistics
from np_cli.models.operators import Operator
from np_cli.models.program.running import operator
from np_cli.quantize.graph.calibrate import Smoothings, Statistics
from np_cli.quantize.graph.observe import Tap, input_taps, output_tap
from np_cli.quantize.graph.settings import Techniques
from np_cli.quantize.graph.smoothing import NO_SMOOTHING, Smoothing, choose_smoothing
from np_cli.targets.xnnpack.layers import ProgramLayer, origin

_WORTH_A_MULTIPLY = 1.25  # how much finer a typical channel's steps must become
_SMOOTHQUANT_ALONE = Techniques(outlier_channels=False)  # a float matmul cannot join a kernel that rounds its output


def smooth_inputs(linear: Sequence[ProgramLayer], statistics: Statistics) -> Smoothings:
    readers: defaultdict[Tap, list[ProgramLayer]] = defaultdict(list)
    for layer in linear:
        readers[input_taps(layer)[0]].append(layer)
    # Beside XNNPACK's matmul, the multiplication takes too little time to weigh against any gain.
    smoothings = {
        tap: choose_smoothing(statistics[tap], layers, _SMOOTHQUANT_ALONE, smoothing_is_free=True)
        for tap, layers in readers.items()
        if tap in statistics and statistics[tap].is_usable and not any(layer.shares_weight for layer in layers)
    }
    return {tap: each for tap, each in smoothings.items() if not each.is_identity}


def smooth_outputs(static: Sequence[ProgramLayer], statistics: Statistics) -> Smoothings:
    """Where a static kernel's rounded output goes back to float, a multiplication gives each channel its own scale."""
    given = {layer.output for layer in static}
    passed_on: set[fx.Node | None] = {
        origin(node, given) for layer in static if layer.operator is not Operator.LINEAR for node in layer.inputs
    }
    smoothings = {}
    for layer in static:
        output = statistics.get(output_tap(layer))
        is_bounded = any(operator(node) != "relu" for node in layer.nodes[1:])
        if layer.weight and layer.output not in passed_on and not is_bounded and output and output.is_usable:
            smoothings[output_tap(layer)] = _output_smoothing(output)
    return {tap: each for tap, each in smoothings.items() if not each.is_identity}


def _output_smoothing(statistics: ChannelStatistics) -> Smoothing:
    """The factors follow each channel's second-largest sample, so that the range allows for an unseen one."""
    amax = statistics.second_amax
    if not amax.any():
        return NO_SMOOTHING

    def typical_step(smoothing: Smoothing) -> float:
        factor = 1.0 if smoothing.factors is None else np.exp(np.log(smoothing.factors).mean()) * _WORTH_A_MULTIPLY
        return float(smoothing.extremes(statistics).with_zero().width * factor)

    floors = np.quantile(amax[amax > 0], [0.5, 0.1, 0])
    factors = ((np.maximum(amax, floor) / floor).astype(np.float32) for floor in floors)
    return min(NO_SMOOTHING, *(Smoothing(each, NO_SMOOTHING.outliers) for each in factors), key=typical_step)
