"""How much the model's KL divergence grows with an error in each weight, from one pass of its gradients.

The labels are drawn from the model's own predictions, so the squared gradients estimate the Fisher information, which
is the divergence's curvature. A layer's is taken to be the product of one for its outputs and one for its inputs, as in
K-FAC. The pass holds one block in memory at a time, and keeps the blocks' inputs on disk.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from np_cli.formats.format import Format
from np_cli.progress import Progress
from np_cli.quantize.llm.layers import block_lists, table_names
from np_cli.quantize.llm.linears import Intercepting, LoadedLinear
from np_cli.quantize.llm.source import Source
from np_cli.quantize.llm.streams import BlockCall, InputCatcher, Sample
from np_cli.quantize.llm.structure import rows

_TOKENS = 4096
_WINDOW_TOKENS = 512
_LOGITS_AT_ONCE = 1 << 24


@dataclass
class Curvature:
    """Errors E in a weight, [outputs, inputs], add about `sum(outputs * diag(E @ inputs @ E.T))` to the KLD."""

    outputs: torch.Tensor  # it sums to 1; of all routed experts in turn, which share `inputs`
    inputs: torch.Tensor
    tokens: float  # how many tokens of equal weight `inputs` is worth
    input_errors: Mapping[Format, float]  # what rounding the layer's inputs to each format adds to the KLD


@dataclass
class _Sums:
    """A weight's sums over the tokens, each of which counts by the squared size of its gradient."""

    input_formats: Collection[Format]
    outputs: dict[int, torch.Tensor] = field(default_factory=dict)  # by expert
    inputs: torch.Tensor | float = 0.0
    sizes: list[torch.Tensor] = field(default_factory=list)
    input_errors: dict[Format, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, inputs: torch.Tensor, squares: torch.Tensor, expert: int = 0) -> None:
        """`squares` are of the gradients of the outputs."""
        self.add_rows(inputs * squares.sum(dim=1, keepdim=True).sqrt(), squares.sum(dim=0), expert)

    def add_rows(self, weighted: torch.Tensor, outputs: torch.Tensor, expert: int = 0) -> None:
        self.outputs[expert] = self.outputs.get(expert, 0) + outputs
        self.inputs = (weighted.T @ weighted).add_(self.inputs)
        self.sizes.append(weighted.square().sum(dim=1))

    def add_input_errors(self, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
        for format in self.input_formats:
            if inputs.shape[1] % format.row_multiple == 0:
                self.input_errors[format] += float(
                    (format.rounded_inputs(inputs) - inputs).mul_(gradients).square().sum()
                )

    def curvature(self, weight: torch.Tensor, tokens: int) -> Curvature:
        nothing = torch.zeros_like(next(iter(self.outputs.values())))
        outputs = torch.cat(
            [self.outputs.get(expert, nothing) for expert in range(len(weight) if weight.ndim == 3 else 1)]
        )
        sizes = torch.cat(self.sizes).double()
        worth = float((sizes.sum().square() / sizes.square().sum()).nan_to_num(1))
        errors = {format: error / (2 * tokens) for format, error in self.input_errors.items()}
        assert isinstance(self.inputs, torch.Tensor)
        return Curvature((outputs / outputs.sum()).nan_to_num(0), self.inputs.div_(2 * tokens), worth, errors)


def curvatures(
    source: Source,
    samples: Sequence[Sample],
    scratch: Path,
    progress: Progress,
    *,
    of_blocks: bool = False,
    input_formats: Collection[Format] = (),
) -> Iterator[tuple[str, Curvature]]:
    """Yields each weight's name and curvature: the blocks' from the last to the first, if asked, then the tables'."""
    model, (stack,) = source.model, source.plan.stacks
    windows = _some_windows(samples, source.device)
    tokens, steps = sum(window["input_ids"].numel() for window in windows), 2 * len(stack.blocks)
    catcher = InputCatcher(model, [model.get_submodule(name) for name in stack.blocks], str(source.folder))
    with source.loaded(source.needed_to_reach([stack])), torch.enable_grad(), _Lookups(model) as lookups:
        entries, arguments = zip(*map(catcher.catch, windows), strict=True)

    states = [each.detach() for each in entries]
    for index, name in enumerate(stack.blocks):
        progress("Weighing the layers", index, steps)
        torch.save(states, scratch / name)
        with source.loaded(source.names_in(name)), torch.no_grad():
            calls = (BlockCall(state.clone, each[index]) for state, each in zip(states, arguments, strict=True))
            states = [call.through(model.get_submodule(name)) for call in calls]

    names = table_names(model)
    tables = [layer for layer in source.plan.layers if layer.name in names]
    embedding, head = _Sums(input_formats), _Sums(input_formats)
    gradients = _through_head(source, catcher, windows, states, head if tables[1:] else embedding)
    for index, name in reversed(list(enumerate(stack.blocks))):
        progress("Weighing the layers", steps - index - 1, steps)
        states, sums = torch.load(scratch / name), defaultdict[str, _Sums](partial(_Sums, input_formats))
        layers = [layer for layer in source.plan.layers if of_blocks and layer.block == name and not layer.obstacle]
        with source.loaded(source.names_in(name)), torch.enable_grad():
            for state, each, gradient in zip(states, arguments, gradients, strict=True):
                with Intercepting(source.linears(name, layers), partial(_watched, sums)):
                    output = BlockCall(state.requires_grad_().clone, each[index]).through(model.get_submodule(name))
                output.backward(gradient)
        gradients = [state.grad for state in states]
        for path, found in sums.items():
            yield f"{name}.{path}", found.curvature(model.get_parameter(f"{name}.{path}"), tokens)

    torch.autograd.backward(entries, gradients)
    for window, looked_up in zip(windows, lookups.found, strict=True):
        # A row's error is its token's error, so the gradients take the place of a linear layer's inputs.
        counts = torch.bincount(window["input_ids"].flatten().cpu(), minlength=tables[0].shape[0])
        embedding.add_rows(rows(looked_up.grad), counts.to(looked_up))
    for layer, found in zip(tables, (embedding, head), strict=False):
        yield layer.parameter, found.curvature(model.get_parameter(layer.parameter), tokens)


def _some_windows(samples: Sequence[Sample], device: str) -> list[Sample]:
    """The starts of windows from all over the samples."""
    windows = [row[None, :_WINDOW_TOKENS] for sample in samples for row in sample["input_ids"]]
    count = min(len(windows), -(-_TOKENS // windows[0].numel()))
    return [{"input_ids": windows[number * len(windows) // count].to(device)} for number in range(count)]


def _through_head(
    source: Source, catcher: InputCatcher, windows: Sequence[Sample], states: Sequence[torch.Tensor], sums: _Sums
) -> list[torch.Tensor]:
    """The gradients of the last block's outputs. The head's sums are exact, over all labels by their probability."""
    model, generator, seen = source.model, torch.Generator().manual_seed(0), list[torch.Tensor]()
    at_once = max(1, _LOGITS_AT_ONCE // len(model.get_output_embeddings().weight))
    with (
        source.loaded(source.names_outside(block_lists(model)), to_run=True),
        model.get_output_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0])),
        torch.enable_grad(),
    ):
        for window, state in zip(windows, states, strict=True):
            for ids, part in zip(
                *(each.split(at_once, dim=1) for each in (window["input_ids"], state.requires_grad_())), strict=True
            ):
                logits = rows(catcher.logits({"input_ids": ids}, part))
                inputs, odds = seen.pop(), logits.detach().softmax(dim=1).nan_to_num_(0)
                draws = torch.rand(len(odds), 1, generator=generator).to(odds)
                labels = torch.searchsorted(odds.cumsum(dim=1), draws)[:, 0].clamp_(max=odds.shape[1] - 1)
                inputs.retain_grad()
                torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
                sums.add(rows(inputs.detach()), odds.mul_(1 - odds))
                sums.add_input_errors(rows(inputs.detach()), rows(inputs.grad))
    return [state.grad for state in states]


def _watched(
    sums: Mapping[str, _Sums], linear: LoadedLinear, inputs: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """The layer's matmul, which adds to its sums when the gradients come back."""
    own, tokens = inputs.view_as(inputs), rows(inputs.detach())  # layers share inputs, and each has its own gradient
    outputs = torch.nn.functional.linear(own, linear.weight, bias)
    if inputs.numel():
        found = sums[linear.parameter]
        outputs.register_hook(lambda gradient: found.add(tokens, rows(gradient).square(), linear.expert or 0))
        own.register_hook(lambda gradient: found.add_input_errors(tokens, rows(gradient)))
    return outputs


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
