"""Which of XNNPACK's kernels runs each layer at the precision that it was given, and why some stay in float."""

from collections.abc import Sequence
from dataclasses import replace

from torch import fx

from np_cli.formats.format import Format, Granularity
from np_cli.formats.integers import INT8
from np_cli.formats.precision import Precision
from np_cli.models.operators import Operator
from np_cli.models.program.flat import constant
from np_cli.quantize.graph.calibrate import Statistics
from np_cli.quantize.graph.kernels import STATIC_KERNELS, UNEQUAL_RANGES, UNUSABLE_RANGE, Assignment, range_widths
from np_cli.quantize.graph.observe import Tap, input_taps, output_tap
from np_cli.summaries.graph_quantize import Kernel
from np_cli.targets.xnnpack.layers import ProgramLayer, origin


def taps(layer: ProgramLayer, kernel: Kernel) -> list[Tap]:
    """Every static kernel rounds its output too."""
    if kernel is Kernel.EMBEDDING or constant(layer.inputs[0]) is not None:
        return []
    return [*input_taps(layer), output_tap(layer)] if kernel in STATIC_KERNELS else input_taps(layer)


def kernel_for(layer: ProgramLayer, precision: Precision, statistics: Statistics) -> Assignment:
    wanted = _kernel_for(layer, precision)
    hazard = _range_hazard(layer, statistics) if wanted.kernel in STATIC_KERNELS else None
    return Assignment(Kernel.FLOAT, reason=hazard) if hazard else wanted


def _kernel_for(layer: ProgramLayer, precision: Precision) -> Assignment:
    if layer.weight is None:
        return Assignment(Kernel.INTEGER_OPERATOR, precision) if precision.is_static else Assignment(Kernel.FLOAT)
    shape = constant(layer.weight).shape
    if layer.operator in (Operator.CONV, Operator.CONV_TRANSPOSE):
        if precision.is_static:
            return Assignment(Kernel.STATIC_CONVOLUTION, precision)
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
        return Assignment(Kernel.EMBEDDING, precision, reason)
    if precision.is_static:
        return Assignment(Kernel.STATIC_MATMUL, precision)
    return Assignment(
        Kernel.BLOCKWISE_MATMUL if precision.weights.group_size else Kernel.PER_TOKEN_MATMUL, precision, reason
    )


def _at_8_bits(precision: Precision) -> Precision:
    granularity = Granularity.CHANNEL if precision.weights.group_size else precision.weights.granularity
    return replace(precision, weights=Format(INT8, granularity))


def _range_hazard(layer: ProgramLayer, statistics: Statistics) -> str | None:
    seen = [statistics[tap] for tap in (*input_taps(layer), output_tap(layer)) if tap in statistics]
    if not all(tensor.is_usable for tensor in seen):
        return UNUSABLE_RANGE
    is_join, widths = layer.weight is None and layer.operator is not Operator.MUL, range_widths(seen)
    if seen and is_join and widths.max() > UNEQUAL_RANGES * widths.min():
        return "its tensors' ranges differ too much to be joined in integers"
    return None


def keep_joins_between_convolutions(layers: Sequence[ProgramLayer], assigned: dict[str, Assignment]) -> None:
    given: set[fx.Node] = set()
    joined: set[fx.Node | None] = set()  # a concatenation lends its levels to its inputs, so each can be in one alone
    for layer in layers:
        if assigned[layer.key].kernel is Kernel.INTEGER_OPERATOR:
            origins = {origin(node, given) for node in layer.inputs}
            if None in origins or (layer.operator is Operator.CONCAT and origins & joined):
                assigned[layer.key] = Assignment(Kernel.FLOAT)
            elif layer.operator is Operator.CONCAT:
                joined |= origins
        if assigned[layer.key].kernel in (Kernel.STATIC_CONVOLUTION, Kernel.INTEGER_OPERATOR):
            given.add(layer.output)
    wanted: set[fx.Node | None] = set()
    for layer in reversed(layers):
        kernel = assigned[layer.key].kernel
        if kernel is Kernel.INTEGER_OPERATOR and layer.output not in wanted:
            assigned[layer.key] = Assignment(Kernel.FLOAT)
        elif kernel in STATIC_KERNELS and (kernel is not Kernel.STATIC_MATMUL or layer.inputs[0].meta["val"].ndim == 2):
            wanted.update(origin(node, given) for node in layer.inputs)
