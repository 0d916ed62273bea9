"""The Hessians (Gram matrices) of a block's layers, summed over the calibration tokens, as GPTQ needs them."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch

from np_cli.quantize.llm import ranks
from np_cli.quantize.llm.block import LayerInputs, LoadedBlock
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.structure import BlockStage, InputGroup, rows

_HESSIAN_BYTES = 2**30  # of the routed experts that are observed in one pass
HELD_OUT = 4  # one sample in this many: the last ones, which are likeliest to be about something else
_POWER_SAMPLES = 4
_STRIP = 192
_SINK_WEIGHT = 128  # how many ordinary tokens an attention sink counts as, at most
_HUGE = 4  # times the size of an ordinary token's stream


@dataclass(frozen=True)
class MeanSink:
    """The attention sinks whose huge values a layer cancels, as one token that is scaled to count for all of them.

    A slight drift upstream makes a last block cancel too little, and nothing else of the token is then left. Sinks are
    alike, so their mean needs no damping.
    """

    inputs: torch.Tensor
    output_error: torch.Tensor


@dataclass(frozen=True)
class Hessians:
    """X is the working stream's inputs, once rounded, and E is the float model's outputs less the layers' on X."""

    linears: InputGroup
    tokens: int
    hessian: torch.Tensor  # X'X
    output_error: torch.Tensor | None  # X'E, [inputs, all the layers' outputs]
    fitted_hessian: torch.Tensor  # both again without the held-out samples, where there is an output error
    fitted_output_error: torch.Tensor
    sink: MeanSink | None  # the sums above hold these tokens too, with little weight


def input_powers(block: LoadedBlock, linears: Collection[LoadedLinear]) -> dict[LoadedLinear, torch.Tensor]:
    """Each input channel's sum of squares over a few samples; over all, for routed experts."""
    stride = 1 if any(linear.expert is not None for linear in linears) else max(1, block.samples // _POWER_SAMPLES)
    samples = range(0, block.samples if linears else 0, stride)
    powers: dict[LoadedLinear, torch.Tensor] = {}
    for observed in block.observe(linears, samples):
        for linear, inputs in observed.inputs.items():
            squares = inputs.square()
            totals = squares.sum(dim=1)
            emphasis = (4 * totals.median() / totals).nan_to_num(1).clamp(max=1)  # or a sink token would decide
            powers[linear] = powers.get(linear, 0) + emphasis @ squares
    found = ranks.gathered({linear.name: each for linear, each in powers.items()}, block.linears[0].weight.device)
    return {
        linear: sum(own) for linear in linears if (own := [each[linear.name] for each in found if linear.name in each])
    }


def stage_hessians(block: LoadedBlock, stage: BlockStage, with_output_error: bool) -> Iterator[Hessians]:
    """Yields the Hessians of this rank's share of the groups that have layers left to quantize."""
    left = (tuple(linear for linear in group if linear.precision and linear.levels is None) for group in stage)
    groups = list(filter(None, left))
    if not groups:
        return
    with_output_error = with_output_error and groups[0][0].expert is None
    at_once = max(1, _HESSIAN_BYTES // (4 * groups[0][0].weight.shape[1] ** 2))
    fitted = block.samples - math.ceil(block.samples / HELD_OUT) if with_output_error else 0
    for first in range(0, len(groups), at_once):
        sums = [_HessianSums(group, bool(fitted)) for group in groups[first : first + at_once]]
        watched = [each.linears[0] for each in sums]
        for sample, observed in enumerate(block.observe(watched)):
            for each in sums:
                each.add(block, sample, observed)
                if sample + 1 == fitted:
                    each.mark_fitted()
        found = [each.hessians() for each in sums]
        found, sums = list(ranks.share(found)), []
        while found:
            yield found.pop(0)


class _HessianSums:
    def __init__(self, linears: InputGroup, with_output_error: bool) -> None:
        self.linears = linears
        self._tokens = 0
        weight = linears[0].weight
        self._upper = weight.new_zeros(weight.shape[1], weight.shape[1])
        self._with_output_error = with_output_error
        self._by_inputs: torch.Tensor | None = None  # X'(float inputs - X), which is cheaper for layers that widen
        self._by_outputs: torch.Tensor | None = None
        self._fitted = (weight.new_zeros(()), weight.new_zeros(()))
        self._sinks = weight.new_zeros(1 + sum(weight.shape))  # their count, inputs and output errors

    def add(self, block: LoadedBlock, sample: int, observed: LayerInputs) -> None:
        first = self.linears[0]
        if (inputs := observed.inputs.get(first)) is None:
            return
        self._tokens += len(inputs)
        inputs = inputs if first.is_foreign else first.rounded_inputs(inputs)
        narrow = inputs.to(first.matmul_type)
        emphasis = _emphasis(block, sample, first, observed)
        weighted = narrow if emphasis is None else (inputs * emphasis[:, None]).to(narrow.dtype)
        for start in range(0, inputs.shape[1], _STRIP):
            strip = slice(start, start + _STRIP)
            _accumulated(self._upper[strip, start:], weighted[:, strip], narrow[:, start:])
        if not self._with_output_error:
            return
        original = block.observe_float(sample)
        drift = original.inputs[first] - inputs
        if len(self.linears) == 1 and (first in observed.residuals or len(first.weight) < inputs.shape[1]):
            error = first.apply(drift, first.weight)
            if first in observed.residuals:
                error += original.residuals[first] - observed.residuals[first]
                sinks = _cancelled_sinks(block, sample, first, original)
                self._sinks += torch.cat([torch.ones_like(inputs[sinks, :1]), inputs[sinks], error[sinks]], 1).sum(0)
            self._by_outputs = _accumulated(self._by_outputs, weighted, error)
        else:
            self._by_inputs = _accumulated(self._by_inputs, weighted, drift)

    def mark_fitted(self) -> None:
        self._fitted = self._hessian().clone(), self._output_error().clone()

    def hessians(self) -> Hessians:
        """Over the samples of all ranks."""
        output_error = ranks.summed_(self._output_error()) if self._with_output_error else None
        tokens, (fitted, fitted_error) = sum(ranks.gathered(self._tokens)), map(ranks.summed_, self._fitted)
        count, inputs, error = ranks.summed_(self._sinks).split([1, *reversed(self.linears[0].weight.shape)])
        sink = MeanSink(inputs / count.sqrt(), error / count.sqrt()) if count else None
        return Hessians(self.linears, tokens, ranks.summed_(self._hessian()), output_error, fitted, fitted_error, sink)

    def _hessian(self) -> torch.Tensor:
        """The Hessian, mirrored from its upper triangle in place, since a wide layer's is larger than its block."""
        for start in range(0, len(self._upper), _STRIP):
            strip, after = slice(start, start + _STRIP), slice(start + _STRIP, None)
            self._upper[after, strip] = self._upper[strip, after].T
        return self._upper

    def _output_error(self) -> torch.Tensor:
        if self._by_outputs is not None:
            return self._by_outputs
        return torch.cat([self._by_inputs @ linear.weight.T for linear in self.linears], dim=1)


def _accumulated(total: torch.Tensor | None, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    matmul = left.T @ right.to(left.dtype)
    return matmul.float() if total is None else total.add_(matmul)


def _cancelled_sinks(block: LoadedBlock, sample: int, linear: LoadedLinear, original: LayerInputs) -> torch.Tensor:
    """The rows from whose float stream this layer, as its block's last, takes huge values."""
    none = linear.weight.new_zeros(0, dtype=torch.long)
    if linear not in block.stages[-1][-1]:
        return none
    before, after = (rows(each).norm(dim=1) for each in (original.residuals[linear], block.target(sample)))
    if len(before) != len(after):
        return none
    return (before - after > _HUGE * before.median()).nonzero()[:, 0]


def _emphasis(block: LoadedBlock, sample: int, linear: LoadedLinear, observed: LayerInputs) -> torch.Tensor | None:
    """Each token's weight in the Hessian, or None if all are equal. An attention sink has a huge residual stream.

    Every query reads a sink's key and value, so in the first stage it counts as many tokens. An error that is added
    to its stream is divided by that stream's size in the next norm, so there it hardly counts.
    """
    is_first, writes = linear in block.stages[0][0], linear in observed.residuals
    if linear.expert is not None or linear.is_foreign or not (is_first or writes):
        return None
    powers = rows(block.target(sample)).square().sum(dim=1)
    if len(powers) != len(observed.inputs[linear]):
        return None
    if not writes:
        return (powers / powers.median()).nan_to_num(1).clamp(1, _SINK_WEIGHT)
    # A last block takes the sinks' huge values out again, through inputs that would drown all others.
    powers = torch.maximum(powers, observed.residuals[linear].square().sum(dim=1))
    return (powers.median() / powers).nan_to_num(1).clamp(max=4)
