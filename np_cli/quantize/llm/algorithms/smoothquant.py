"""SmoothQuant: Xiao et al., "Accurate and Efficient Post-Training Quantization for Large Language Models" (2022).

A few channels of a layer's input are far wider than the rest, and leave those few levels. Dividing channel j by
max|X_j|^alpha / max|W_j|^(1 - alpha), and multiplying its weights by that, shares the difficulty between the two.
"""

from collections.abc import Mapping

import torch

from np_cli.formats.format import Format, Granularity
from np_cli.formats.integers import INT8, int8_activations
from np_cli.formats.precision import Precision
from np_cli.quantize.llm.block import LoadedBlock
from np_cli.quantize.llm.folds import Fold
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.settings import SmoothQuantParameters

_ALPHAS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_KEPT_TOKENS = 256
_NARROWEST = 0.01  # of the mean amax; a silent or pruned channel would get an unbounded factor
# A layer that stays in float is smoothed for this precision, which a later step may give it.
_W8A8 = Precision(Format(INT8, Granularity.CHANNEL), int8_activations(Granularity.TOKEN, is_static=False))


class InputRanges:
    """Each input channel's largest magnitude over all tokens, and a uniform sample of the tokens."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.tokens = 0
        self.amax = weight.new_zeros(weight.shape[1])
        self.kept = weight.new_zeros(0, weight.shape[1])
        self._priorities = torch.zeros(0)
        self._generator = torch.Generator().manual_seed(0)

    def add(self, tokens: torch.Tensor) -> None:
        self.tokens += len(tokens)
        self.amax = torch.maximum(self.amax, tokens.abs().amax(dim=0))
        priorities = torch.cat([self._priorities, torch.rand(len(tokens), generator=self._generator)])
        self._priorities, drawn = priorities.topk(min(_KEPT_TOKENS, len(priorities)))
        self.kept = torch.cat([self.kept, tokens])[drawn.to(tokens.device)]


def quantize(block: LoadedBlock, parameters: SmoothQuantParameters) -> None:
    """Folds the smoothing factors into the weights. The layers are rounded to nearest afterwards."""
    in_float = not any(linear.precision for linear in block.linears)
    smoothed = {reader for fold in block.folds for reader in fold.readers if reader.precision or in_float}
    groups = [group for stage in block.stages for group in stage if smoothed.intersection(group)]
    shared = {group[0]: InputRanges(group[0].weight) for group in groups}
    for observed in block.observe(shared):
        for linear, tokens in observed.inputs.items():
            shared[linear].add(tokens)
    inputs = {each: shared[group[0]] for group in groups if shared[group[0]].tokens for each in group}

    for fold in block.folds:
        if readers := {each: inputs[each] for each in fold.readers if each in smoothed and each in inputs}:
            block.scale(fold, _factors(fold, readers, parameters.alpha))


def _factors(fold: Fold, readers: Mapping[LoadedLinear, InputRanges], alpha: float | None) -> torch.Tensor:
    """The smoothing factors. Without an `alpha`, the one with the least output error is used, or no smoothing."""
    activations = _relative_amax(fold, [ranges.amax for ranges in readers.values()])
    weights = _relative_amax(fold, [linear.weight.abs().amax(dim=0) for linear in readers])

    def at(alpha: float) -> torch.Tensor:
        return activations**alpha / weights ** (1 - alpha)

    def error(factors: torch.Tensor) -> float:
        return sum(ranges.tokens * _error(linear, ranges, factors[fold.channels]) for linear, ranges in readers.items())

    return min([torch.ones_like(weights), *map(at, _ALPHAS)], key=error) if alpha is None else at(alpha)


def _relative_amax(fold: Fold, ranges: list[torch.Tensor]) -> torch.Tensor:
    """Each channel's amax over the mean amax. A common factor would change no integer, and may overflow float16."""
    amax = fold.pooled(torch.stack(ranges).amax(dim=0), "amax")
    return (amax / amax.mean()).nan_to_num(1).clamp(min=_NARROWEST)


def _error(linear: LoadedLinear, ranges: InputRanges, columns: torch.Tensor) -> float:
    """The relative squared error of the quantized layer's outputs, under these smoothing factors."""
    precision = linear.precision or _W8A8
    format, tokens, weight = precision.weights.for_dtype(torch.float32), ranges.kept / columns, linear.weight * columns
    exact = tokens @ weight.T
    if precision.activations:
        inputs = precision.activations.for_dtype(torch.float32)
        is_shared = inputs.granularity is Granularity.TENSOR  # then by all tokens, and not only by those kept
        tokens = inputs.rounded_inputs(tokens, inputs.scale_for((ranges.amax / columns).max()) if is_shared else None)
    outputs = tokens @ format.rounded(weight, format.scales(weight)).T
    return float((outputs - exact).square().sum() / exact.square().sum().clamp(min=1e-20))
