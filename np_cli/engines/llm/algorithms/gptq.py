"""GPTQ (Frantar et al., 2022): round one input at a time, and make up for each error with the inputs still to come.

A block is done stage by stage, each on the inputs that the quantized layers before it really give. Around that:
- Input channels are first scaled to even out their cost, as in AWQ.
- Each weight is refitted to the float model's outputs, residual stream included, as in GPTAQ and Qronos.
- Afterwards the scales are fitted by least squares, and coordinate descent revisits each integer.

Matrices here are [inputs, outputs], so that one input's weights lie together.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch

from np_cli.engines.llm.block import Block
from np_cli.engines.llm.grids import Grid
from np_cli.engines.llm.linears import Linear
from np_cli.engines.llm.moments import Moments, input_powers, stage_moments
from np_cli.engines.llm.settings import GptqParameters

_RUN = 32  # inputs rounded between two updates of all the others
_RIDGES = (0.01, 0.05, 0.25, 1.0, 4.0)
_RIDGE_OUTPUTS = 96  # enough to choose a ridge by
SHRINK = 0.1
ALPHA = (0.25, 0.25)


def quantize(block: Block, parameters: GptqParameters) -> None:
    if parameters.channel_scaling:
        _scale_channels(block)
    for stage in block.stages:
        for moments in stage_moments(block, stage, parameters.refit):
            _quantize_group(block, moments, parameters)


def _scale_channels(block: Block) -> None:
    """A channel's error costs its input's power, and its weights widen their groups' steps: balance the two."""
    folds = [fold for fold in block.folds if any(reader.precision for reader in fold.readers)]
    powers = input_powers(block, [reader for fold in folds for reader in fold.readers])
    for fold in folds:
        if seen := [powers[reader] for reader in fold.readers if reader in powers]:
            inputs = fold.pooled(sum(seen))
            weights = fold.pooled(sum(reader.weight.square().sum(dim=0) for reader in fold.readers if reader.precision))
            scales = _relative(inputs) ** ALPHA[0] / _relative(weights) ** ALPHA[1]
            block.scale(fold, scales / scales.median())


def _relative(powers: torch.Tensor) -> torch.Tensor:
    return (powers / powers.mean()).nan_to_num(1).clamp(min=1e-3)


def _quantize_group(block: Block, moments: Moments, parameters: GptqParameters) -> None:
    if not moments.hessian.any():
        return block.note("Rounded to nearest, as no calibration token reached them", moments.linears)
    weights = torch.cat([linear.weight for linear in moments.linears]).T.contiguous()
    if parameters.refit and moments.shortfall is not None:
        weights += _correction(moments)
    problem = _factorize(moments, parameters)
    if problem is None:
        return block.note("Rounded to nearest, as their Hessian is singular however it is damped", moments.linears)
    if problem.damping > parameters.damping:
        block.note("Damped more, as their Hessian is singular", moments.linears)

    alike: dict[Grid, dict[Linear, torch.Tensor]] = defaultdict(dict)
    parts = weights.split([len(linear.weight) for linear in moments.linears], dim=1)
    for linear, part in zip(moments.linears, parts, strict=True):
        alike[linear.grid][linear] = part
    for grid, members in alike.items():
        integers, scales = solve(torch.cat(list(members.values()), dim=1), problem, grid, parameters.sweeps)
        sizes = [len(linear.weight) for linear in members]
        for linear, own, own_scales in zip(members, integers.T.split(sizes), scales.T.split(sizes), strict=True):
            block.set(linear, own, own_scales)
    return None


def _correction(moments: Moments) -> torch.Tensor:
    """The change of weights that best makes up their outputs' shortfall, under the ridge that does best on samples
    that it was not fitted to. It is zero if none helps there."""
    assert moments.shortfall is not None
    hessian, shortfall = moments.hessian, moments.shortfall
    some = slice(None, None, max(1, shortfall.shape[1] // _RIDGE_OUTPUTS))
    fitted, wanted = hessian - moments.held_hessian, (shortfall - moments.held_shortfall)[:, some]
    best, most = None, 0.0
    for ridge in _RIDGES:
        change = _ridge_solution(fitted, wanted, ridge)
        gain = float((change * (2 * moments.held_shortfall[:, some] - moments.held_hessian @ change)).sum())
        if gain > most:
            best, most = ridge, gain
        elif best:
            break
    return _ridge_solution(hessian, shortfall, best) if best else torch.zeros_like(shortfall)


def _ridge_solution(hessian: torch.Tensor, wanted: torch.Tensor, ridge: float) -> torch.Tensor:
    factor, failed = torch.linalg.cholesky_ex(_damped(hessian, ridge * 0.01, ridge))
    return torch.zeros_like(wanted) if failed else torch.cholesky_solve(wanted, factor)


def _damped(hessian: torch.Tensor, of_mean: float, of_own: float) -> torch.Tensor:
    damped = hessian.clone()
    damped.diagonal().mul_(1 + of_own).add_(of_mean * hessian.diagonal().mean())
    return damped


@dataclass(frozen=True)
class Problem:
    hessian: torch.Tensor  # damped
    damping: float
    order: torch.Tensor  # in which the inputs are rounded
    feedback: torch.Tensor  # in that order; row i is how much of each earlier input's error input i takes on
    costs: torch.Tensor  # of each input's own squared rounding error, once the later inputs have made up for it


def _factorize(moments: Moments, parameters: GptqParameters) -> Problem | None:
    """The paper's inverse and two Cholesky factors are one factor of the Hessian, taken from its last row upwards."""
    diagonal = moments.hessian.diagonal()
    order = torch.arange(len(diagonal), device=diagonal.device)
    if parameters.activation_order:
        order = diagonal.argsort(descending=True, stable=True)
    backwards = order.flip(0)
    # Correlations seen in few tokens are partly chance, so they are shrunk.
    chance = SHRINK * len(diagonal) / moments.tokens
    for damping in (parameters.damping * 10**attempt for attempt in range(8)):
        hessian = _damped(moments.hessian, damping, chance)
        factor, failed = torch.linalg.cholesky_ex(hessian[backwards][:, backwards])
        if not failed and factor.isfinite().all():
            pivots = factor.diagonal().clone()
            feedback = factor.div_(pivots).T.flip(0, 1).contiguous()
            return Problem(hessian, damping, order, feedback, pivots.square()[backwards.argsort()])
    return None


def solve(weights: torch.Tensor, problem: Problem, grid: Grid, sweeps: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The integers [inputs, outputs] and the scales [groups, outputs]."""
    scales = grid.scales(weights.T, problem.costs).T.contiguous()
    integers = _round_with_feedback(weights, scales, problem, grid)
    for _ in range(sweeps):
        errors = (integers.unflatten(0, (len(scales), -1)) * scales[:, None]).flatten(0, 1).sub_(weights)
        gradient = problem.hessian @ errors
        _descend(integers, scales, gradient, problem.hessian, grid)
    return integers, scales


def _round_with_feedback(weights: torch.Tensor, scales: torch.Tensor, problem: Problem, grid: Grid) -> torch.Tensor:
    count = len(weights)
    steps = scales.unbind()
    groups = (problem.order // (count // len(scales))).tolist()
    errors = weights[problem.order]  # each row becomes its weights less what they were rounded to
    integers = torch.empty_like(errors)
    lowest, highest = grid.levels
    for start in range(0, count, _RUN):
        run = slice(start, start + _RUN)
        wanted = torch.addmm(errors[run], problem.feedback[run, :start], errors[:start])
        within = problem.feedback[run, run].tril(-1)
        done = errors[run].T
        for row, feedback, level, error, group in zip(
            wanted, within, integers[run], errors[run], groups[run], strict=True
        ):
            torch.div(row.addmv_(done, feedback), steps[group], out=level).round_().clamp_(lowest, highest)
            error.addcmul_(level, steps[group], value=-1)
    return integers[problem.order.argsort()]


def _descend(
    integers: torch.Tensor, scales: torch.Tensor, gradient: torch.Tensor, hessian: torch.Tensor, grid: Grid
) -> None:
    """One sweep. Each group's scale, then each of its integers, takes its best value given all the rest."""
    size = len(integers) // len(scales)
    lowest, highest = grid.levels
    for group, scale in enumerate(scales):
        span = slice(group * size, (group + 1) * size)
        levels = integers[span]
        pull = hessian[span, span] @ levels
        fitted = scale - (levels * gradient[span]).sum(dim=0) / (levels * pull).sum(dim=0)
        fitted = torch.where(fitted.isfinite() & (fitted * scale > 0), grid.storable(fitted), scale)
        gradient[span.start :].addmm_(hessian[span.start :, span], levels * (fitted - scale))
        scale.copy_(fitted)
        for start in range(span.start, span.stop, _RUN):
            run = slice(start, min(start + _RUN, span.stop))
            diagonal = hessian.diagonal()[run, None]
            wanted = integers[run] - gradient[run] / (diagonal * scale)
            changes = torch.zeros_like(wanted)
            done = changes.T
            for row, coupling, level, change in zip(
                wanted, hessian[run, run] / -diagonal, integers[run], changes, strict=True
            ):
                torch.sub(row.addmv_(done, coupling).round_().clamp_(lowest, highest), level, out=change)
            integers[run] += changes
            gradient[run.stop :].addmm_(hessian[run.stop :, run], changes * scale)
