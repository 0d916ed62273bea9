"""Putting an MLP's neurons in another order, which leaves the block's outputs as they are.

A group's step follows its largest weight. So neurons whose weights are large in the same rows should share a group, and
the other groups get finer steps.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment

from np_cli.formats.floats import SmallFloat
from np_cli.formats.format import Format
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.structure import BlockStage, Trace

_FEWEST_TOKENS = 4  # in a trace; on one token, attention passes for an MLP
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
    for candidates in _candidates(stages) if len(traced.whole.inputs) >= _FEWEST_TOKENS else ():
        weight = candidates[0].reader.weight
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0)).to(weight.device)
        for each in candidates:
            each.reorder(order)
        changed = retrace()
        for each in candidates:
            each.reorder(order.argsort())
        if changed.agrees_with(traced, [each.reader for each in candidates]):
            found += candidates
    return found


def _candidates(stages: Sequence[BlockStage]) -> Iterator[list[Neurons]]:
    """Each layer that alone reads its input, with the last layers before it in its own module."""
    for index, stage in enumerate(stages):
        (reader, *others), width = stage[0], stage[0][0].weight.shape[1]
        for before in reversed(stages[:index] if not others else ()):
            sources = [tuple(each for each in group if each.parent == reader.parent) for group in before]
            fits = all(len(each.weight) % width == 0 and not each.is_foreign for each in sources[0])
            if sources[0] and fits and len(before) == len(stage):
                yield [Neurons(own, group[0]) for own, group in zip(sources, stage, strict=True)]
                break


def gains_from_order(format: Format) -> bool:
    """Small floats gain next to nothing, as their levels are closer together near zero whatever the step."""
    return bool(format.group_size) and format.bits < 8 and not isinstance(format.element, SmallFloat)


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
