"""Calibrating routed experts that few tokens choose, by also running them on tokens that went elsewhere."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from np_cli.models.checkpoint.loader import replacing_forward
from np_cli.quantize.llm.linears import Intercepting, LoadedLinear

TOKENS_AN_INPUT = 2  # an expert is shown at least so many, over all samples, if they have that many


@contextmanager
def lending_tokens(
    block: torch.nn.Module, watched: Collection[LoadedLinear], samples: int
) -> Iterator[dict[LoadedLinear, torch.Tensor]]:
    """Gives a dict, which a run of the block fills with the watched experts' inputs for the tokens lent to them."""
    lent: dict[LoadedLinear, torch.Tensor] = {}
    owners: dict[str, list[LoadedLinear]] = {}
    for linear in (each for each in watched if each.expert is not None):
        owners.setdefault(linear.parameter.rpartition(".")[0], []).append(linear)
    with ExitStack() as replaced:
        for name, linears in owners.items():
            module = block.get_submodule(name)
            replaced.enter_context(replacing_forward(module, partial(_lend, module.forward, linears, samples, lent)))
        yield lent


def _lend(
    forward: Callable[..., Any],
    linears: list[LoadedLinear],
    samples: int,
    lent: dict[LoadedLinear, torch.Tensor],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """transformers gives the tokens, their experts and their shares, in that order, by position or by name."""

    def record(linear: LoadedLinear, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        lent[linear] = inputs
        return linear.apply(inputs, linear.weight, bias)

    routing = (*args, *kwargs.values())
    if len(routing) == 3 and routing[1].ndim == 2 and not routing[1].is_floating_point():
        tokens, chosen, _ = routing
        experts = chosen.new_tensor(sorted({linear.expert or 0 for linear in linears}))
        is_routed = (chosen == experts[:, None, None]).any(dim=2)
        wanted = math.ceil(TOKENS_AN_INPUT * max(linear.weight.shape[1] for linear in linears) / samples)
        order = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0)).to(chosen.device)
        is_free = ~is_routed[:, order]
        rows, places = (is_free & (is_free.cumsum(1) + is_routed.sum(1, keepdim=True) <= wanted)).nonzero(as_tuple=True)
        if len(rows):
            with Intercepting(linears, record):
                forward(tokens[order[places]], experts[rows, None], tokens.new_ones(len(rows), 1))
    return forward(*args, **kwargs)
