"""The ranges of layers' inputs and a sample of their tokens, by which channel scales are tried."""

from collections.abc import Collection, Mapping

import torch

from np_cli.formats.format import Format, Granularity
from np_cli.formats.integers import INT8, int8_activations
from np_cli.formats.precision import Precision
from np_cli.quantize.llm import ranks
from np_cli.quantize.llm.block import LoadedBlock
from np_cli.quantize.llm.linears import LoadedLinear

_KEPT_TOKENS = 256
_ROWS = 512  # of a weight, which are enough to compare errors by
# A layer that stays in float is smoothed for this precision, which a later step may give it.
_W8A8 = Precision(Format(INT8, Granularity.CHANNEL), int8_activations(Granularity.TOKEN, is_static=False))


class InputRanges:
    """Each input channel's largest magnitude over all tokens, and a uniform sample of the tokens."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.tokens = 0
        self.amax = weight.new_zeros(weight.shape[1])
        self.kept = weight.new_zeros(0, weight.shape[1])
        self._priorities = torch.zeros(0)
        self._generator = torch.Generator().manual_seed(0)

    def add(self, tokens: torch.Tensor) -> None:
        self.tokens += len(tokens)
        self.amax = torch.maximum(self.amax, tokens.abs().amax(dim=0))
        priorities = torch.cat([self._priorities, torch.rand(len(tokens), generator=self._generator)])
        self._priorities, drawn = priorities.topk(min(_KEPT_TOKENS, len(priorities)))
        self.kept = torch.cat([self.kept, tokens])[drawn.to(tokens.device)]


def observe_ranges(block: LoadedBlock, linears: Collection[LoadedLinear]) -> dict[LoadedLinear, InputRanges]:
    """Those of the layers that some token reached. Each rank keeps tokens of its own."""
    groups = [group for stage in block.stages for group in stage if any(each in linears for each in group)]
    shared = {group[0]: InputRanges(group[0].weight) for group in groups}
    for observed in block.observe(shared) if shared else ():
        for linear, tokens in observed.inputs.items():
            shared[linear].add(tokens)
    for ranges in shared.values():
        counts, amax = zip(*ranks.gathered((ranges.tokens, ranges.amax), ranges.amax.device), strict=True)
        ranges.tokens, ranges.amax = sum(counts), torch.stack(amax).amax(dim=0)
    return {each: shared[group[0]] for group in groups if shared[group[0]].tokens for each in group if each in linears}


def rounding_error(readers: Mapping[LoadedLinear, InputRanges], columns: torch.Tensor, of_weights: float = 1) -> float:
    """The relative squared error of the layers' outputs, with their inputs divided by `columns`.

    Only the share `of_weights` of the error that rounding the weights makes is counted.
    """
    errors = columns.new_zeros(())
    for linear, ranges in readers.items():
        precision, weight = linear.precision or _W8A8, linear.weight[:: -(-len(linear.weight) // _ROWS)] * columns
        format, tokens = precision.weights.for_dtype(torch.float32), ranges.kept / columns
        sizes = ranges.kept.square().sum(dim=1, keepdim=True)
        emphasis = (16 * sizes.nanmedian() / sizes).nan_to_num(1).clamp(max=1)  # or a sink token would decide
        noise = of_weights * (tokens @ format.rounded(weight, format.scales(weight)).sub_(weight).T).square_()
        if precision.activations:
            inputs = precision.activations.for_dtype(torch.float32)
            is_shared = precision.is_static or inputs.granularity is Granularity.TENSOR  # then not only by those kept
            scale = inputs.scale_for((ranges.amax / columns).max()) if is_shared else None
            noise += ((inputs.rounded_inputs(tokens, scale) - tokens) @ weight.T).square_()
        signal = ((tokens @ weight.T).square_() * emphasis).sum().clamp(min=1e-20)
        errors += ranges.tokens * (noise * emphasis).sum() / signal
    return float(errors)
