"""A cache of activations with a size limit. Those that do not fit are computed again, to the same bits."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from np_cli.models.checkpoint.loader import replacing_forward
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.structure import BlockStage

KEPT_BYTES = 600 * 2**20


class CacheBudget:
    def __init__(self) -> None:
        self._taken: Counter[Hashable] = Counter()

    def take(self, owner: Hashable, tensors: Iterable[torch.Tensor]) -> bool:
        """Reserves room for the tensors, and returns False if there is none."""
        size = sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())
        if self._taken.total() + size > KEPT_BYTES:
            return False
        self._taken[owner] += size
        return True

    def release(self, owner: Hashable) -> None:
        del self._taken[owner]


class OutputCache:
    """The outputs of a block's finished parts, so that quantizing it stage by stage costs about one pass."""

    def __init__(self, block: torch.nn.Module, stages: Sequence[BlockStage], budget: CacheBudget) -> None:
        self._budget = budget
        self._stage_of = {linear: index for index, stage in enumerate(stages) for group in stage for linear in group}
        self._parts: dict[torch.nn.Module, list[LoadedLinear]] = {}
        for name, part in block.named_modules():
            if inside := [linear for linear in self._stage_of if linear.parameter.startswith(f"{name}.")]:
                self._parts[part] = inside
        self._last_stage = {part: max(map(self._stage_of.__getitem__, inside)) for part, inside in self._parts.items()}
        self._kept: dict[torch.nn.Module, dict[tuple[int, int], tuple[Any, list[int]]]] = {}

    def forget(self, changed: Iterable[LoadedLinear]) -> None:
        first = min((self._stage_of.get(linear, 0) for linear in changed), default=0)
        for part in [part for part in self._kept if self._last_stage[part] >= first]:
            del self._kept[part]
            self._budget.release(part)

    @contextmanager
    def replaying(self, sample: int, must_run: Collection[LoadedLinear]) -> Iterator[None]:
        with ExitStack() as replaced:
            calls: Counter[torch.nn.Module] = Counter()
            for part, inside in self._parts.items():
                if all(each not in must_run and (each.levels is not None or not each.precision) for each in inside):
                    cached = partial(self._cached, part, part.forward, sample, calls)
                    replaced.enter_context(replacing_forward(part, cached))
            yield

    def _cached(
        self,
        part: torch.nn.Module,
        forward: Callable[..., Any],
        sample: int,
        calls: Counter[torch.nn.Module],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        calls[part] += 1
        kept = self._kept.setdefault(part, {})
        output, versions = kept.get((sample, calls[part]), (None, None))
        if versions != _versions(output):  # not kept, or since changed in place
            output = forward(*args, **kwargs)
            if self._budget.take(part, _tensors(output)):
                kept[sample, calls[part]] = output, _versions(output)
        return output


def _tensors(output: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]


def _versions(output: Any) -> list[int]:
    return [tensor._version for tensor in _tensors(output)]
