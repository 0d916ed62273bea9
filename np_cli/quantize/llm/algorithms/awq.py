"""AWQ: Lin et al., "Activation-aware Weight Quantization for LLM Compression and Acceleration" (2023).

A weight's rounding error is multiplied by its input, so the columns with large inputs matter most. Scaling those up
before rounding, and their inputs down, shrinks their errors at little cost to the rest.
"""

from collections.abc import Mapping

import torch

from np_cli.quantize.llm import ranks
from np_cli.quantize.llm.block import UNREACHED, LoadedBlock
from np_cli.quantize.llm.folds import Fold
from np_cli.quantize.llm.input_ranges import InputRanges, observe_ranges, rounding_error
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.settings import AwqParameters

_SKETCH_ROWS = 512
_QUIETEST = 0.05  # of the mean size; a channel that calibration leaves silent must not be scaled away
_SHRINKS = torch.linspace(1, 0.5, 21).tolist()


class InputSketch:
    """A count sketch of a layer's inputs, whose size does not depend on the number of tokens.

    Each token is added, with a random sign, to a random row of `sketch`. A linear map's squared output on the sketch
    is then in expectation that on all the tokens, and unlike a sample of them it misses no rare, huge one.
    """

    def __init__(self, weight: torch.Tensor) -> None:
        self.tokens = 0
        self.total_size = weight.new_zeros(weight.shape[1])
        self.sketch = weight.new_zeros(_SKETCH_ROWS, weight.shape[1])
        self._generator = torch.Generator().manual_seed(ranks.own())

    def add(self, tokens: torch.Tensor) -> None:
        self.tokens += len(tokens)
        self.total_size += tokens.abs().sum(dim=0)
        for piece in tokens.split(_SKETCH_ROWS):  # distinct rows, so that a GPU adds them in a fixed order
            rows = torch.randperm(_SKETCH_ROWS, generator=self._generator)[: len(piece)]
            signs = torch.randint(2, (len(piece), 1), generator=self._generator) * 2 - 1
            self.sketch.index_add_(0, rows.to(piece.device), piece * signs.to(piece))


def quantize(block: LoadedBlock, parameters: AwqParameters) -> None:
    inputs = _observe(block)
    ranges = observe_ranges(block, [each for each in inputs if each.has_coarse_inputs])
    for fold in block.folds:
        if readers := {reader: inputs[reader] for reader in fold.readers if reader in inputs}:
            scales = block.scale(fold, _best_scales(fold, readers, ranges, parameters.grid_points))
            for shared in set(readers.values()):
                shared.sketch /= scales[fold.channels]
    for linear, sketched in ranks.share(list(inputs.items())):
        scales = linear.choose_scales(sketched.sketch.square().sum(dim=0))
        if parameters.clip and not linear.format.rows_share_scales:
            scales = _clipped(linear, scales, sketched.sketch)
        block.set(linear, linear.format.levels(linear.weight, scales), scales)
    block.exchange(ranks.share(list(inputs)))


def _observe(block: LoadedBlock) -> dict[LoadedLinear, InputSketch]:
    """A sketch of the inputs of each layer that is to be quantized, and that some token reached."""
    groups = [group for stage in block.stages for group in stage if any(linear.precision for linear in group)]
    shared = {group[0]: InputSketch(group[0].weight) for group in groups}
    for observed in block.observe(shared):
        for linear, tokens in observed.inputs.items():
            shared[linear].add(tokens)
    for each in shared.values():
        each.tokens = sum(ranks.gathered(each.tokens))
        ranks.summed_(each.total_size)
        ranks.summed_(each.sketch)
    inputs = {linear: shared[group[0]] for group in groups for linear in group if linear.precision}
    unreached = [linear for linear, sketched in inputs.items() if not sketched.tokens]
    block.note(UNREACHED, unreached)
    return {linear: sketched for linear, sketched in inputs.items() if sketched.tokens}


def _best_scales(
    fold: Fold,
    readers: Mapping[LoadedLinear, InputSketch],
    ranges: Mapping[LoadedLinear, InputRanges],
    grid_points: int,
) -> torch.Tensor:
    """The power of the inputs' mean sizes that gives the least output error. The power 0 changes nothing."""
    sizes = fold.pooled(torch.stack([sketched.total_size for sketched in readers.values()]).sum(dim=0))
    sizes = (sizes / sizes.mean()).nan_to_num(1).clamp(min=_QUIETEST)
    sizes /= (sizes.max() * sizes.min()).sqrt()
    candidates = [sizes ** (step / grid_points) for step in range(grid_points)]
    # Rounding is not linear, so a layer that rounds its inputs is judged on real tokens and not on the sketch.
    rounded = {linear: ranges[linear] for linear in readers if linear in ranges}
    errors = sizes.new_tensor([rounding_error(rounded, each[fold.channels]) for each in candidates])
    for linear, sketched in (each for each in readers.items() if each[0] not in rounded):
        # Relative to each layer's own output, or the queries' large weights would drown the values' small ones.
        share = sketched.tokens / (sketched.sketch @ linear.weight.T).square().sum().clamp(min=1e-20)
        for index, candidate in enumerate(candidates):
            columns = candidate[fold.channels]
            scaled = linear.weight * columns
            error = linear.format.rounded(scaled, linear.format.scales(scaled)).sub_(scaled)
            errors[index] += share * ((sketched.sketch / columns) @ error.T).square().sum()
    return candidates[int(errors.argmin())]


def _clipped(linear: LoadedLinear, scales: torch.Tensor, sketch: torch.Tensor) -> torch.Tensor:
    """Shrinks each scale as far as lowers the error in its own group's share of the output."""
    format = linear.format
    factors = format.grouped(sketch).transpose(0, 1)  # [groups, sketch rows, group size]
    if factors.shape[2] < factors.shape[1]:
        factors = torch.linalg.qr(factors, mode="r").R  # the same lengths from fewer rows
    best, least = torch.ones_like(format.steps(scales)), torch.full_like(format.steps(scales), torch.inf)
    for shrink in _SHRINKS:
        tried = format.rescaled(scales, shrink)
        errors = format.grouped(format.rounded(linear.weight, tried).sub_(linear.weight)).transpose(0, 1)
        error = (errors @ factors.mT).square_().sum(dim=2).T
        best, least = torch.where(error < least, shrink, best), torch.minimum(error, least)
    return format.rescaled(scales, best)
