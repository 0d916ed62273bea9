"""Which kind of kernel runs each layer at the precision that it was given, and why some stay in float."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import onnx_ir as ir

from np_cli.formats.format import Granularity
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import ActivationMode
from np_cli.models.onnx.constants import float_constant
from np_cli.models.onnx.layers import BETWEEN_CONVOLUTIONS, OnnxLayer
from np_cli.models.operators import Operator
from np_cli.quantize.graph.calibrate import Statistics
from np_cli.quantize.graph.kernels import (
    INTEGERS_IN_AND_OUT,
    PER_TENSOR_MATMULS,
    UNEQUAL_RANGES,
    UNUSABLE_RANGE,
    Assignment,
    range_widths,
)
from np_cli.quantize.graph.observe import Tap, input_taps, output_tap
from np_cli.quantize.graph.precision import dynamic, is_blocked, is_per_token
from np_cli.summaries.graph_quantize import Kernel

_NARROW_STEM = 64  # inputs
_NOT_WORTH_CONVERTING = "it has no weights, and converting to integers and back would cost more than it saves"


def taps(layer: OnnxLayer, kernel: Kernel) -> list[Tap]:
    """The tensors whose ranges a kernel fixes: a linear layer's input alone, but both sides of a convolution."""
    if kernel in INTEGERS_IN_AND_OUT:
        return [*input_taps(layer), output_tap(layer)]
    return input_taps(layer) if kernel in PER_TENSOR_MATMULS else []


def kernel_for(
    layer: OnnxLayer, precision: Precision, statistics: Statistics, *, nested: bool, is_head: bool, portable: bool
) -> Assignment:
    """`nested` says that it lies inside an If, Loop or Scan, and `is_head` that no layer with weights follows it."""
    wanted = _kernel_for(layer, precision, nested=nested, portable=portable)
    if not (hazard := _range_hazard(layer, wanted.kernel, statistics, is_head=is_head)):
        return wanted
    return (
        Assignment(Kernel.WEIGHT_ONLY, wanted.precision, hazard)
        if layer.weight
        else Assignment(Kernel.FLOAT, reason=hazard)
    )


def _kernel_for(layer: OnnxLayer, precision: Precision, *, nested: bool, portable: bool) -> Assignment:
    if layer.weight is None:
        # An operand of lower rank has no channel axis to keep statistics along.
        one_rank = len({None if value.shape is None else len(value.shape) for value in layer.inputs}) == 1
        if precision.is_static and one_rank and not nested and not any(float_constant(value) for value in layer.inputs):
            return Assignment(Kernel.INTEGER_OPERATOR, precision)
        return Assignment(Kernel.FLOAT)
    if layer.operator is Operator.EMBEDDING:
        return Assignment(Kernel.WEIGHT_ONLY if portable and is_blocked(precision) else Kernel.EMBEDDING, precision)
    if layer.operator is Operator.RECURRENT:
        return _recurrent_kernel(layer, precision, portable=portable)
    if precision.activation_mode is ActivationMode.FLOAT:
        # At 8 bits the block kernel takes twice as long as a float matmul, so the weight is expanded at load.
        packed = layer.operator is Operator.LINEAR and layer.weight.dtype is ir.DataType.FLOAT and not portable
        return Assignment(
            Kernel.BLOCKWISE_MATMUL if packed and precision.weights.bits == 4 else Kernel.WEIGHT_ONLY, precision
        )
    if reason := _no_integer_kernel(layer, precision, nested=nested):
        return Assignment(Kernel.WEIGHT_ONLY, precision, reason)
    if layer.operator is Operator.CONV:
        return Assignment(Kernel.STATIC_CONVOLUTION, precision)
    if is_blocked(precision):
        return Assignment(Kernel.BLOCKWISE_MATMUL, precision)
    if precision.is_static and nested:
        reason = "inside If, Loop or Scan, ranges are found at run time"
        return Assignment(Kernel.DYNAMIC_MATMUL, dynamic(precision, Granularity.TENSOR), reason)
    if precision.is_static:
        return Assignment(Kernel.STATIC_MATMUL, precision)
    return Assignment(Kernel.PER_TOKEN_MATMUL if is_per_token(precision) else Kernel.DYNAMIC_MATMUL, precision)


def _recurrent_kernel(layer: OnnxLayer, precision: Precision, *, portable: bool) -> Assignment:
    assert layer.weight is not None
    if precision.activation_mode is ActivationMode.FLOAT:
        return Assignment(Kernel.WEIGHT_ONLY, precision)
    if layer.head.op_type != "LSTM" or portable:
        owner = "standard ONNX" if portable else "the runtime"
        return Assignment(Kernel.WEIGHT_ONLY, precision, f"{owner} has no integer {layer.head.op_type}")
    is_plain = layer.weight.dtype is ir.DataType.FLOAT and not layer.head.attributes.get_int("layout", 0)
    if is_blocked(precision) or is_per_token(precision) or not is_plain:
        reason = "the integer LSTM takes INT8 channels, one range for a float32 input, and the batch on its second axis"
        return Assignment(Kernel.WEIGHT_ONLY, precision, reason)
    departure = "an LSTM's ranges are found at run time" if precision.is_static else None
    return Assignment(Kernel.DYNAMIC_LSTM, dynamic(precision, Granularity.TENSOR), departure)


def _no_integer_kernel(layer: OnnxLayer, precision: Precision, *, nested: bool) -> str | None:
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


def _range_hazard(layer: OnnxLayer, kernel: Kernel, statistics: Statistics, *, is_head: bool) -> str | None:
    seen = [statistics[tap] for tap in taps(layer, kernel) if tap in statistics]
    if not seen:
        return None
    if not all(tensor.is_usable for tensor in seen):
        return UNUSABLE_RANGE
    if layer.operator is Operator.CONCAT and _unequal(range_widths(seen)):
        return "it joins tensors whose ranges differ too much to share one scale"
    if kernel is Kernel.STATIC_CONVOLUTION and is_head:
        output = seen[-1]
        channel_widths = np.maximum(output.high, 0) - np.minimum(output.low, 0)
        if _unequal(np.append(channel_widths, range_widths([output]))):
            return "it gives the model's output, in channels whose ranges differ too much to share one scale"
    return None


def _unequal(widths: np.ndarray) -> bool:
    return bool(widths.any() and widths.max() > UNEQUAL_RANGES * widths[widths > 0].min())


def waveform_front_end(layers: Sequence[OnnxLayer]) -> list[OnnxLayer]:
    """The convolutions with which a model such as wav2vec 2.0 turns a waveform into its transformer's frames.
    No norm evens out their loudness, so one 8-bit range loses the quiet frames."""
    weighted = [layer for layer in layers if layer.weight_shape]
    front = list(takewhile(lambda layer: layer.operator is Operator.CONV, weighted))
    shape = (front[0].weight_shape or ()) if front else ()
    has_attention = any(layer.operator is Operator.MATMUL for layer in layers)
    return front if len(shape) == 3 and shape[1] == front[0].groups == 1 and has_attention else []


def narrow_stem(layers: Sequence[OnnxLayer]) -> list[OnnxLayer]:
    """The first layer, if it embeds small patches and a norm follows, as in Swin and ConvNeXt. The norm magnifies the
    error of flat patches, and so few inputs leave integers nothing to gain."""
    stem = next((layer for layer in layers if layer.weight_shape), None)
    if stem is None or stem.operator not in (Operator.CONV, Operator.LINEAR) or stem.fan_in > _NARROW_STEM:
        return []
    readers = list(stem.output.consumers())
    while moves := [node for node in readers if node.op_type in ("Reshape", "Transpose", "Flatten")]:
        readers = [reader for move in moves for reader in move.outputs[0].consumers()]
    return [stem] if any(node.op_type == "LayerNormalization" for node in readers) else []


def nodes_before(targets: Sequence[ir.Node]) -> set[ir.Node]:
    """The nodes from which one of the targets can be reached."""
    found: set[ir.Node] = set()
    waiting = list(targets)
    while waiting:
        new = [node for node in waiting.pop().predecessors() if node not in found]
        found.update(new)
        waiting += new
    return found


def keep_joins_between_convolutions(layers: Sequence[OnnxLayer], assigned: dict[str, Assignment]) -> None:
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
