"""Rounding the head. Its error goes straight into the logits, and a few of its input channels dwarf the rest."""

from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from np_cli.formats.format import ScaleType
from np_cli.formats.integer_arrays import SMALLEST_SCALE, IntegerWeight, in_groups, quantize_weight
from np_cli.formats.precision import Precision
from np_cli.formats.ranges import ChannelStatistics
from np_cli.formats.schemes import ActivationMode
from np_cli.models.error_measures import logit_divergences
from np_cli.models.onnx.layers import OUTLIER_WEIGHT
from np_cli.models.onnx.splice import Splice
from np_cli.quantize.graph.gptq import Hessian, gptq_round
from np_cli.quantize.graph.settings import Techniques
from np_cli.targets.onnxruntime.integers import Blocks, IntegerLinear, block_size

_DAMPING = 0.2  # strong, because GPTQ moves each weight further, and a tied embedding reads them one by one
_OUTLIERS = 8
_WORTHWHILE_KLD = 0.005  # nats a token that the outliers' float matmul must save, since every token pays for it
_EXAMPLES_A_WINDOW = 8
_LIKELY_TOKENS = 16  # of each example; the others carry too little probability to move a KLD


@dataclass(frozen=True)
class HeadInputs:
    statistics: ChannelStatistics = field(default_factory=ChannelStatistics)
    hessian: Hessian = field(default_factory=Hessian)
    examples: list[np.ndarray] = field(default_factory=list)

    def update(self, rows: np.ndarray) -> None:
        self.statistics.update(rows)
        self.hessian.update(rows.astype(np.float64))  # the mean is taken out later, and it is large
        self.examples.append(rows[:: -max(len(rows) // _EXAMPLES_A_WINDOW, 1)].copy())


@dataclass(frozen=True)
class RoundedLayer:
    quantized: IntegerLinear
    bias: np.ndarray
    outliers: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # the input channels kept in float
    outlier_weight: np.ndarray | None = None  # [outliers, outputs]

    def matmul(self, splice: Splice, blocks: Blocks, source: ir.Value) -> ir.Value:
        """The outliers are zeroed in the input and not in the integers, which a tied embedding reads too."""
        bias = self.bias if self.bias.any() else None
        if self.outlier_weight is None:
            return blocks.matmul(splice, source, bias)
        others = splice.constant(_all_but(self.outliers, self.quantized.weight.values.shape[1]), "other_channels")
        rest = blocks.matmul(splice, splice.op("Mul", source, others), bias)
        outliers = splice.op("Gather", source, self.outliers, axis=-1)
        return splice.op(
            "Add", rest, splice.op("MatMul", outliers, splice.constant(self.outlier_weight, OUTLIER_WEIGHT))
        )


def round_to_nearest(rows: np.ndarray, precision: Precision) -> IntegerWeight:
    """On scales that bfloat16 holds, as a checkpoint's are, so that they take half the room."""
    return quantize_weight(rows, replace(precision.weights, scale_type=ScaleType.BFLOAT16), precision.weight_range)


def round_head(nearest: RoundedLayer, rows: np.ndarray, seen: HeadInputs, techniques: Techniques) -> RoundedLayer:
    """Improves on the `nearest` rounding of the float `rows`, from the inputs that were seen."""
    if not seen.statistics.is_usable:
        return nearest
    head, weight = nearest, nearest.quantized.weight
    largest = np.sort(np.argsort(-seen.statistics.mean_square)[:_OUTLIERS])
    if techniques.outlier_channels and _saved_kld(nearest, rows, largest, np.vstack(seen.examples)) > _WORTHWHILE_KLD:
        head = replace(head, outliers=largest, outlier_weight=np.ascontiguousarray(rows[:, largest].T))
    if weight.format.bits > 4:  # the rest would gain nothing
        return head
    others = _all_but(head.outliers, rows.shape[1])
    mean = seen.statistics.mean * others
    if techniques.error_feedback and seen.hessian.is_usable:
        constant = seen.statistics.count * np.outer(mean, mean) if techniques.bias_correction else 0
        hessian = seen.hessian.matrix * np.outer(others, others) - constant
        weight = gptq_round(rows, weight, hessian, _DAMPING)
    correction = weight.mean_error(rows, mean.astype(np.float32)) if techniques.bias_correction else 0
    return replace(head, quantized=replace(head.quantized, weight=weight), bias=head.bias + correction)


def _saved_kld(head: RoundedLayer, rows: np.ndarray, outliers: np.ndarray, examples: np.ndarray) -> float:
    """An estimate, over the tokens that the examples find likely."""
    logits, weight = examples @ rows.T + head.bias, head.quantized.weight
    likely = np.unique(np.argsort(logits, axis=1)[:, -_LIKELY_TOKENS:])
    scales = np.broadcast_to(weight.scales, (len(rows), weight.scales.shape[1]))
    rounded = replace(weight, values=weight.values[likely], scales=scales[likely]).dequantized()
    expected, is_dynamic = logits[:, likely], head.quantized.activations is ActivationMode.DYNAMIC

    def kld(inputs: np.ndarray) -> float:
        """When only these inputs go through the integers."""
        read = _as_the_kernel_reads(inputs, block_size(weight) or rows.shape[1]) if is_dynamic else inputs
        found = expected + read @ rounded.T - inputs @ rows[likely].T
        return float(logit_divergences(expected, found).mean())

    return kld(examples) - kld(examples * _all_but(outliers, rows.shape[1]))


def _as_the_kernel_reads(inputs: np.ndarray, size: int) -> np.ndarray:
    blocks = in_groups(inputs, size)
    steps = np.maximum(np.abs(blocks).max(axis=2, keepdims=True) / 127, SMALLEST_SCALE)
    return (np.rint(blocks / steps) * steps).reshape(len(inputs), -1)[:, : inputs.shape[1]]


def _all_but(channels: np.ndarray, count: int) -> np.ndarray:
    return np.isin(np.arange(count), channels, invert=True).astype(np.float32)
