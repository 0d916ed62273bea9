"""SmoothQuant: Xiao et al., "Accurate and Efficient Post-Training Quantization for Large Language Models" (2022).

A few channels of a layer's input are far wider than the rest, and leave those few levels. Dividing channel j by
max|X_j|^alpha / max|W_j|^(1 - alpha), and multiplying its weights by that, shares the difficulty between the two.
"""

from collections.abc import Mapping

import torch

from np_cli.formats.format import Granularity
from np_cli.formats.schemes import CalibrationMethod, RangeMethod
from np_cli.quantize.llm.block import Block
from np_cli.quantize.llm.folds import Fold
from np_cli.quantize.llm.grids import Grid, activation_scale, rounded_activations
from np_cli.quantize.llm.linears import Linear
from np_cli.quantize.llm.settings import ActivationSpec, Precision, SmoothQuantParameters, WeightSpec

_ALPHAS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_KEPT_TOKENS = 256
_NARROWEST = 0.01  # of the mean reach; a silent or pruned channel would get an unbounded factor
_FOR_A_LATER_STEP = Precision(
    WeightSpec(8, None, RangeMethod(CalibrationMethod.MINMAX)),
    ActivationSpec(Granularity.TOKEN, dynamic=True),
)


class Inputs:
    """Each channel's reach over all of a layer's tokens, and a fair sample of those."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.tokens = 0
        self.reach = weight.new_zeros(weight.shape[1])
        self.kept = weight.new_zeros(0, weight.shape[1])
        self._lots = torch.zeros(0)
        self._generator = torch.Generator().manual_seed(0)

    def add(self, tokens: torch.Tensor) -> None:
        self.tokens += len(tokens)
        self.reach = torch.maximum(self.reach, tokens.abs().amax(dim=0))
        lots = torch.cat([self._lots, torch.rand(len(tokens), generator=self._generator)])
        self._lots, drawn = lots.topk(min(_KEPT_TOKENS, len(lots)))
        self.kept = torch.cat([self.kept, tokens])[drawn.to(tokens.device)]


def quantize(block: Block, parameters: SmoothQuantParameters) -> None:
    """It only folds scales: the walk rounds to nearest whatever has a precision."""
    in_float = not any(linear.precision for linear in block.linears)
    smoothed = {reader for fold in block.folds for reader in fold.readers if reader.precision or in_float}
    groups = [group for stage in block.stages for group in stage if smoothed.intersection(group)]
    shared = {group[0]: Inputs(group[0].weight) for group in groups}
    for seen in block.observe(shared):
        for linear, tokens in seen.inputs.items():
            shared[linear].add(tokens)
    inputs = {each: shared[group[0]] for group in groups if shared[group[0]].tokens for each in group}

    for fold in block.folds:
        if readers := {each: inputs[each] for each in fold.readers if each in smoothed and each in inputs}:
            block.scale(fold, _factors(fold, readers, parameters.alpha))


def _factors(fold: Fold, readers: Mapping[Linear, Inputs], alpha: float | None) -> torch.Tensor:
    """With no `alpha` given, the one with the least output error; not smoothing at all is a candidate too."""
    activations = _relative_reach(fold, [given.reach for given in readers.values()])
    weights = _relative_reach(fold, [linear.weight.abs().amax(dim=0) for linear in readers])

    def at(alpha: float) -> torch.Tensor:
        return activations**alpha / weights ** (1 - alpha)

    def error(factors: torch.Tensor) -> float:
        return sum(given.tokens * _error(linear, given, factors[fold.channels]) for linear, given in readers.items())

    return min([torch.ones_like(weights), *map(at, _ALPHAS)], key=error) if alpha is None else at(alpha)


def _relative_reach(fold: Fold, reaches: list[torch.Tensor]) -> torch.Tensor:
    """A factor that is common to all channels changes no integer, so it is left out, for the sake of 16-bit files."""
    reach = fold.pooled(torch.stack(reaches).amax(dim=0), "amax")
    return (reach / reach.mean()).nan_to_num(1).clamp(min=_NARROWEST)


def _error(linear: Linear, given: Inputs, columns: torch.Tensor) -> float:
    """Of the quantized layer's outputs, relative to them."""
    precision = linear.precision or _FOR_A_LATER_STEP
    grid, tokens, weight = Grid(precision.weight, torch.float32), given.kept / columns, linear.weight * columns
    exact = tokens @ weight.T
    if precision.activation:
        by_token = precision.activation.granularity is Granularity.TOKEN
        reach = tokens.abs().amax(dim=1, keepdim=True) if by_token else (given.reach / columns).max()
        tokens = rounded_activations(tokens, activation_scale(reach))
    outputs = tokens @ grid.rounded(weight, grid.storable(grid.widest(weight))).T
    return float((outputs - exact).square().sum() / exact.square().sum().clamp(min=1e-20))
