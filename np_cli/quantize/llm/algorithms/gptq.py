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

from np_cli.quantize.llm.block import Block
from np_cli.quantize.llm.grids import Grid
from np_cli.quantize.llm.linears import Linear
from np_cli.quantize.llm.moments import Moments, input_powers, stage_moments
from np_cli.quantize.llm.settings import GptqParameters

_RUN = 32  # inputs rounded between two updates of all the others
_RIDGES = (1, 4, 16, 64)  # times the inputs for each token
_RIDGE_OUTPUTS = 96  # enough to choose a ridge by
_RETRIES = (0.01, 0.1, 1.0, 10.0)  # dampings for a Hessian that has no Cholesky factor
_CHANCE = 0.6  # correlations err by about sqrt(inputs / tokens); this much of that is added to the damping
_INPUT_EXPONENT = 0.1  # of a channel's power, in its scale; that of its weights' power is this less one half


def quantize(block: Block, parameters: GptqParameters) -> None:
    if parameters.channel_scaling:
        _scale_channels(block)
    if parameters.refit and block.samples < 2:
        block.note(
            "Not refitted, as that takes two calibration samples", [each for each in block.linears if each.precision]
        )
    for stage in block.stages:
        for moments in stage_moments(block, stage, parameters.refit):
            _quantize_group(block, moments, parameters)


def _scale_channels(block: Block) -> None:
    """A channel's error costs its input's power, and its weights widen their groups' steps: balance the two.

    If a step followed its group's mean square, the exponent would be a quarter. It follows the largest weight.
    """
    folds = [fold for fold in block.folds if any(reader.precision for reader in fold.readers)]
    powers = input_powers(block, [reader for fold in folds for reader in fold.readers])
    for fold in folds:
        if seen := [powers[reader] for reader in fold.readers if reader in powers]:
            inputs = fold.pooled(sum(seen))
            weights = fold.pooled(sum(_weight_powers(reader) for reader in fold.readers if reader.precision))
            scales = _relative(inputs) ** _INPUT_EXPONENT * _relative(weights) ** (_INPUT_EXPONENT - 0.5)
            block.scale(fold, scales / scales.median())


def _weight_powers(linear: Linear) -> torch.Tensor:
    """Every output counts alike, or the queries' large weights would drown the values' small ones."""
    return len(linear.weight) * _relative(linear.weight.square().sum(dim=0))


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
    some = slice(None, None, max(1, moments.shortfall.shape[1] // _RIDGE_OUTPUTS))
    wanted = moments.fitted_shortfall[:, some]
    held_out = moments.shortfall[:, some] - wanted
    best, most = None, 0.0
    for ridge in (each * len(moments.hessian) / moments.tokens for each in _RIDGES):
        change = _ridge_solution(moments.fitted_hessian, wanted, ridge)
        gain = float((change * (2 * held_out - moments.hessian @ change + moments.fitted_hessian @ change)).sum())
        if gain > most:
            best, most = ridge, gain
        elif best:
            break
    return _ridge_solution(moments.hessian, moments.shortfall, best) if best else torch.zeros_like(moments.shortfall)


def _ridge_solution(hessian: torch.Tensor, wanted: torch.Tensor, ridge: float) -> torch.Tensor:
    factor = _cholesky(_damp(hessian.clone(), ridge / 4, ridge))
    if factor is None:
        return torch.zeros_like(wanted)
    halfway = torch.linalg.solve_triangular(factor, wanted, upper=False)
    return torch.linalg.solve_triangular(factor.T, halfway, upper=True)


def _damp(hessian: torch.Tensor, of_mean: float, of_own: float) -> torch.Tensor:
    """In place."""
    mean = hessian.diagonal().mean()
    hessian.diagonal().mul_(1 + of_own).add_(of_mean * mean)
    return hessian


def _cholesky(matrix: torch.Tensor) -> torch.Tensor | None:
    """The lower factor, written over the matrix: its transpose is the same matrix in LAPACK's layout."""
    factor, failed = torch.linalg.cholesky_ex(matrix.T, out=(matrix.T, matrix.new_empty((), dtype=torch.int32)))
    return None if failed or not factor.diagonal().isfinite().all() else factor


@dataclass(frozen=True)
class Problem:
    hessian: torch.Tensor  # damped
    damping: float
    order: torch.Tensor  # in which the inputs are rounded
    feedback: torch.Tensor  # in that order; row i is how much of each earlier input's error input i takes on
    costs: torch.Tensor  # of each input's own squared rounding error, once the later inputs have made up for it


def _factorize(moments: Moments, parameters: GptqParameters) -> Problem | None:
    """The paper's inverse and two Cholesky factors are one factor of the Hessian, taken from its last row upwards.

    The moments' Hessian is left damped.
    """
    diagonal = moments.hessian.diagonal()
    order = torch.arange(len(diagonal), device=diagonal.device)
    if parameters.activation_order:
        order = diagonal.argsort(descending=True, stable=True)
    backwards = order.flip(0)
    chance = _CHANCE * (len(diagonal) / moments.tokens) ** 0.5
    for damping in (parameters.damping, *(more for more in _RETRIES if more > parameters.damping)):
        factor = _cholesky(_damp(moments.hessian[backwards[:, None], backwards], damping + chance, chance))
        if factor is not None:
            pivots = factor.diagonal().clone()
            feedback = factor.div_(pivots).T.flip(0, 1).contiguous()
            hessian = _damp(moments.hessian, damping + chance, chance)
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
