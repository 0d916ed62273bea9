"""Which of XNNPACK's kernels runs each layer at the precision that it was given, and why some stay in float."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import fx

from np_cli.formats.format import Format, Granularity
from np_cli.formats.integers import INT8
from np_cli.formats.precision import Precision
from np_cli.models.operators import Operator
from np_cli.models.program.flat import constant
from np_cli.quantize.graph.decide import Decisions
from np_cli.quantize.graph.kernels import UNEQUAL_RANGES, Assignment, Kernel, Statistics
from np_cli.quantize.graph.observe import Tap
from np_cli.targets.xnnpack.layers import Layer, origin

STATIC = (Kernel.STATIC_PRODUCT, Kernel.INTEGER_CONVOLUTION, Kernel.INTEGER_OPERATOR)  # integers in and out
PRODUCTS = (
    Kernel.STATIC_PRODUCT,
    Kernel.TOKEN_PRODUCT,
    Kernel.BLOCK_PRODUCT,
    Kernel.INTEGER_CONVOLUTION,
    Kernel.DYNAMIC_CONVOLUTION,
)


def tap(layer: Layer, node: fx.Node) -> Tap:
    return Tap(node.name, layer.channel_axis)


def assign_kernels(layers: Sequence[Layer], decisions: Decisions, statistics: Statistics) -> dict[str, Assignment]:
    """Without statistics, the most that can be in integers; with them, less whatever the ranges rule out."""
    assigned = {}
    for layer in layers:
        choice = decisions[layer.key]
        if layer.obstacle or choice.precision is None:
            assigned[layer.key] = Assignment(Kernel.FLOAT, reason=layer.obstacle or f"because of {choice.chosen_by}")
            continue
        wanted = _kernel_for(layer, choice.precision)
        hazard = _range_hazard(layer, statistics) if wanted.kernel in STATIC else None
        assigned[layer.key] = Assignment(Kernel.FLOAT, reason=hazard) if hazard else wanted
    _keep_only_between_convolutions(layers, assigned)
    return assigned


def _kernel_for(layer: Layer, precision: Precision) -> Assignment:
    if layer.weight is None:
        return Assignment(Kernel.INTEGER_OPERATOR, precision) if precision.is_static else Assignment(Kernel.FLOAT)
    shape = constant(layer.weight).shape
    if layer.operator in (Operator.CONV, Operator.CONV_TRANSPOSE):
        if precision.is_static:
            return Assignment(Kernel.INTEGER_CONVOLUTION, precision)
        if layer.operator is Operator.CONV_TRANSPOSE or len(shape) != 4 or layer.groups > 1:
            return Assignment(Kernel.FLOAT, reason="XNNPACK's dynamic convolution is a plain 2-D one; W8-A8 has others")
        if precision.weights.bits == 4:
            return Assignment(Kernel.DYNAMIC_CONVOLUTION, _at_8_bits(precision), "XNNPACK has no 4-bit convolution")
        return Assignment(Kernel.DYNAMIC_CONVOLUTION, precision)
    reason = None
    if precision.weights.bits == 4 and shape[1] % (size := precision.weights.group_size or 2):
        precision, reason = (
            _at_8_bits(precision),
            f"at 4 bits, its {shape[1]} inputs must come in whole groups of {size}",
        )
    if layer.operator is Operator.EMBEDDING:
        return Assignment(Kernel.LOOKUP, precision, reason)
    if precision.is_static:
        return Assignment(Kernel.STATIC_PRODUCT, precision)
    return Assignment(Kernel.BLOCK_PRODUCT if precision.weights.group_size else Kernel.TOKEN_PRODUCT, precision, reason)


def _at_8_bits(precision: Precision) -> Precision:
    granularity = Granularity.CHANNEL if precision.weights.group_size else precision.weights.granularity
    return replace(precision, weights=Format(INT8, granularity))


def _range_hazard(layer: Layer, statistics: Statistics) -> str | None:
    seen = [statistics[each] for node in (*layer.inputs, layer.output) if (each := tap(layer, node)) in statistics]
    if not all(tensor.is_usable for tensor in seen):
        return "calibration gave it no values, or values that no integer range holds"
    widths = np.array([tensor.extremes.with_zero().width for tensor in seen])
    if (
        seen
        and layer.weight is None
        and layer.operator is not Operator.MUL
        and widths.max() > UNEQUAL_RANGES * widths.min()
    ):
        return "its tensors' ranges differ too much to be joined in integers"
    return None


def _keep_only_between_convolutions(layers: Sequence[Layer], assigned: dict[str, Assignment]) -> None:
    """An integer Add or pool only pays when it saves a round trip through float. So masks, residual streams
    and a detector's last joins are never quantized."""
    given: set[fx.Node] = set()
    joined: set[fx.Node | None] = set()  # a concatenation lends its levels to its inputs, so each can be in one alone
    for layer in layers:
        if assigned[layer.key].kernel is Kernel.INTEGER_OPERATOR:
            origins = {origin(node, given) for node in layer.inputs}
            if None in origins or (layer.operator is Operator.CONCAT and origins & joined):
                assigned[layer.key] = Assignment(Kernel.FLOAT)
            elif layer.operator is Operator.CONCAT:
                joined |= origins
        if assigned[layer.key].kernel in (Kernel.INTEGER_CONVOLUTION, Kernel.INTEGER_OPERATOR):
            given.add(layer.output)
    wanted: set[fx.Node | None] = set()
    for layer in reversed(layers):
        kernel = assigned[layer.key].kernel
        if kernel is Kernel.INTEGER_OPERATOR and layer.output not in wanted:
            assigned[layer.key] = Assignment(Kernel.FLOAT)
        elif kernel in STATIC and (kernel is not Kernel.STATIC_PRODUCT or layer.inputs[0].meta["val"].ndim == 2):
            wanted.update(origin(node, given) for node in layer.inputs)
