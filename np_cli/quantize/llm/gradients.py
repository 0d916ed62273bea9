"""One backward pass of a language model, which holds one block in memory at a time and the blocks' inputs on disk.

The labels are drawn from the model's own predictions, so the squared gradients estimate the Fisher information, which
is the curvature of the model's KL divergence.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from np_cli.progress import Progress
from np_cli.quantize.llm import ranks
from np_cli.quantize.llm.layers import block_lists
from np_cli.quantize.llm.linears import Intercepting, LoadedLinear
from np_cli.quantize.llm.source import Source
from np_cli.quantize.llm.streams import BlockCall, InputCatcher, Sample, has_images
from np_cli.quantize.llm.structure import rows

GRADIENT_TOKENS = 4096
_WINDOW_TOKENS = 512
_LOGITS_AT_ONCE = 1 << 24

Watcher = Callable[[LoadedLinear, torch.Tensor, torch.Tensor], None]
"""Is shown a layer's inputs and its outputs, for which it may register hooks."""

HeadWatcher = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]
"""Is shown the head's inputs, their gradients and each label's probability, which it may overwrite."""


class GradientPass:
    """Making it runs the blocks forwards. Then come `through_head`, `through_blocks` and `to_embedding`, in order."""

    def __init__(self, source: Source, samples: Sequence[Sample], scratch: Path, progress: Progress) -> None:
        self._source, self._scratch, self._progress = source, scratch, progress
        model, (stack,) = source.model, source.plan.stacks
        self._blocks, self.windows = stack.blocks, _some_windows(samples, source.device)
        self.tokens = sum(window["input_ids"].numel() for window in self.windows)
        self._catcher = InputCatcher(model, [model.get_submodule(name) for name in stack.blocks], str(source.folder))
        with (
            source.loaded(source.needed_to_reach([stack], samples)),
            torch.enable_grad(),
            _Lookups(model) as self._lookups,
        ):
            self._entries, self._arguments = zip(*map(self._catcher.catch, self.windows), strict=True)
        self._states, self._gradients = [each.detach() for each in self._entries], list[torch.Tensor]()
        for index, name in enumerate(stack.blocks):
            progress("Weighing the layers", index, 2 * len(stack.blocks))
            torch.save(self._states, scratch / name)
            with source.loaded(source.names_in(name)), torch.no_grad():
                run = self._runner(index)
                self._states = [run(window, state) for window, state in enumerate(self._states)]

    def through_head(self, watch: HeadWatcher | None = None) -> None:
        source, generator, seen = self._source, torch.Generator().manual_seed(ranks.own()), list[torch.Tensor]()
        head = source.model.get_output_embeddings()
        with (
            source.loaded(source.names_outside(block_lists(source.model)), to_run=True),
            head.register_forward_pre_hook(lambda _, args: seen.append(args[0])),
            torch.enable_grad(),
        ):
            for state in self._states:
                for part in state.requires_grad_().split(max(1, _LOGITS_AT_ONCE // len(head.weight)), dim=1):
                    ids = part.new_zeros(part.shape[:2], dtype=torch.long)  # the blocks' output takes their place
                    logits = rows(self._catcher.logits({"input_ids": ids}, part))
                    inputs, odds = seen.pop(), logits.detach().softmax(dim=1).nan_to_num_(0)
                    draws = torch.rand(len(odds), 1, generator=generator).to(odds)
                    labels = torch.searchsorted(odds.cumsum(dim=1), draws)[:, 0].clamp_(max=odds.shape[1] - 1)
                    inputs.retain_grad()
                    torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
                    if watch:
                        watch(rows(inputs.detach()), rows(inputs.grad), odds)
        self._gradients = [state.grad for state in self._states]

    def through_blocks(self, watch: Watcher) -> Iterator[str]:
        """Yields each block's name once the gradients have passed it, from the last to the first."""
        source, steps = self._source, 2 * len(self._blocks)
        for index, name in reversed(list(enumerate(self._blocks))):
            self._progress("Weighing the layers", steps - index - 1, steps)
            states = torch.load(self._scratch / name)
            with source.loaded(source.names_in(name)), torch.enable_grad():
                run = self._runner(index, watch)
                for window, (state, gradient) in enumerate(zip(states, self._gradients, strict=True)):
                    run(window, state.requires_grad_()).backward(gradient)
            self._gradients = [state.grad for state in states]
            (self._scratch / name).unlink()
            yield name

    def to_embedding(self) -> list[torch.Tensor]:
        """For each window, the gradients of the rows that it looked up."""
        torch.autograd.backward(self._entries, self._gradients)
        return [rows(each.grad) for each in self._lookups.found]

    def _runner(self, index: int, watch: Watcher | None = None) -> Callable[[int, torch.Tensor], torch.Tensor]:
        """A function that runs a loaded block on one window's states."""
        source, name = self._source, self._blocks[index]
        linears = source.linears(
            name, [each for each in source.plan.layers if each.block == name and not each.obstacle]
        )

        def matmul(linear: LoadedLinear, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            own = inputs.view_as(inputs)  # layers share inputs, and each has its own gradient
            outputs = linear.apply(own, linear.weight, bias)
            if watch and inputs.numel() and outputs.requires_grad:
                watch(linear, own, outputs)
            return outputs

        def run(window: int, state: torch.Tensor) -> torch.Tensor:
            with Intercepting(linears, matmul):
                return BlockCall(state.clone, self._arguments[window][index]).through(source.model.get_submodule(name))

        return run


def _some_windows(samples: Sequence[Sample], device: str) -> list[Sample]:
    """The starts of windows from all over the samples. One with images stays whole."""
    windows: list[Sample] = []
    for sample in samples:
        starts = ({"input_ids": row[None, :_WINDOW_TOKENS]} for row in sample["input_ids"])
        windows += [sample] if has_images(sample) else starts
    count = min(len(windows), -(-GRADIENT_TOKENS // ranks.count() // windows[0]["input_ids"].numel()))
    chosen = (windows[number * len(windows) // count] for number in range(count))
    return [{name: tensor.to(device) for name, tensor in window.items()} for window in chosen]


class _Lookups(TorchFunctionMode):
    """Keeps the rows that are looked up in the embedding, before a model scales them, so that gradients reach them."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._table = model.get_input_embeddings()
        self.found: list[torch.Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        output = func(*args, **kwargs or {})
        if func is not torch.nn.functional.embedding or args[1] is not self._table.weight:
            return output
        self.found.append(output.float().requires_grad_())
        return self.found[-1].clone()
