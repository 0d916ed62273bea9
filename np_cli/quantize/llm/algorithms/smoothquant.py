"""SmoothQuant: Xiao et al., "Accurate and Efficient Post-Training Quantization for Large Language Models" (2022).

A few channels of a layer's input are far wider than the rest, and leave those few levels. Dividing channel j by
max|X_j|^alpha / max|W_j|^(1 - alpha), and multiplying its weights by that, shares the difficulty between the two.
"""

from collections.abc import Mapping

import torch

from np_cli.quantize.llm.block import LoadedBlock
from np_cli.quantize.llm.folds import Fold
from np_cli.quantize.llm.input_ranges import InputRanges, observe_ranges, rounding_error
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.settings import SmoothQuantParameters

_ALPHAS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_NARROWEST = 0.01  # of the mean amax; a silent or pruned channel would get an unbounded factor


def quantize(block: LoadedBlock, parameters: SmoothQuantParameters) -> None:
    """Folds the smoothing factors into the weights. The layers are rounded to nearest afterwards."""
    in_float = not any(linear.precision for linear in block.linears)
    smoothed = {reader for fold in block.folds for reader in fold.readers if reader.precision or in_float}
    inputs = observe_ranges(block, smoothed)
    for fold in block.folds:
        if readers := {each: inputs[each] for each in fold.readers if each in inputs}:
            block.scale(fold, _factors(fold, readers, parameters.alpha))


def _factors(fold: Fold, readers: Mapping[LoadedLinear, InputRanges], alpha: float | None) -> torch.Tensor:
    """The smoothing factors. Without an `alpha`, the one with the least output error is used, or no smoothing."""
    activations = _relative_amax(fold, [ranges.amax for ranges in readers.values()])
    weights = _relative_amax(fold, [linear.weight.abs().amax(dim=0) for linear in readers])

    def at(alpha: float) -> torch.Tensor:
        return activations**alpha / weights ** (1 - alpha)

    def error(factors: torch.Tensor) -> float:
        return rounding_error(readers, factors[fold.channels])

    return min([torch.ones_like(weights), *map(at, _ALPHAS)], key=error) if alpha is None else at(alpha)


def _relative_amax(fold: Fold, ranges: list[torch.Tensor]) -> torch.Tensor:
    """Each channel's amax over the mean amax. A common factor would change no integer, and may overflow float16."""
    amax = fold.pooled(torch.stack(ranges).amax(dim=0), "amax")
    return (amax / amax.mean()).nan_to_num(1).clamp(min=_NARROWEST)
