"""What a block's layers read and write, found by running it on a few tokens."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from np_cli.quantize.llm.linears import Intercepting, LoadedLinear
from np_cli.quantize.llm.streams import BlockCall

InputGroup = tuple[LoadedLinear, ...]
"""Layers that read the same input."""

BlockStage = tuple[InputGroup, ...]
"""Groups that do not depend on each other: one group, or one for each routed expert."""


@dataclass(frozen=True)
class Call:
    inputs: torch.Tensor  # [tokens, channels], as are the outputs
    outputs: torch.Tensor


@dataclass(frozen=True)
class Trace:
    linears: dict[LoadedLinear, Call]  # in the order of their first calls
    norms: dict[str, Call]
    whole: Call

    def agrees_with(self, before: "Trace", readers: Iterable[LoadedLinear]) -> bool:
        """Whether these layers, and the block, still give the outputs that they gave before."""
        for reader in (each for each in readers if each in before.linears):
            call = self.linears.get(reader)
            if not (call and is_close(call.outputs, before.linears[reader].outputs)):
                return False
        return is_close(self.whole.outputs - before.whole.inputs, before.whole.outputs - before.whole.inputs)


def norms_of(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The norms: modules with a weight for each channel, and no layers of their own."""
    return {
        name: child
        for name, child in module.named_modules()
        if getattr(child._parameters.get("weight"), "ndim", 0) == 1 and not any(child.children())
    }


@contextmanager
def watching_norms(norms: dict[str, torch.nn.Module], calls: dict[str, Call]) -> Iterator[None]:
    """Records each norm's first call in `calls`."""
    with ExitStack() as hooks:
        for name, norm in norms.items():

            def record(_: torch.nn.Module, args: tuple[torch.Tensor, ...], output: object, name: str = name) -> None:
                if args and isinstance(output, torch.Tensor):
                    calls.setdefault(name, Call(rows(args[0]), rows(output)))

            hooks.enter_context(norm.register_forward_hook(record))
        yield


def rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


@torch.no_grad()
def trace(module: torch.nn.Module, linears: Sequence[LoadedLinear], probe: BlockCall) -> Trace:
    calls: dict[LoadedLinear, Call] = {}
    norms: dict[str, Call] = {}

    def matmul(linear: LoadedLinear, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        outputs = torch.nn.functional.linear(inputs, linear.weight, bias)
        if inputs.numel():
            calls.setdefault(linear, Call(rows(inputs), rows(outputs).clone()))
        return outputs

    with watching_norms(norms_of(module), norms), Intercepting(linears, matmul):
        output = probe.through(module)
    return Trace(calls, norms, Call(rows(probe.hidden()), rows(output)))


def stages_of(traced: Trace, linears: Sequence[LoadedLinear]) -> list[BlockStage]:
    """The block's stages, in running order. An expert that no token reached goes with the other experts."""
    stages: dict[str, list[list[LoadedLinear]]] = {}
    for linear, call in traced.linears.items():
        if linear.expert is not None:
            stages.setdefault(linear.parameter, [[each] for each in linears if each.parameter == linear.parameter])
            continue
        groups = (group for (group, *_) in stages.values() if group[0].expert is None)
        shared = next((group for group in groups if torch.equal(traced.linears[group[0]].inputs, call.inputs)), None)
        if shared is None:
            stages[linear.parameter] = [[linear]]
        else:
            shared.append(linear)
    return [tuple(map(tuple, stage)) for stage in stages.values()]


def residuals_of(traced: Trace) -> dict[LoadedLinear, str]:
    """For each layer whose outputs are added straight to the residual stream, the norm that reads the stream before."""
    shape = traced.whole.outputs.shape
    streams = {name: call.inputs for name, call in traced.norms.items() if call.inputs.shape == shape}
    later = [*streams.values(), traced.whole.outputs]
    return {
        linear: name
        for linear, call in traced.linears.items()
        if call.outputs.shape == shape and linear.expert is None
        for name, before in streams.items()
        if any(is_close(after - before, call.outputs) for after in later)
    }


def is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= 2e-4 * expected.norm())
