"""AutoRound: Cheng et al., "Optimize Weight Rounding via Signed Gradient Descent for the Quantization of LLMs" (2023).

Each weight gets an offset of up to half a step before it is rounded, and each scale a factor. Both follow the sign of
their gradient, with a step that falls to zero, to bring the block's output to the float model's.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from np_cli.quantize.llm import ranks
from np_cli.quantize.llm.algorithms import gptq
from np_cli.quantize.llm.block import LoadedBlock
from np_cli.quantize.llm.hessians import input_powers
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.settings import AutoRoundParameters, GptqParameters
from np_cli.quantize.llm.static_scales import calibrate_scales

_FACTORS = (0.5, 1.25)


@dataclass(frozen=True)
class LearnedRounding:
    """What is learned for one layer."""

    linear: LoadedLinear
    first_scales: torch.Tensor
    factors: torch.Tensor
    offsets: torch.Tensor

    @classmethod
    def nearest(cls, linear: LoadedLinear, importance: torch.Tensor | None) -> "LearnedRounding":
        scales = linear.choose_scales(importance)
        return cls(
            linear, scales, torch.ones_like(linear.format.steps(scales)), linear.weight.new_zeros(linear.weight.shape)
        )

    def levels_and_scales(self) -> tuple[torch.Tensor, torch.Tensor]:
        _, shifted, scales = self._scaled_weights()
        return self.linear.format.element.round_(shifted), scales

    def weight(self) -> torch.Tensor:
        return self.linear.format.dequantized(*self.levels_and_scales())

    def descend(self, gradient: torch.Tensor, step: float, *, learn_ranges: bool) -> None:
        """One step of signed gradient descent, with a straight-through estimator that stops at clipped levels."""
        format, element = self.linear.format, self.linear.format.element
        exact, shifted, scales = self._scaled_weights()
        inside = element.is_in_range(shifted)
        signs = format.steps(scales).sign()[..., None]  # only the gradient's sign matters
        gradient = (format.grouped(gradient.nan_to_num(0)) * signs).flatten(-2)
        self.offsets.sub_(gradient.sign() * inside, alpha=step).clamp_(-0.5, 0.5)
        if learn_ranges:
            centres = format.centres(scales)
            unclipped = format.grouped(exact).where(format.grouped(inside), centres[..., None])
            slope = (format.grouped(gradient) * (format.grouped(element.round_(shifted)) - unclipped)).sum(dim=-1)
            # A factor moves the outermost weights by many levels, where an offset moves its weight by one.
            outermost = (centres - element.lowest) / element.spacing(exact.new_full((), element.lowest))
            self.factors.sub_(slope.sign() / outermost.clamp(min=1), alpha=step).clamp_(*_FACTORS)

    def _scaled_weights(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The weights in levels, the same with the learned offsets added, and the scales."""
        format = self.linear.format
        scales = format.rescaled(self.first_scales, self.factors)
        exact = format.unscaled(self.linear.weight, scales)
        return exact, exact + self.offsets * format.element.spacing(exact), scales


def quantize(block: LoadedBlock, parameters: AutoRoundParameters) -> None:
    foreign = [linear for linear in block.linears if linear.precision and linear.is_foreign]
    block.note("Rounded to nearest, as they run with the encoder and their error shows in the decoder", foreign)
    tuned = [linear for linear in block.linears if linear.precision and not linear.is_foreign]
    if not tuned:
        return
    calibrate_scales(block)
    importance, reached = input_powers(block, tuned), set[LoadedLinear]()
    roundings = [LearnedRounding.nearest(linear, importance.get(linear)) for linear in tuned]
    first_step = parameters.learning_rate or 1 / parameters.iterations
    checked, loss_at_first = list[int](), 0.0
    for iteration, batch in zip(range(parameters.iterations), _batches(block, parameters.batch_size), strict=False):
        weights = {each.linear: each.weight().requires_grad_() for each in roundings}
        with torch.enable_grad():
            loss = _loss(block, batch, weights)
        if iteration == 0:
            checked, loss_at_first = batch, loss
        seen = set().union(*ranks.gathered({each.name for each, weight in weights.items() if weight.grad is not None}))
        for each in roundings:
            weight = weights.pop(each.linear)
            if each.linear.name in seen:  # an expert may get no token
                gradient = ranks.summed_(torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous())
                reached.add(each.linear)
                step = first_step * (1 - iteration / parameters.iterations)
                each.descend(gradient, step, learn_ranges=parameters.learn_ranges)

    if not _loss(block, checked, {each.linear: each.weight() for each in roundings}) <= loss_at_first:
        block.note("Tuning raised the error, so they are rounded to nearest", tuned)
        roundings = [LearnedRounding.nearest(linear, importance.get(linear)) for linear in tuned]
    unchosen = [linear for linear in tuned if linear.expert is not None and linear not in reached]
    for each in (each for each in roundings if each.linear not in unchosen):
        block.set(each.linear, *each.levels_and_scales())
    if unchosen:
        block.note("Rounded by GPTQ on other experts' tokens, as no token chose them", unchosen)
        gptq.quantize(block, GptqParameters(channel_scaling=False, refit=False))


def _batches(block: LoadedBlock, windows: int) -> Iterator[list[int]]:
    """Yields batches of sample numbers without end, using each sample once before any comes again."""
    generator = torch.Generator().manual_seed(zlib.crc32(block.name.encode()))
    size = min(
        max(windows // ranks.count() // len(block.target(0)), 1), block.samples
    )  # a sample may hold several windows
    waiting: list[int] = []
    while True:
        if len(waiting) < size:
            waiting += torch.randperm(block.samples, generator=generator).tolist()
        yield waiting[:size]
        del waiting[:size]


def _loss(block: LoadedBlock, batch: Sequence[int], weights: Mapping[LoadedLinear, torch.Tensor]) -> float:
    """The block's output error on a batch. Its gradient is left in the `weights` that take one.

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
    return sum(ranks.gathered(total))
