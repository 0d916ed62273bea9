"""Rounding the head. Its error goes straight into the logits, and its inputs lie mostly along a few directions."""

from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

from np_cli.engines.graph.quantize.settings import Techniques
from np_cli.numerics.feedback import Correlations, round_with_feedback
from np_cli.numerics.integers import IntegerWeight, WeightFormat, level_range, quantize_weight
from np_cli.numerics.ranges import ChannelStatistics

_DAMPING = 0.2  # strong, because feedback moves each weight further, and a tied embedding reads them one by one


@dataclass(frozen=True)
class HeadInputs:
    statistics: ChannelStatistics = field(default_factory=ChannelStatistics)
    correlations: Correlations = field(default_factory=Correlations)

    def update(self, rows: np.ndarray) -> None:
        self.statistics.update(rows)
        self.correlations.update(rows.astype(np.float64))  # the mean is taken out later, and it is large


def round_to_nearest(rows: np.ndarray, format: WeightFormat) -> IntegerWeight:
    """On scales that bfloat16 holds, as a checkpoint's are, so that they take half the room."""
    found = quantize_weight(rows, format)
    found = replace(found, scales=found.scales.astype(ml_dtypes.bfloat16).astype(np.float32))
    levels = rows / found.element_scales()
    return replace(found, values=np.rint(levels, out=levels).clip(*level_range(format.bits)).astype(np.int8))


def round_head(
    rows: np.ndarray, format: WeightFormat, seen: HeadInputs, techniques: Techniques
) -> tuple[IntegerWeight, np.ndarray | None]:
    """The integers, and what to add to the bias."""
    weight = round_to_nearest(rows, format)
    if not seen.statistics.is_usable:
        return weight, None
    mean = seen.statistics.mean
    if techniques.error_feedback and seen.correlations.is_usable:
        constant = seen.statistics.count * np.outer(mean, mean) if techniques.bias_correction else 0
        weight = round_with_feedback(rows, weight, seen.correlations.products - constant, _DAMPING)
    return weight, weight.shortfall(rows, mean.astype(np.float32)) if techniques.bias_correction else None
