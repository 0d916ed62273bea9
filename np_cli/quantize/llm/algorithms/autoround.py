"""AutoRound: Cheng et al., "Optimize Weight Rounding via Signed Gradient Descent for the Quantization of LLMs" (2023).

Each weight gets an offset of up to half a step before it is rounded, and each scale a factor. Both follow the sign of
their gradient, with a step that falls to zero, to bring the block's output to the float model's.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from np_cli.quantize.llm.block import Block
from np_cli.quantize.llm.linears import Linear
from np_cli.quantize.llm.moments import input_powers
from np_cli.quantize.llm.settings import AutoRoundParameters

_FACTORS = (0.5, 1.25)
_FACTOR_PACE = 0.125  # a factor moves the outermost weights by 8 levels, where an offset moves its weight by one


@dataclass(frozen=True)
class Rounding:
    """What is learned for one layer."""

    linear: Linear
    first_scales: torch.Tensor
    factors: torch.Tensor
    offsets: torch.Tensor

    @classmethod
    def nearest(cls, linear: Linear, importance: torch.Tensor | None) -> "Rounding":
        scales = linear.grid.scales(linear.weight, importance)
        return cls(linear, scales, torch.ones_like(scales), linear.weight.new_zeros(linear.weight.shape))

    def integers_and_scales(self) -> tuple[torch.Tensor, torch.Tensor]:
        levels, scales = self._levels_and_scales()
        return levels.add_(self.offsets).round_().clamp_(*self.linear.grid.levels), scales

    def weight(self) -> torch.Tensor:
        return self.linear.grid.dequantized(*self.integers_and_scales())

    def descend(self, gradient: torch.Tensor, step: float, *, learn_ranges: bool) -> None:
        """The rounded weight's gradient passes straight through rounding, and stops at a clipped level."""
        grid = self.linear.grid
        levels, scales = self._levels_and_scales()
        unclipped = (levels + self.offsets).round_()
        integers = unclipped.clamp(*grid.levels)
        inside = integers == unclipped
        gradient = grid.dequantized(gradient.nan_to_num(0), scales.sign())  # with respect to the levels, but for size
        self.offsets.sub_(gradient.sign() * inside, alpha=step).clamp_(-0.5, 0.5)
        if learn_ranges:
            slope = grid.grouped(gradient * (integers - levels * inside)).sum(dim=-1)
            self.factors.sub_(slope.sign(), alpha=step * _FACTOR_PACE * 8 / -grid.levels[0]).clamp_(*_FACTORS)

    def _levels_and_scales(self) -> tuple[torch.Tensor, torch.Tensor]:
        grid = self.linear.grid
        scales = grid.storable(self.first_scales * self.factors)
        return (grid.grouped(self.linear.weight) / scales[..., None]).flatten(-2), scales


def quantize(block: Block, parameters: AutoRoundParameters) -> None:
    foreign = [linear for linear in block.linears if linear.precision and linear.is_foreign]
    block.note("Rounded to nearest, as they run with the encoder and their error shows in the decoder", foreign)
    tuned = [linear for linear in block.linears if linear.precision and not linear.is_foreign]
    if not tuned:
        return
    importance = input_powers(block, tuned)
    unreached = [linear for linear in tuned if linear.expert is not None and linear not in importance]
    block.note("Rounded to nearest, as no calibration token reached them", unreached)
    roundings = [Rounding.nearest(linear, importance.get(linear)) for linear in tuned]
    first_step = parameters.learning_rate or 1 / parameters.iterations
    checked, loss_at_first = list[int](), 0.0
    for iteration, batch in zip(range(parameters.iterations), _batches(block, parameters.batch_size), strict=False):
        weights = {each.linear: each.weight().requires_grad_() for each in roundings}
        with torch.enable_grad():
            loss = _loss(block, batch, weights)
        if iteration == 0:
            checked, loss_at_first = batch, loss
        for each in roundings:
            if (gradient := weights.pop(each.linear).grad) is not None:  # an expert may get no token
                step = first_step * (1 - iteration / parameters.iterations)
                each.descend(gradient, step, learn_ranges=parameters.learn_ranges)

    if not _loss(block, checked, {each.linear: each.weight() for each in roundings}) <= loss_at_first:
        block.note("Tuning raised the error, so they are rounded to nearest", tuned)
        roundings = [Rounding.nearest(linear, importance.get(linear)) for linear in tuned]
    for each in roundings:
        block.set(each.linear, *each.integers_and_scales())


def _batches(block: Block, windows: int) -> Iterator[list[int]]:
    """Endlessly, each sample once before any comes again."""
    generator = torch.Generator().manual_seed(zlib.crc32(block.name.encode()))
    size = min(max(windows // len(block.target(0)), 1), block.samples)  # a sample may hold several windows
    waiting: list[int] = []
    while True:
        if len(waiting) < size:
            waiting += torch.randperm(block.samples, generator=generator).tolist()
        yield waiting[:size]
        del waiting[:size]


def _loss(block: Block, batch: Sequence[int], weights: Mapping[Linear, torch.Tensor]) -> float:
    """Leaves its gradient in the `weights` that take one.

    A token's squared error counts relative to its size, as the next norm will see it. Otherwise the few attention
    sinks, which are hundreds of times larger than the rest, would be all that is fitted.
    """
    total = 0.0
    for sample in batch:
        target = block.target(sample)
        errors = (block.run(sample, weights) - target).square().sum(dim=-1)
        loss = (errors / target.square().sum(dim=-1).clamp(min=1e-12)).sum()
        if loss.requires_grad:
            loss.backward()
        total += loss.item()
    return total
