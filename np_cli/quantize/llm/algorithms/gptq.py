"""GPTQ: Frantar et al., "Accurate Post-Training Quantization for Generative Pre-trained Transformers" (2022).

It rounds one input's weights at a time, and makes up for each error with the weights still to come. A block is done
stage by stage, each on the outputs of the quantized layers before it. np adds five things:
- Input channels are first scaled to even out their cost, as in AWQ, and an MLP's neurons are regrouped.
- A small group's scale is chosen when its turn comes, by rounding it with each candidate.
- Each weight is refitted to the float model's outputs, residual stream included, as in GPTAQ and Qronos.
- A layer's outputs make up for each other's errors too, as the final loss weighs them, as in YAQA.
- Afterwards the scales are fitted by least squares, and coordinate descent revisits each rounded weight.

Matrices here are [inputs, outputs], so that one input's weights lie together.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

import torch

from np_cli.formats.precision import Precision
from np_cli.quantize.llm.block import UNREACHED, LoadedBlock
from np_cli.quantize.llm.coupling import solve_coupled
from np_cli.quantize.llm.folds import Fold
from np_cli.quantize.llm.hessians import Hessians, input_powers, stage_hessians
from np_cli.quantize.llm.input_ranges import InputRanges, observe_ranges, rounding_error
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.neurons import gains_from_order, order_for_groups
from np_cli.quantize.llm.settings import GptqParameters
from np_cli.quantize.llm.solver import SINGULAR, Factorization, cholesky, damp, factorize, first_scales, solve
from np_cli.quantize.llm.static_scales import calibrate_scales

_RIDGES = (1, 4, 16, 64)  # times the inputs for each token
_RIDGE_OUTPUTS = 96  # enough to choose a ridge by
_INPUT_EXPONENT = 0.1  # of a channel's power, in its scale; that of its weights' power is this less one half
_ROUNDED_EXPONENTS = (0.1, 0.2, 0.3, 0.4)  # those that are tried where the inputs are rounded too
_FEEDBACK_LEAVES = 0.5  # about this share of the weights' rounding error


def quantize(block: LoadedBlock, parameters: GptqParameters) -> None:
    """Without `channel_scaling`, some layers may be quantized already."""
    if parameters.channel_scaling:
        _scale_channels(block)
        _reorder_neurons(block)
    if parameters.refit and block.samples < 2:
        quantized = [linear for linear in block.linears if linear.precision]
        block.note("Not refitted, as that takes two calibration samples", quantized)
    calibrate_scales(block)
    for stage in block.stages:
        solved: list[LoadedLinear] = []
        for sums in stage_hessians(block, stage, parameters.refit):
            _quantize_group(block, sums, parameters)
            solved += sums.linears
        block.exchange(solved)


def _scale_channels(block: LoadedBlock) -> None:
    """Scales up the channels with large inputs, whose errors cost most, and scales down those with large weights.

    If a step followed its group's mean square, the exponent would be a quarter. It follows the largest weight.
    """
    folds = [fold for fold in block.folds if any(reader.precision for reader in fold.readers)]
    readers = [reader for fold in folds for reader in fold.readers]
    powers = input_powers(block, readers)
    ranges = observe_ranges(block, [each for each in readers if each.has_coarse_inputs])
    for fold in folds:
        if seen := [powers[reader] for reader in fold.readers if reader in powers]:
            inputs = _relative(fold.pooled(sum(seen)))
            weights = _relative(fold.pooled(sum(_weight_powers(each) for each in fold.readers if each.precision)))
            rounded = {reader: ranges[reader] for reader in fold.readers if reader in ranges}
            exponents = _ROUNDED_EXPONENTS if rounded else (_INPUT_EXPONENT,)
            tried = [inputs**exponent * weights ** (exponent - 0.5) for exponent in exponents]
            scales = _best_scales(fold, rounded, weights, tried) if rounded else tried[0]
            block.scale(fold, scales / scales.median())


def _best_scales(
    fold: Fold, readers: dict[LoadedLinear, InputRanges], weights: torch.Tensor, tried: list[torch.Tensor]
) -> torch.Tensor:
    """A rare, huge input spoils the others that share its scale, so the channels' extremes are tried too."""
    amax = _relative(fold.pooled(torch.stack([each.amax for each in readers.values()]).amax(dim=0), "amax") ** 2)
    tried = tried + [amax**exponent * weights ** (exponent - 0.5) for exponent in _ROUNDED_EXPONENTS[1:]]
    return min(tried, key=lambda scales: rounding_error(readers, scales[fold.channels], _FEEDBACK_LEAVES))


def _reorder_neurons(block: LoadedBlock) -> None:
    gaining = [linear for linear in block.linears if linear.precision and gains_from_order(linear.format)]
    if gaining:
        found = [each for each in block.neurons if each.reader in gaining]
        block.reorder(found, lambda reader: order_for_groups(reader.weight, reader.format.group_size or 1))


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
    sink, precisions = sums.sink.inputs if sums.sink else None, [linear.precision for linear in sums.linears]
    problem = factorize(sums.hessian, sums.tokens, parameters, sink, precisions)
    if problem is None:
        return block.note(SINGULAR, sums.linears)
    if sums.sink:  # the least change that cancels its error
        left = sums.sink.output_error - sums.sink.inputs @ (weights - sums.linears[0].weight.T)
        weights.addr_(problem.inverse_times(sums.sink.inputs), left)
    if problem.damping > parameters.damping:
        block.note("Damped more, as their Hessian is singular", sums.linears)
    for solved in solve_layers(sums.linears, weights, problem, parameters.sweeps):
        block.set(*solved)
    return None


def solve_layers(
    linears: Sequence[LoadedLinear], weights: torch.Tensor, problem: Factorization, sweeps: int
) -> Iterator[tuple[LoadedLinear, torch.Tensor, torch.Tensor]]:
    """Yields the levels and scales of layers that read one input, given their weights side by side."""
    alike: dict[Precision, dict[LoadedLinear, torch.Tensor]] = defaultdict(dict)
    for linear, part in zip(linears, weights.split([len(each.weight) for each in linears], dim=1), strict=True):
        alike[linear.weight_precision][linear] = part
    for precision, members in alike.items():
        scales = torch.cat(
            [first_scales(part, precision, problem, each.shared_peak()) for each, part in members.items()]
        )
        sizes = [len(linear.weight) for linear in members]
        starts = zip(accumulate(sizes, initial=0), members, strict=False)
        curvatures = {start: linear.output_curvature for start, linear in starts if linear.output_curvature}
        solver = partial(solve, problem=problem, precision=precision, sweeps=sweeps)
        joined = torch.cat(list(members.values()), dim=1)
        levels, scales = solve_coupled(joined, scales, precision.weights, solver, curvatures)
        yield from zip(members, levels.T.split(sizes), scales.split(sizes), strict=True)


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
    factor = cholesky(damp(hessian.clone(), ridge / 4, ridge))
    if factor is None:
        return torch.zeros_like(wanted)
    halfway = torch.linalg.solve_triangular(factor, wanted, upper=False)
    return torch.linalg.solve_triangular(factor.T, halfway, upper=True)
