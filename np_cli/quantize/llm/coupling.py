"""Letting a layer's outputs make up for each other's errors, as the final loss weighs them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import Self

import torch

from np_cli.formats.format import Format

FEWEST_TURNS, _MOST_TURNS = 4, 12  # each takes its own pass over the inputs
_TURNS_A_GAIN = 20

Solver = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""Gives the levels and scales of some outputs, from their weights and first scales."""


@dataclass
class OutputCurvature:
    """The final loss's curvature, damped, within blocks of a layer's outputs."""

    blocks: torch.Tensor  # [blocks, size, size]
    outputs: torch.Tensor  # [blocks, size]

    @classmethod
    def of_neighbours(cls, blocks: torch.Tensor) -> Self:
        return cls(blocks, torch.arange(blocks.shape[:2].numel(), device=blocks.device).view(blocks.shape[:2]))

    def divide_outputs(self, scales: torch.Tensor, rows: slice | None) -> None:
        factors = scales.new_ones(self.outputs.numel())
        factors[rows] = scales
        self.blocks.mul_(factors[self.outputs][:, :, None]).mul_(factors[self.outputs][:, None])

    def reorder_outputs(self, order: torch.Tensor) -> None:
        self.outputs = order.argsort()[self.outputs]

    @property
    def gain(self) -> float:
        """The share of the error that is saved if each output's is made up for by all the later ones."""
        pivots = torch.linalg.cholesky_ex(self.blocks).L.diagonal(dim1=1, dim2=2)
        return 1 - float((pivots.square() / self.blocks.diagonal(dim1=1, dim2=2)).mean())


@dataclass(frozen=True)
class _Turn:
    now: torch.Tensor  # the outputs that are rounded, by block
    later: torch.Tensor
    feedback: torch.Tensor  # [blocks, later, now]


def solve_coupled(
    weights: torch.Tensor,
    scales: torch.Tensor,
    format: Format,
    solve: Solver,
    curvatures: Mapping[int, OutputCurvature],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Solves a share of the outputs at a time. Those still to come make up for the errors of each share.

    The weights are [inputs, outputs], of layers side by side. `curvatures` are by their layer's first output.
    """
    if not curvatures:
        return solve(weights, scales)
    wanted, levels, scales = weights.clone(), torch.empty_like(weights), scales.clone()
    is_left = torch.ones(weights.shape[1], dtype=torch.bool, device=weights.device)
    for each in zip_longest(*(_turns(curvature, first, weights) for first, curvature in curvatures.items())):
        turns, is_later = list(filter(None, each)), torch.zeros_like(is_left)
        for turn in turns:
            is_later[turn.later] = True
        own, is_left = (is_left & ~is_later).nonzero()[:, 0], is_later
        levels[:, own], scales[own] = solve(wanted[:, own], scales[own])
        wanted[:, own] -= format.dequantized(levels[:, own].T, scales[own]).T
        for turn in turns:
            wanted[:, turn.later] += torch.einsum("ibn,bln->ibl", wanted[:, turn.now], turn.feedback)
    return levels, scales


def _turns(curvature: OutputCurvature, first: int, weights: torch.Tensor) -> Iterator[_Turn]:
    """The costliest outputs go first and in the smallest shares, so that the most are left to make up for them."""
    outputs = curvature.outputs + first
    costs = curvature.blocks.diagonal(dim1=1, dim2=2) * weights.norm(dim=0)[outputs].square()
    costs, order = costs.sort(dim=1, descending=True, stable=True)
    outputs = outputs.gather(1, order)
    blocks = curvature.blocks.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2).double()
    count = min(max(round(_TURNS_A_GAIN * curvature.gain), FEWEST_TURNS), _MOST_TURNS)
    totals = costs.sum(dim=0).sqrt().cumsum(dim=0)
    ends = torch.searchsorted(totals, totals[-1] * torch.arange(1, count, device=totals.device) / count)
    for start, stop in pairwise(sorted({0, *ends.tolist(), len(totals)})):
        feedback = torch.linalg.solve(blocks[:, stop:, stop:], blocks[:, stop:, start:stop])
        yield _Turn(outputs[:, start:stop], outputs[:, stop:], feedback.float())
