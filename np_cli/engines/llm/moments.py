"""Sums over the calibration tokens of what a block's layers are given, for the algorithms that solve least squares."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch

from np_cli.engines.llm.block import Block, Seen
from np_cli.engines.llm.linears import Linear
from np_cli.engines.llm.structure import Group, Stage, rows

_HESSIAN_BYTES = 2**30  # of the routed experts that are observed in one pass
_HELD_OUT = 4  # one sample in this many
_POWER_SAMPLES = 4
_STRIP = 192
SINK = 1.0


@dataclass(frozen=True)
class Moments:
    """With X the working stream's inputs, and S what the layers' outputs on them lack of the float model's."""

    linears: Group
    tokens: int
    hessian: torch.Tensor  # X'X
    shortfall: torch.Tensor | None  # X'S, [inputs, all the layers' outputs]
    held_hessian: torch.Tensor  # the parts of both that came from the held-out samples
    held_shortfall: torch.Tensor


def input_powers(block: Block, linears: Collection[Linear]) -> dict[Linear, torch.Tensor]:
    """Each input channel's sum of squares over a few samples; over all, for routed experts."""
    stride = 1 if any(linear.expert is not None for linear in linears) else max(1, block.samples // _POWER_SAMPLES)
    samples = range(0, block.samples if linears else 0, stride)
    powers: dict[Linear, torch.Tensor] = {}
    for seen in block.observe(linears, samples):
        for linear, inputs in seen.inputs.items():
            squares = inputs.square()
            totals = squares.sum(dim=1)
            emphasis = (4 * totals.median() / totals).nan_to_num(1).clamp(max=1)  # or a sink token would decide
            powers[linear] = powers.get(linear, 0) + emphasis @ squares
    return powers


def stage_moments(block: Block, stage: Stage, with_shortfall: bool) -> Iterator[Moments]:
    """For each group of the stage that has layers to quantize."""
    groups = [chosen for group in stage if (chosen := tuple(linear for linear in group if linear.precision))]
    if not groups:
        return
    with_shortfall = with_shortfall and groups[0][0].expert is None
    at_once = max(1, _HESSIAN_BYTES // (4 * groups[0][0].weight.shape[1] ** 2))
    held_out = [sample for sample in range(block.samples) if with_shortfall and sample % _HELD_OUT == 1]
    samples = held_out + [sample for sample in range(block.samples) if sample not in held_out]
    for first in range(0, len(groups), at_once):
        sums = [_Sums(group, bool(held_out)) for group in groups[first : first + at_once]]
        watched = [each.linears[0] for each in sums]
        for done, (sample, seen) in enumerate(zip(samples, block.observe(watched, samples), strict=True), start=1):
            for each in sums:
                each.add(block, sample, seen)
                if done == len(held_out):
                    each.hold()
        while sums:
            yield sums.pop(0).moments()


class _Sums:
    def __init__(self, linears: Group, with_shortfall: bool) -> None:
        self.linears = linears
        self._tokens = 0
        weight = linears[0].weight
        self._upper = weight.new_zeros(weight.shape[1], weight.shape[1])
        self._with_shortfall = with_shortfall
        self._by_inputs: torch.Tensor | None = None  # X'(float inputs - X), which is cheaper for layers that widen
        self._by_outputs: torch.Tensor | None = None
        self._held = (weight.new_zeros(()), weight.new_zeros(()))

    def add(self, block: Block, sample: int, seen: Seen) -> None:
        first = self.linears[0]
        if (inputs := seen.inputs.get(first)) is None:
            return
        self._tokens += len(inputs)
        weighted = inputs
        if first.expert is None and not first.is_foreign and len(target := rows(block.target(sample))) == len(inputs):
            weighted = inputs * _emphasis(target, first in seen.residuals)[:, None]
        for start in range(0, inputs.shape[1], _STRIP):
            self._upper[start : start + _STRIP, start:].addmm_(weighted[:, start : start + _STRIP].T, inputs[:, start:])
        if not self._with_shortfall:
            return
        original = block.observe_float(sample)
        drift = original.inputs[first] - inputs
        if len(self.linears) == 1 and (first in seen.residuals or len(first.weight) < inputs.shape[1]):
            lacking = drift @ first.weight.T
            if first in seen.residuals:
                lacking += original.residuals[first] - seen.residuals[first]
            self._by_outputs = _accumulated(self._by_outputs, weighted, lacking)
        else:
            self._by_inputs = _accumulated(self._by_inputs, weighted, drift)

    def hold(self) -> None:
        self._held = self._hessian(), self._shortfall()

    def moments(self) -> Moments:
        shortfall = self._shortfall() if self._with_shortfall else None
        return Moments(self.linears, self._tokens, self._hessian(), shortfall, *self._held)

    def _hessian(self) -> torch.Tensor:
        return self._upper.triu().add_(self._upper.triu(1).T)

    def _shortfall(self) -> torch.Tensor:
        if self._by_outputs is not None:
            return self._by_outputs.clone()
        return torch.cat([self._by_inputs @ linear.weight.T for linear in self.linears], dim=1)


def _accumulated(total: torch.Tensor | None, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left.T @ right if total is None else total.addmm_(left.T, right)


def _emphasis(stream: torch.Tensor, writes: bool) -> torch.Tensor:
    """The next norm divides a token's error by the token's size, which for an attention sink is huge."""
    powers = stream.square().sum(dim=1)
    if not writes:
        return torch.ones_like(powers) if SINK == 1 else (powers.median() / powers).nan_to_num(1).clamp(max=4) ** SINK
    return (powers.median() / powers).nan_to_num(1).clamp(max=4)
