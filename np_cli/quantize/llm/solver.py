"""Rounding one matrix with error feedback, given the Hessian of its inputs and perhaps that of its outputs.

Matrices here are [inputs, outputs], so that one input's weights lie together.
"""

from dataclasses import dataclass

import torch

from np_cli.formats.format import Format
from np_cli.quantize.llm.feedback import RUN, round_in_turn
from np_cli.quantize.llm.settings import GptqParameters

SINGULAR = "Rounded to nearest, as their Hessian is singular however it is damped"
_RETRIES = (0.01, 0.1, 1.0, 10.0)  # dampings for a Hessian that has no Cholesky factor
_CHANCE = 0.6  # correlations err by about sqrt(inputs / tokens); this much of that is added to the damping
_TURNS = 4  # shares of a layer's outputs; the last one's errors stay, and each takes its own pass over the inputs


def damp(hessian: torch.Tensor, of_mean: float, of_own: float) -> torch.Tensor:
    """Adds shares of the mean diagonal and of each entry's own value to the diagonal, in place."""
    mean = hessian.diagonal().mean()
    hessian.diagonal().mul_(1 + of_own).add_(of_mean * mean)
    return hessian


def cholesky(matrix: torch.Tensor) -> torch.Tensor | None:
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

    def inverse_times(self, vector: torch.Tensor) -> torch.Tensor:
        """The damped Hessian's inverse, times a vector."""
        halfway = torch.linalg.solve_triangular(self.feedback.T, vector[self.order, None], upper=True)
        solved = torch.linalg.solve_triangular(self.feedback, halfway / self.costs[self.order, None], upper=False)
        return solved[self.order.argsort(), 0]


def factorize(
    hessian: torch.Tensor, tokens: float, parameters: GptqParameters, undamped: torch.Tensor | None = None
) -> Factorization | None:
    """The paper's inverse and two Cholesky factors are one factor of the Hessian, taken from its last row upwards.

    The Hessian is damped in place. `undamped` holds one more token's inputs, which are added afterwards.
    """
    extra = torch.zeros_like(hessian[0]) if undamped is None else undamped
    diagonal = hessian.diagonal() + extra.square()
    order = torch.arange(len(diagonal), device=diagonal.device)
    if parameters.activation_order:
        order = diagonal.argsort(descending=True, stable=True)
    backwards = order.flip(0)
    chance = _CHANCE * (len(diagonal) / tokens) ** 0.5
    for damping in (parameters.damping, *(more for more in _RETRIES if more > parameters.damping)):
        damped = damp(hessian[backwards[:, None], backwards], damping + chance, chance)
        factor = cholesky(damped.addr_(extra[backwards], extra[backwards]))
        if factor is not None:
            pivots = factor.diagonal().clone()
            feedback = factor.div_(pivots).T.flip(0, 1).contiguous()
            damp(hessian, damping + chance, chance).addr_(extra, extra)
            return Factorization(hessian, damping, order, feedback, pivots.square()[backwards.argsort()])
    return None


def solve_coupled(
    weights: torch.Tensor,
    scales: torch.Tensor,
    problem: Factorization,
    format: Format,
    sweeps: int,
    curvature: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `solve`, a share of the outputs at a time. Those still to come make up for the errors of each share.

    `curvature` is the final loss's, damped, among the neighbouring outputs of each block: [blocks, size, size].
    """
    (count, size, _), turns = curvature.shape, min(_TURNS, curvature.shape[1])
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0)).to(weights.device)
    curvature = curvature[:, order[:, None], order].double()
    outputs = torch.arange(count * size, device=weights.device).view(count, size)[:, order]
    wanted, levels, scales = weights[:, outputs], torch.empty_like(weights), scales.clone()
    for turn in range(turns):
        now, later = slice(turn * size // turns, (turn + 1) * size // turns), slice((turn + 1) * size // turns, None)
        own, share = outputs[:, now].flatten(), wanted[..., now].flatten(1)
        levels[:, own], scales[own] = solve(share, scales[own], problem, format, sweeps)
        errors = (share - format.dequantized(levels[:, own].T, scales[own]).T).unflatten(1, (count, -1))
        feedback = torch.linalg.solve(curvature[:, later, later], curvature[:, later, now]).float()
        wanted[..., later] += torch.einsum("ibn,bln->ibl", errors, feedback)
    return levels, scales


def solve(
    weights: torch.Tensor, scales: torch.Tensor, problem: Factorization, format: Format, sweeps: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The levels [inputs, outputs], and the scales [outputs, groups], which start as those given."""
    scales = scales.transpose(0, 1).clone(memory_format=torch.contiguous_format)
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
    errors = weights[problem.order].contiguous()  # each row becomes its weights less what they were rounded to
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
        if not format.rows_share_scales:
            fitted, change = _refitted(levels[span], own, gradient[span], hessian[span, span], format)
            gradient[span.start :].addmm_(hessian[span.start :, span], change)
            own.copy_(fitted)
        step = format.steps(own).contiguous()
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
    before, spread = _values(levels, scales, format), levels - format.centres(scales)
    factors = 1 - (spread * gradient).sum(dim=0) / (spread * (hessian @ spread)).sum(dim=0) / format.steps(scales)
    fitted = format.rescaled(scales, factors.where(factors.isfinite() & (factors > 0), 1))
    change = _values(levels, fitted, format) - before
    if format.offsets(scales) is None:
        return fitted, change
    fitted = format.shifted(fitted, (gradient + hessian @ change).sum(dim=0) / -hessian.sum())
    change = _values(levels, fitted, format) - before
    helps = (change * (2 * gradient + hessian @ change)).sum(dim=0) < 0  # rounding the offset may undo the gain
    return fitted.where(helps[:, None], scales), change * helps
