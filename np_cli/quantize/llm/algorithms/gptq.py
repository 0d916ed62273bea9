"""GPTQ: Frantar et al., "Accurate Post-Training Quantization for Generative Pre-trained Transformers" (2022).

It rounds one input's weights at a time, and makes up for each error with the weights still to come. A block is done
stage by stage, each on the outputs of the quantized layers before it. np adds three things:
- Input channels are first scaled to even out their cost, as in AWQ.
- Each weight is refitted to the float model's outputs, residual stream included, as in GPTAQ and Qronos.
- Afterwards the scales are fitted by least squares, and coordinate descent revisits each rounded weight.

Matrices here are [inputs, outputs], so that one input's weights lie together.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch

from np_cli.formats.format import Format
from np_cli.formats.schemes import RangeMethod
from np_cli.quantize.llm.block import UNREACHED, LoadedBlock
from np_cli.quantize.llm.feedback import RUN, round_in_turn
from np_cli.quantize.llm.hessians import Hessians, input_powers, stage_hessians
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.settings import GptqParameters

SINGULAR = "Rounded to nearest, as their Hessian is singular however it is damped"
_RIDGES = (1, 4, 16, 64)  # times the inputs for each token
_RIDGE_OUTPUTS = 96  # enough to choose a ridge by
_RETRIES = (0.01, 0.1, 1.0, 10.0)  # dampings for a Hessian that has no Cholesky factor
_CHANCE = 0.6  # correlations err by about sqrt(inputs / tokens); this much of that is added to the damping
_INPUT_EXPONENT = 0.1  # of a channel's power, in its scale; that of its weights' power is this less one half


def quantize(block: LoadedBlock, parameters: GptqParameters) -> None:
    if parameters.channel_scaling:
        _scale_channels(block)
    if parameters.refit and block.samples < 2:
        quantized = [linear for linear in block.linears if linear.precision]
        block.note("Not refitted, as that takes two calibration samples", quantized)
    for stage in block.stages:
        for sums in stage_hessians(block, stage, parameters.refit):
            _quantize_group(block, sums, parameters)


def _scale_channels(block: LoadedBlock) -> None:
    """Scales up the channels with large inputs, whose errors cost most, and scales down those with large weights.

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


def _weight_powers(linear: LoadedLinear) -> torch.Tensor:
    """Each column's sum of squares, relative to the layer's mean, so that no layer's large weights dominate."""
    return len(linear.weight) * _relative(linear.weight.square().sum(dim=0))


def _relative(powers: torch.Tensor) -> torch.Tensor:
    return (powers / powers.mean()).nan_to_num(1).clamp(min=1e-3)


def _quantize_group(block: LoadedBlock, sums: Hessians, parameters: GptqParameters) -> None:
    if not sums.hessian.any():
        return block.note(UNREACHED, sums.linears)
    weights = torch.cat([linear.weight for linear in sums.linears]).T.contiguous()
    if parameters.refit and sums.output_error is not None:
        weights += _correction(sums)
    problem = factorize(sums.hessian, sums.tokens, parameters)
    if problem is None:
        return block.note(SINGULAR, sums.linears)
    if problem.damping > parameters.damping:
        block.note("Damped more, as their Hessian is singular", sums.linears)

    alike: dict[tuple[Format, RangeMethod], dict[LoadedLinear, torch.Tensor]] = defaultdict(dict)
    parts = weights.split([len(linear.weight) for linear in sums.linears], dim=1)
    for linear, part in zip(sums.linears, parts, strict=True):
        assert linear.precision is not None
        alike[linear.format, linear.precision.weight_range][linear] = part
    for (format, method), members in alike.items():
        levels, scales = solve(torch.cat(list(members.values()), dim=1), problem, format, method, parameters.sweeps)
        sizes = [len(linear.weight) for linear in members]
        for linear, own, own_scales in zip(members, levels.T.split(sizes), scales.split(sizes), strict=True):
            block.set(linear, own, own_scales)
    return None


def _correction(sums: Hessians) -> torch.Tensor:
    """The change of weights that best cancels the output error, by ridge regression.

    The ridge is chosen on the held-out samples. If none helps there, the change is zero.
    """
    assert sums.output_error is not None
    some = slice(None, None, max(1, sums.output_error.shape[1] // _RIDGE_OUTPUTS))
    wanted = sums.fitted_output_error[:, some]
    held_out = sums.output_error[:, some] - wanted
    best, most = None, 0.0
    for ridge in (each * len(sums.hessian) / sums.tokens for each in _RIDGES):
        change = _ridge_solution(sums.fitted_hessian, wanted, ridge)
        # How far the squared error falls on the held-out samples, whose Hessian is the difference of the two.
        gain = float((change * (2 * held_out - sums.hessian @ change + sums.fitted_hessian @ change)).sum())
        if gain > most:
            best, most = ridge, gain
        elif best:
            break
    return _ridge_solution(sums.hessian, sums.output_error, best) if best else torch.zeros_like(sums.output_error)


def _ridge_solution(hessian: torch.Tensor, wanted: torch.Tensor, ridge: float) -> torch.Tensor:
    factor = _cholesky(_damp(hessian.clone(), ridge / 4, ridge))
    if factor is None:
        return torch.zeros_like(wanted)
    halfway = torch.linalg.solve_triangular(factor, wanted, upper=False)
    return torch.linalg.solve_triangular(factor.T, halfway, upper=True)


def _damp(hessian: torch.Tensor, of_mean: float, of_own: float) -> torch.Tensor:
    """Adds shares of the mean diagonal and of each entry's own value to the diagonal, in place."""
    mean = hessian.diagonal().mean()
    hessian.diagonal().mul_(1 + of_own).add_(of_mean * mean)
    return hessian


def _cholesky(matrix: torch.Tensor) -> torch.Tensor | None:
    """The lower Cholesky factor, or None. It overwrites the matrix, whose transpose is in LAPACK's layout."""
    factor, failed = torch.linalg.cholesky_ex(matrix.T, out=(matrix.T, matrix.new_empty((), dtype=torch.int32)))
    return None if failed or not factor.diagonal().isfinite().all() else factor


@dataclass(frozen=True)
class Factorization:
    hessian: torch.Tensor  # damped
    damping: float
    order: torch.Tensor  # in which the inputs are rounded
    feedback: torch.Tensor  # in that order; row i is how much of each earlier input's error input i takes on
    costs: torch.Tensor  # of each input's own squared rounding error, once the later inputs have made up for it


def factorize(hessian: torch.Tensor, tokens: float, parameters: GptqParameters) -> Factorization | None:
    """The paper's inverse and two Cholesky factors are one factor of the Hessian, taken from its last row upwards.

    The Hessian is damped in place.
    """
    diagonal = hessian.diagonal()
    order = torch.arange(len(diagonal), device=diagonal.device)
    if parameters.activation_order:
        order = diagonal.argsort(descending=True, stable=True)
    backwards = order.flip(0)
    chance = _CHANCE * (len(diagonal) / tokens) ** 0.5
    for damping in (parameters.damping, *(more for more in _RETRIES if more > parameters.damping)):
        factor = _cholesky(_damp(hessian[backwards[:, None], backwards], damping + chance, chance))
        if factor is not None:
            pivots = factor.diagonal().clone()
            feedback = factor.div_(pivots).T.flip(0, 1).contiguous()
            _damp(hessian, damping + chance, chance)
            return Factorization(hessian, damping, order, feedback, pivots.square()[backwards.argsort()])
    return None


def solve(
    weights: torch.Tensor, problem: Factorization, format: Format, method: RangeMethod, sweeps: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The levels [inputs, outputs], and the scales [outputs, groups]."""
    scales = format.scales(weights.T, method, problem.costs).transpose(0, 1).contiguous()
    if (offsets := format.offsets(scales)) is None:
        levels = _round_in_order(weights, format.steps(scales), problem, format)
    else:
        moved = (weights.unflatten(0, (len(scales), -1)) - offsets[:, None]).flatten(0, 1)
        levels = _round_in_order(moved, format.steps(scales), problem, format)
    for _ in range(sweeps):
        errors = _values(levels.unflatten(0, (len(scales), -1)), scales, format).flatten(0, 1).sub_(weights)
        _descend(levels, scales, problem.hessian @ errors, problem.hessian, format)
    return levels, scales.transpose(0, 1)


def _values(levels: torch.Tensor, scales: torch.Tensor, format: Format) -> torch.Tensor:
    """The weights of groups that are [..., group size, outputs]."""
    values, offsets = levels * format.steps(scales)[..., None, :], format.offsets(scales)
    return values if offsets is None else values.add_(offsets[..., None, :])


def _round_in_order(
    weights: torch.Tensor, scales: torch.Tensor, problem: Factorization, format: Format
) -> torch.Tensor:
    groups = problem.order // (len(weights) // len(scales))
    errors = weights[problem.order]  # each row becomes its weights less what they were rounded to
    levels = torch.empty_like(errors)
    for start in range(0, len(weights), RUN):
        run = slice(start, start + RUN)
        wanted = torch.addmm(errors[run], problem.feedback[run, :start], errors[:start])
        steps = scales[groups[run]]
        levels[run] = round_in_turn(format.element, wanted, steps, errors[run], problem.feedback[run, run])
    return levels[problem.order.argsort()]


def _descend(
    levels: torch.Tensor, scales: torch.Tensor, gradient: torch.Tensor, hessian: torch.Tensor, format: Format
) -> None:
    """One sweep. Each group's scales, then each of its levels, takes its best value given all the rest."""
    size = len(levels) // len(scales)
    for group, own in enumerate(scales):
        span = slice(group * size, (group + 1) * size)
        fitted, change = _refitted(levels[span], own, gradient[span], hessian[span, span], format)
        gradient[span.start :].addmm_(hessian[span.start :, span], change)
        step = format.steps(own.copy_(fitted)).contiguous()
        for start in range(span.start, span.stop, RUN):
            run = slice(start, min(start + RUN, span.stop))
            diagonal, falls = hessian.diagonal()[run, None], levels[run] * step
            wanted = falls.addcdiv(gradient[run], diagonal, value=-1)
            coupling = hessian[run, run] / diagonal
            levels[run] = round_in_turn(format.element, wanted, step.expand_as(falls), falls, coupling)
            gradient[run.stop :].addmm_(hessian[run.stop :, run], falls, alpha=-1)


def _refitted(
    levels: torch.Tensor, scales: torch.Tensor, gradient: torch.Tensor, hessian: torch.Tensor, format: Format
) -> tuple[torch.Tensor, torch.Tensor]:
    """One group's best storable step, then its best offset, and the change of its weights that they make."""
    before, spread = _values(levels, scales, format), levels - format.centre
    factors = 1 - (spread * gradient).sum(dim=0) / (spread * (hessian @ spread)).sum(dim=0) / format.steps(scales)
    fitted = format.rescaled(scales, factors.where(factors.isfinite() & (factors > 0), 1))
    change = _values(levels, fitted, format) - before
    if format.offsets(scales) is None:
        return fitted, change
    fitted = format.shifted(fitted, (gradient + hessian @ change).sum(dim=0) / -hessian.sum())
    change = _values(levels, fitted, format) - before
    helps = (change * (2 * gradient + hessian @ change)).sum(dim=0) < 0  # rounding the offset may undo the gain
    return fitted.where(helps[:, None], scales), change * helps
