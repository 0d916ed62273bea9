"""Rounding one matrix with error feedback, given the Hessian of its inputs.

Matrices here are [inputs, outputs], so that one input's weights lie together.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from np_cli.formats.blocks import BlockFormat
from np_cli.formats.format import Format
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import CalibrationMethod
from np_cli.quantize.llm.feedback import RUN, round_in_turn
from np_cli.quantize.llm.settings import GptqParameters

SINGULAR = "Rounded to nearest, as their Hessian is singular however it is damped"
_RETRIES = (0.01, 0.1, 1.0, 10.0)  # dampings for a Hessian that has no Cholesky factor
_CHANCE = 0.6  # correlations err by about sqrt(inputs / tokens); this much of that is added to the damping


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


def searches_in_turn(precision: Precision) -> bool:
    """Whether a group's scales are searched when its turn comes, since feedback has moved its weights by then.

    A BlockFormat's own search, which fits each scale by least squares, does better beforehand.
    """
    format = precision.weights
    if precision.weight_range.method is not CalibrationMethod.HISTOGRAM or isinstance(format, BlockFormat):
        return False
    return format.bits < 8 and format.group_size is not None and format.group_size <= RUN


def factorize(
    hessian: torch.Tensor,
    tokens: float,
    parameters: GptqParameters,
    undamped: torch.Tensor | None = None,
    precisions: Iterable[Precision | None] = (),
) -> Factorization | None:
    """The paper's inverse and two Cholesky factors are one factor of the Hessian, taken from its last row upwards.

    The Hessian is damped in place. `undamped` holds one more token's inputs, which are added afterwards.
    `precisions` are those that will be solved for.
    """
    extra = torch.zeros_like(hessian[0]) if undamped is None else undamped
    diagonal = hessian.diagonal() + extra.square()
    order = torch.arange(len(diagonal), device=diagonal.device)
    if parameters.activation_order:
        sizes = {each.weights.group_size or 1 for each in precisions if each and searches_in_turn(each)}
        order = _largest_first(diagonal, sizes)
    backwards = order.flip(0)
    chance = _CHANCE * (len(diagonal) / tokens) ** 0.5
    for damping in (parameters.damping, *(more for more in _RETRIES if more > parameters.damping)):
        # With both axes indexed at once, CUDA would spell the indices out, in four times the Hessian's memory.
        damped = damp(hessian.index_select(0, backwards).index_select(1, backwards), damping + chance, chance)
        factor = cholesky(damped.addr_(extra[backwards], extra[backwards]))
        if factor is not None:
            pivots = factor.diagonal().clone()
            feedback = factor.div_(pivots).T.flip(0, 1).contiguous()
            damp(hessian, damping + chance, chance).addr_(extra, extra)
            return Factorization(hessian, damping, order, feedback, pivots.square()[backwards.argsort()])
    return None


def _largest_first(diagonal: torch.Tensor, group_sizes: Iterable[int]) -> torch.Tensor:
    """The inputs' order, in which groups of these sizes stay together."""
    order = diagonal.argsort(descending=True, stable=True)
    for size in sorted(group_sizes):
        places = diagonal.view(-1, size).sum(dim=1).argsort(descending=True, stable=True).argsort()
        order = order[places[order // size].argsort(stable=True)]
    return order


def first_scales(
    weights: torch.Tensor, precision: Precision, problem: Factorization, peak: torch.Tensor | None = None
) -> torch.Tensor:
    """The scales that `solve` starts from."""
    if searches_in_turn(precision):
        return precision.weights.scales(weights.T, peak=peak)
    return precision.weights.scales(weights.T, precision.weight_range, problem.costs, peak)


def solve(
    weights: torch.Tensor, scales: torch.Tensor, problem: Factorization, precision: Precision, sweeps: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The levels [inputs, outputs], and the scales [outputs, groups], which start as those given."""
    format, scales = precision.weights, scales.transpose(0, 1).clone(memory_format=torch.contiguous_format)
    levels = (_round_by_groups if searches_in_turn(precision) else _round_in_order)(weights, scales, problem, format)
    errors = _values(levels.unflatten(0, (len(scales), -1)), scales, format).flatten(0, 1).sub_(weights)
    for _ in range(sweeps):
        _descend(levels, scales, errors, problem.hessian, format)
    return levels, scales.transpose(0, 1)


def _values(levels: torch.Tensor, scales: torch.Tensor, format: Format) -> torch.Tensor:
    """The weights of groups that are [..., group size, outputs]."""
    values, offsets = levels * format.steps(scales)[..., None, :], format.offsets(scales)
    return values if offsets is None else values.add_(offsets[..., None, :])


def _round_in_order(
    weights: torch.Tensor, scales: torch.Tensor, problem: Factorization, format: Format
) -> torch.Tensor:
    groups = problem.order // (len(weights) // len(scales))
    if (offsets := format.offsets(scales)) is not None:
        weights = (weights.unflatten(0, (len(scales), -1)) - offsets[:, None]).flatten(0, 1)
    errors = weights[problem.order].contiguous()  # each row becomes its weights less what they were rounded to
    levels = torch.empty_like(errors)
    for start in range(0, len(weights), RUN):
        run = slice(start, start + RUN)
        wanted = torch.addmm(errors[run], problem.feedback[run, :start], errors[:start])
        steps = format.steps(scales)[groups[run]].contiguous()
        levels[run] = round_in_turn(format.element, wanted, steps, errors[run], problem.feedback[run, run])
    return levels[problem.order.argsort()]


def _round_by_groups(
    weights: torch.Tensor, scales: torch.Tensor, problem: Factorization, format: Format
) -> torch.Tensor:
    """Rounds each group with every scale that is worth trying, side by side. The best ones replace `scales`."""
    size, columns = len(weights) // len(scales), torch.arange(weights.shape[1], device=weights.device)
    errors, costs = weights[problem.order].contiguous(), problem.costs[problem.order]
    levels = torch.empty_like(errors)
    for start, group in zip(range(0, len(weights), size), (problem.order[::size] // size).tolist(), strict=True):
        run = slice(start, start + size)
        wanted, coupling = (
            torch.addmm(errors[run], problem.feedback[run, :start], errors[:start]),
            problem.feedback[run, run],
        )
        tried = format.tried_scales(wanted.T, scales[group, :, None])[:, :, 0]
        steps, offsets = format.steps(tried).flatten().expand(size, -1), format.offsets(tried)
        offsets = steps.new_zeros(len(tried), 1) if offsets is None else offsets
        exact, left = ((each[:, None] - offsets).flatten(1) for each in (wanted, errors[run]))
        rounded = round_in_turn(format.element, exact, steps, left, coupling)
        misses = (coupling @ left).view(size, len(tried), -1).add_((wanted - errors[run])[:, None])
        best = torch.tensordot(costs[run], misses.square_(), 1).min(dim=0).indices * len(columns) + columns
        levels[run], errors[run], scales[group] = rounded[:, best], left[:, best], tried.flatten(0, 1)[best]
    return levels[problem.order.argsort()]


def _descend(
    levels: torch.Tensor, scales: torch.Tensor, errors: torch.Tensor, hessian: torch.Tensor, format: Format
) -> None:
    """One sweep, in place. Each group's scales, then each of its levels, takes its best value given all the rest."""
    size = len(levels) // len(scales)
    for group, own in enumerate(scales):
        span = slice(group * size, (group + 1) * size)
        own_levels, own_errors, inner = levels[span], errors[span], hessian[span, span]
        gradient = hessian[span] @ errors
        if not format.rows_share_scales:
            fitted, change = _refitted(own_levels, own, gradient, inner, format)
            gradient.addmm_(inner, change)
            own_errors += change
            own.copy_(fitted)
        step = format.steps(own).contiguous()
        for start in range(0, size, RUN):
            run = slice(start, start + RUN)
            diagonal, falls = inner.diagonal()[run, None], own_levels[run] * step
            wanted = falls.addcdiv(gradient[run], diagonal, value=-1)
            coupling = inner[run, run] / diagonal
            own_levels[run] = round_in_turn(format.element, wanted, step.expand_as(falls), falls, coupling)
            own_errors[run] -= falls
            gradient[run.stop :].addmm_(inner[run.stop :, run], falls, alpha=-1)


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
