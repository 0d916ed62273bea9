"""What a stack's blocks are called with, caught from the model's own forward pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from np_cli.errors import InputError

Sample = Mapping[str, torch.Tensor]
"""The model's keyword arguments for one batch, with no padding."""

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""What a block takes after the hidden states: masks, positions, an encoder's output."""


class Finished(Exception):
    """Ends a forward pass that has given all that was wanted of it."""


@dataclass(frozen=True)
class BlockCall:
    hidden: Callable[[], torch.Tensor]  # read from disk each time, so memory does not follow the number of samples
    arguments: Arguments

    def through(self, block: torch.nn.Module, hidden: torch.Tensor | None = None) -> torch.Tensor:
        args, kwargs = self.arguments
        output = block(self.hidden() if hidden is None else hidden, *args, **kwargs)
        return output if isinstance(output, torch.Tensor) else output[0]


@dataclass(frozen=True)
class BlockInputs:
    float: Sequence[BlockCall]
    working: Sequence[BlockCall]
    probe: BlockCall  # a few random tokens, for finding the block's structure


@contextmanager
def replacing_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own:
            module.forward = own


class Catcher:
    """Runs a model with its blocks passed over. Each stack's first block must be loaded.

    A block may return more than hidden states, as T5's first does its position bias. Then the first one really runs,
    and the others repeat what it added.
    """

    def __init__(self, model: torch.nn.Module, blocks: Sequence[torch.nn.Module], where: str) -> None:
        self._model, self._blocks, self._where = model, blocks, where
        self._returns_more: dict[torch.nn.Module, bool] = {}
        self._previous: list[Any] = []

    def catch(
        self, sample: Sample, earlier: Sequence[tuple[Sequence[torch.nn.Module], torch.Tensor]]
    ) -> tuple[torch.Tensor, list[Arguments]]:
        """The stack's input and each block's arguments. `earlier` has the stacks that run before it, and their outputs."""
        caught: list[tuple[torch.Tensor, Arguments]] = []
        extras: list[Any] = []

        def passed_over(
            first: Callable[..., Any] | None, result: torch.Tensor | None, /, *args: Any, **kwargs: Any
        ) -> Any:
            hidden, args = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), args)
            if result is None:
                caught.append((hidden, (args, kwargs)))
                if len(caught) == len(self._blocks):
                    raise Finished
            if first is not None:
                output = first(hidden.clone(), *args, **kwargs) if self._returns_more.get(first, True) else hidden
                self._returns_more[first] = not isinstance(output, torch.Tensor)
                extras[:] = [output[1:]] if self._returns_more[first] else []
            hidden = hidden if result is None else result
            return (hidden, *extras[0]) if extras else hidden

        with ExitStack() as replaced, suppress(Finished):
            for blocks, result in [*earlier, (self._blocks, None)]:
                for block in blocks:
                    first = block.forward if block is blocks[0] else None
                    replaced.enter_context(replacing_forward(block, partial(passed_over, first, result)))
            self._model(**sample, use_cache=False)
        if len(caught) != len(self._blocks) or not all(torch.equal(hidden, caught[0][0]) for hidden, _ in caught):
            problem = "The model does not simply pass each block's output to the next, so np cannot calibrate it."
            raise InputError(problem, "Use `algorithm: RTN` with a scheme other than W8-A8.", self._where)
        return caught[0][0], self._shared([arguments for _, arguments in caught])

    def _shared(self, arguments: list[Arguments]) -> list[Arguments]:
        """Windows of one length have the same masks and positions, which are kept once."""
        leaves, layout = tree_flatten(arguments)
        if len(leaves) == len(self._previous):
            same: dict[int, Any] = {}
            for new, old in zip(leaves, self._previous, strict=True):
                if id(new) not in same and isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor):
                    same[id(new)] = old if new.dtype == old.dtype and torch.equal(new, old) else new
            leaves = [same.get(id(leaf), leaf) for leaf in leaves]
        self._previous = leaves
        return tree_unflatten(leaves, layout)
