"""Which kernel runs each layer at the precision that it was given, and why some stay in float."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
import onnx_ir as ir

from np_cli.formats.format import Granularity
from np_cli.formats.precision import Precision
from np_cli.formats.ranges import ChannelStatistics
from np_cli.formats.schemes import ActivationMode
from np_cli.models.onnx.constants import stored
from np_cli.models.onnx.layers import BETWEEN_CONVOLUTIONS, Layer
from np_cli.models.operators import Operator
from np_cli.quantize.graph.decide import Decisions
from np_cli.quantize.graph.observe import Tap
from np_cli.quantize.graph.precision import dynamic, is_blocked, is_per_token

UNEQUAL_RANGES = 16  # under one scale, a part this much narrower than the whole keeps only 4 bits
_NOT_WORTH_CONVERTING = "it has no weights, and converting to integers and back would cost more than it saves"


class Kernel(StrEnum):
    STATIC_PRODUCT = "static integer product"
    DYNAMIC_PRODUCT = "dynamic integer product"
    TOKEN_PRODUCT = "per-token integer product"
    BLOCK_PRODUCT = "block product"
    INTEGER_CONVOLUTION = "integer convolution"
    DYNAMIC_CONVOLUTION = "dynamic integer convolution"  # XNNPACK's alone
    INTEGER_OPERATOR = "integer operator"
    LOOKUP = "integer lookup"
    STORED = "float, from integer weights"
    FLOAT = "float"


INTEGERS_IN_AND_OUT = (Kernel.INTEGER_CONVOLUTION, Kernel.INTEGER_OPERATOR)
ONE_INPUT_RANGE = (Kernel.STATIC_PRODUCT, Kernel.DYNAMIC_PRODUCT)


@dataclass(frozen=True)
class Assignment:
    kernel: Kernel
    precision: Precision | None = None  # None with Kernel.FLOAT
    reason: str | None = None  # why it is in float, or differs from what was asked


Assignments = Mapping[str, Assignment]
"""By `Layer.key`."""

Statistics = Mapping[Tap, ChannelStatistics]


def taps(layer: Layer, kernel: Kernel) -> list[Tap]:
    """The tensors whose ranges a kernel fixes: a linear layer's input alone, but both sides of a convolution."""
    if kernel in INTEGERS_IN_AND_OUT:
        return [Tap(str(value.name), 1) for value in (*layer.inputs, layer.output)]
    return [Tap(str(layer.inputs[0].name), -1)] if kernel in ONE_INPUT_RANGE else []


def assign_kernels(
    graph: ir.Graph, layers: Sequence[Layer], decisions: Decisions, statistics: Statistics, *, portable: bool
) -> dict[str, Assignment]:
    """Without statistics, the most that can be in integers; with them, less whatever the ranges rule out."""
    before_weights = _feeding([layer.head for layer in layers if layer.weight is not None])
    assigned = {}
    for layer in layers:
        choice = decisions[layer.key]
        if layer.obstacle or choice.precision is None:
            assigned[layer.key] = Assignment(Kernel.FLOAT, reason=layer.obstacle or f"because of {choice.chosen_by}")
            continue
        wanted = _kernel_for(layer, choice.precision, nested=layer.head.graph is not graph, portable=portable)
        hazard = _range_hazard(layer, wanted.kernel, statistics, is_head=layer.nodes[-1] not in before_weights)
        fallback = replace(wanted, kernel=Kernel.STORED) if layer.weight else Assignment(Kernel.FLOAT)
        assigned[layer.key] = replace(fallback, reason=hazard) if hazard else wanted
    _keep_only_between_convolutions(layers, assigned)
    return assigned


def _kernel_for(layer: Layer, precision: Precision, *, nested: bool, portable: bool) -> Assignment:
    if layer.weight is None:
        # An operand of lower rank has no channel axis to keep statistics along.
        one_rank = len({None if value.shape is None else len(value.shape) for value in layer.inputs}) == 1
        if precision.is_static and one_rank and not nested and not any(stored(value) for value in layer.inputs):
            return Assignment(Kernel.INTEGER_OPERATOR, precision)
        return Assignment(Kernel.FLOAT)
    if layer.operator is Operator.EMBEDDING:
        return Assignment(Kernel.STORED if portable and is_blocked(precision) else Kernel.LOOKUP, precision)
    if precision.activation_mode is ActivationMode.FLOAT:
        # At 8 bits the block kernel takes twice as long as a float product, so the weight is expanded at load.
        packed = layer.operator is Operator.LINEAR and layer.weight.dtype is ir.DataType.FLOAT and not portable
        return Assignment(Kernel.BLOCK_PRODUCT if packed and precision.weights.bits == 4 else Kernel.STORED, precision)
    if reason := _no_integer_kernel(layer, precision, nested=nested):
        return Assignment(Kernel.STORED, precision, reason)
    if layer.operator is Operator.CONV:
        return Assignment(Kernel.INTEGER_CONVOLUTION, precision)
    if is_blocked(precision):
        return Assignment(Kernel.BLOCK_PRODUCT, precision)
    if precision.is_static and nested:
        reason = "inside If, Loop or Scan, ranges are found at run time"
        return Assignment(Kernel.DYNAMIC_PRODUCT, dynamic(precision, Granularity.TENSOR), reason)
    if precision.is_static:
        return Assignment(Kernel.STATIC_PRODUCT, precision)
    return Assignment(Kernel.TOKEN_PRODUCT if is_per_token(precision) else Kernel.DYNAMIC_PRODUCT, precision)


def _no_integer_kernel(layer: Layer, precision: Precision, *, nested: bool) -> str | None:
    assert layer.weight is not None
    if layer.weight.dtype is not ir.DataType.FLOAT:
        return f"the integer kernels take float32, and it is {layer.weight.dtype.name.lower()}"
    if layer.operator is Operator.CONV_TRANSPOSE:
        return "the runtime has no integer transposed convolution"
    if layer.operator is Operator.CONV and not precision.is_static:
        return "a dynamic integer convolution is several times slower than float; W8-A8 has a fast one"
    if layer.operator is Operator.CONV and nested:
        return "inside If, Loop or Scan, its ranges cannot be observed"
    return None


def _range_hazard(layer: Layer, kernel: Kernel, statistics: Statistics, *, is_head: bool) -> str | None:
    seen = [statistics[tap] for tap in taps(layer, kernel) if tap in statistics]
    if not all(tensor.is_usable for tensor in seen):
        return "calibration gave it no values, or values that no integer range holds"
    if (
        seen
        and layer.operator is Operator.CONCAT
        and _unequal(np.array([each.extremes.with_zero().width for each in seen]))
    ):
        return "it joins tensors whose ranges differ too much to share one scale"
    if seen and kernel is Kernel.INTEGER_CONVOLUTION and is_head:
        output = seen[-1]
        if _unequal(
            np.append(np.maximum(output.high, 0) - np.minimum(output.low, 0), output.extremes.with_zero().width)
        ):
            return "it gives the model's output, in channels whose ranges differ too much to share one scale"
    return None


def _unequal(widths: np.ndarray) -> bool:
    return bool(widths.any() and widths.max() > UNEQUAL_RANGES * widths[widths > 0].min())


def _feeding(targets: Sequence[ir.Node]) -> set[ir.Node]:
    """The nodes from which one of the targets can be reached."""
    found: set[ir.Node] = set()
    waiting = list(targets)
    while waiting:
        new = [node for node in waiting.pop().predecessors() if node not in found]
        found.update(new)
        waiting += new
    return found


def _keep_only_between_convolutions(layers: Sequence[Layer], assigned: dict[str, Assignment]) -> None:
    """An integer Add or pool only pays when it saves a round trip through float. So masks, residual streams
    and a detector's last joins are never quantized."""
    given: set[ir.Value] = set()
    for layer in layers:
        if assigned[layer.key].kernel is Kernel.INTEGER_OPERATOR:
            enough = any if layer.operator in (Operator.MUL, Operator.CONCAT) else all
            if not enough(value in given for value in layer.inputs):
                assigned[layer.key] = Assignment(Kernel.FLOAT)
        if assigned[layer.key].kernel in INTEGERS_IN_AND_OUT:
            given.add(layer.output)
    wanted: set[ir.Value] = set()
    for layer in reversed(layers):
        kernel = assigned[layer.key].kernel
        if kernel is Kernel.INTEGER_OPERATOR and layer.output not in wanted:
            assigned[layer.key] = Assignment(Kernel.FLOAT)
        elif kernel in INTEGERS_IN_AND_OUT:
            wanted.update(layer.inputs)
    for layer in layers:
        if layer.head.op_type in BETWEEN_CONVOLUTIONS and assigned[layer.key] == Assignment(Kernel.FLOAT):
            assigned[layer.key] = Assignment(Kernel.FLOAT, reason=_NOT_WORTH_CONVERTING)
