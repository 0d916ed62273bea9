"""Putting an MLP's neurons in another order, which leaves the block's outputs as they are.

A group's step follows its largest weight. So neurons whose weights are large in the same rows should share a group, and
the other groups get finer steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from scipy.optimize import linear_sum_assignment

from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.structure import BlockStage, Trace

_GROUPS_AT_ONCE = 48  # that exchange neurons; the time for each weight grows with it
_EXCHANGES = 160  # of one neuron from each of them


@dataclass(frozen=True, eq=False)
class Neurons:
    """The outputs of `sources`, which are `reader`'s inputs. A fused source has several rows for each neuron."""

    sources: tuple[LoadedLinear, ...]
    reader: LoadedLinear

    def reorder(self, order: torch.Tensor) -> None:
        for source in self.sources:
            starts = torch.arange(0, len(source.weight), len(order), device=order.device)
            rows = (starts[:, None] + order).flatten()
            for tensor in (each for each in (source.weight, source.bias) if each is not None):
                tensor.copy_(tensor[rows])
            if source.output_curvature:
                source.output_curvature.reorder_outputs(rows)
        self.reader.weight.copy_(self.reader.weight[:, order])


def find_neurons(stages: Sequence[BlockStage], retrace: Callable[[], Trace]) -> list[Neurons]:
    """A candidate counts only if a random order leaves the block's outputs alone. Experts are tried together."""
    traced, found = retrace(), list[Neurons]()
    for before, stage in pairwise(stages):
        width = stage[0][0].weight.shape[1]
        fits = all(len(source.weight) % width == 0 and not source.is_foreign for source in before[0])
        if not fits or len(before) != len(stage) or len(stage[0]) > 1:
            continue
        candidates = [Neurons(sources, reader) for sources, (reader,) in zip(before, stage, strict=True)]
        order = torch.randperm(width, generator=torch.Generator().manual_seed(0)).to(stage[0][0].weight.device)
        for each in candidates:
            each.reorder(order)
        changed = retrace()
        for each in candidates:
            each.reorder(order.argsort())
        if changed.agrees_with(traced, [each.reader for each in candidates]):
            found += candidates
    return found


def order_for_groups(weight: torch.Tensor, size: int) -> torch.Tensor:
    """An order of the columns that lowers the sum of the squares of each group's largest weight."""
    generator, count = torch.Generator().manual_seed(0), weight.shape[1] // size
    squares, groups = weight.T.square().contiguous(), torch.arange(weight.shape[1], device=weight.device).view(-1, size)
    for done in range(0, _EXCHANGES, size):
        groups = groups.gather(1, torch.rand(count, size, generator=generator).argsort(dim=1).to(groups))
        for some in torch.randperm(count, generator=generator).to(groups).chunk(-(-count // _GROUPS_AT_ONCE)):
            groups[some] = _exchanged(groups[some], squares, min(size, _EXCHANGES - done))
    return groups.sort(dim=1).values.flatten()


def _exchanged(groups: torch.Tensor, squares: torch.Tensor, places: int) -> torch.Tensor:
    """Place by place, takes a neuron out of every group, and deals them out again in the best way."""
    after = squares.new_zeros(places + 1, len(groups), squares.shape[1])  # the largest from each place on
    for place in reversed(range(groups.shape[1])):
        torch.maximum(after[min(place + 1, places)], squares[groups[:, place]], out=after[min(place, places)])
    before = torch.zeros_like(after[0])
    for place in range(places):
        # max(a, b) is (a + b + |a - b|) / 2, and no deal changes the sum of a + b.
        costs = torch.cdist(before.maximum(after[place + 1]), squares[groups[:, place]], p=1).nan_to_num_()
        groups[:, place] = groups[linear_sum_assignment(costs.cpu().numpy())[1].tolist(), place]
        before = before.maximum(squares[groups[:, place]])
    return groups
