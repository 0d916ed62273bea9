"""The arguments of a stack's blocks, captured from the model's own forward pass."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from np_cli.errors import InputError
from np_cli.models.checkpoint.loader import replacing_forward

Sample = Mapping[str, torch.Tensor]
"""The model's keyword arguments for one batch, with no padding."""

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""What a block takes after the hidden states: masks, positions, an encoder's output."""

_ADDED = "np_added"  # among the arguments: what the model adds to the hidden states before the block


def has_images(sample: Sample) -> bool:
    return "pixel_values" in sample and "input_ids" in sample


class Finished(Exception):
    """Ends a forward pass early, once the wanted activations are captured."""


@dataclass(frozen=True)
class BlockCall:
    hidden: Callable[[], torch.Tensor]  # read from disk each time, so memory does not follow the number of samples
    arguments: Arguments

    def through(self, block: torch.nn.Module) -> torch.Tensor:
        args, kwargs = self.arguments
        hidden, others = self.hidden(), {name: each for name, each in kwargs.items() if name != _ADDED}
        output = block(hidden + kwargs[_ADDED] if _ADDED in kwargs else hidden, *args, **others)
        return output if isinstance(output, torch.Tensor) else output[0]


@dataclass(frozen=True)
class BlockInputs:
    float: Sequence[BlockCall]
    working: Sequence[BlockCall]
    probe: BlockCall  # a few random tokens, for finding the block's structure


class InputCatcher:
    """Runs a model up to the end of a stack, passing over the stack's blocks. The first of them must be loaded.

    A block may return more than hidden states, as T5's first does its position bias. Then the first one really runs,
    and the others repeat what it added.
    """

    def __init__(self, model: torch.nn.Module, blocks: Sequence[torch.nn.Module], where: str) -> None:
        self._model, self._blocks, self._where = model, blocks, where
        self._returns_more, self._extra_count = True, 0
        self._previous: list[Any] = []

    def catch(self, sample: Sample) -> tuple[torch.Tensor, list[Arguments]]:
        """The stack's input, and each block's other arguments."""
        caught: list[tuple[torch.Tensor, Arguments]] = []
        extras: list[Any] = []
        first = self._blocks[0].forward

        def passed_over(*args: Any, **kwargs: Any) -> Any:
            hidden, args = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), args)
            if caught and has_images(sample):  # Qwen3-VL adds more of the tower's features after its first blocks
                if hidden.any():
                    kwargs[_ADDED] = hidden.detach()
                hidden = caught[0][0]
            caught.append((hidden, (args, kwargs)))
            if len(caught) == 1 and self._returns_more:
                output = first(hidden.clone(), *args, **kwargs)
                self._returns_more = not isinstance(output, torch.Tensor)
                extras.extend(output[1:] if self._returns_more else ())
                self._extra_count = len(extras)
            if len(caught) == len(self._blocks):
                raise Finished
            hidden = torch.zeros_like(hidden) if has_images(sample) else hidden
            return (hidden, *extras) if self._returns_more else hidden

        with ExitStack() as replaced, suppress(Finished):
            for block in self._blocks:
                replaced.enter_context(replacing_forward(block, passed_over))
            self._model(**sample, use_cache=False)
        if len(caught) != len(self._blocks) or not all(torch.equal(hidden, caught[0][0]) for hidden, _ in caught):
            problem = "The model does not simply pass each block's output to the next, so np cannot calibrate it."
            raise InputError(problem, "Use `algorithm: RTN` with a scheme other than W8-A8.", self._where)
        return caught[0][0], self._shared([arguments for _, arguments in caught])

    def logits(self, sample: Sample, hidden: torch.Tensor) -> torch.Tensor:
        """The rest of the model, given the stack's output. `catch` has been called before."""
        output = (hidden, *[None] * self._extra_count) if self._returns_more else hidden
        with ExitStack() as replaced:
            for block in self._blocks:
                replaced.enter_context(replacing_forward(block, lambda *args, **kwargs: output))
            return self._model(**sample, use_cache=False).logits

    def _shared(self, arguments: list[Arguments]) -> list[Arguments]:
        """The arguments, sharing the masks and positions that equal the previous sample's, to save memory."""
        leaves, layout = tree_flatten(arguments)
        leaves = [each.detach() if getattr(each, "requires_grad", False) else each for each in leaves]
        if len(leaves) == len(self._previous):
            same: dict[int, Any] = {}
            for new, old in zip(leaves, self._previous, strict=True):
                if id(new) not in same and isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor):
                    same[id(new)] = old if new.dtype == old.dtype and torch.equal(new, old) else new
            leaves = [same.get(id(leaf), leaf) for leaf in leaves]
        self._previous = leaves
        return tree_unflatten(leaves, layout)
