"""Every group's error under every mode, from one pass forward and one back.

Rounding changes a matmul's output by d. To second order, that adds a KL divergence of (g . d)^2 / 2 for each token,
where g is the gradient there of the loss on tokens that the model itself samples: its Fisher information. So a mode
costs one more matmul, where trying it would cost a whole evaluation for each group.

One block's weights are held at a time, so a model that needs eight GPUs is measured on one.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from np_cli.machine.devices import CPU
from np_cli.models.checkpoint.loader import Loader
from np_cli.progress import Progress
from np_cli.search.emulation.experts import multiply
from np_cli.search.emulation.intercept import intercept_matmuls
from np_cli.search.layout import Group, WeightMatrix
from np_cli.search.modes import PRECISIONS, Mode
from np_cli.search.quantizers import emulate_activation, emulate_weight, static_scale
from np_cli.search.weights import MixWeights

_CPU_TOKENS, _GPU_TOKENS = 2**10, 2**12  # in a batch; each batch reads the checkpoint twice


def measure_sensitivity(
    weights: Loader,
    rounded: MixWeights,
    choices: Mapping[Group, Collection[Mode]],
    windows: np.ndarray,
    progress: Progress,
) -> dict[str, dict[str, float]]:
    """The estimated KL divergence in nats a token, by group and by each of its `choices`."""
    layout = rounded.source.layout
    totals = {group.name: {mode.value: 0.0 for mode in choices.get(group, ())} for group in layout.groups}

    def matmul(group: Group, matrix: WeightMatrix, *operands: Any) -> torch.Tensor:
        inputs, weight, ends = operands
        add = partial(_add_error, totals[group.name], partial(rounded.in_memory, group, matrix), ends)
        return _Probe.apply(multiply(*operands), inputs, weight, add)

    model, device = weights.model, weights.device
    intercept_matmuls(model, layout, matmul)
    blocks = {group.block for group in layout.groups}
    for name in blocks:
        block = model.get_submodule(name)
        block.forward = partial(checkpoint, partial(_with_weights, weights, name, block.forward), use_reentrant=False)
    weights.load(weights.names_outside(blocks))
    model.get_input_embeddings().register_forward_hook(lambda _, __, embedded: embedded.requires_grad_().clone())
    generator = torch.Generator(device).manual_seed(0)
    batch = max(1, (_CPU_TOKENS if device == CPU else _GPU_TOKENS) // windows.shape[1])
    for at in range(0, len(windows), batch):
        progress("Measuring each group's sensitivity", at, len(windows))
        _backpropagate(model, torch.tensor(windows[at : at + batch], device=device), generator)
    weights.unload(model.state_dict())
    torch.cuda.empty_cache()
    return {name: {mode: total / windows.size for mode, total in found.items()} for name, found in totals.items()}


@torch.enable_grad()
def _backpropagate(model: torch.nn.Module, tokens: torch.Tensor, generator: torch.Generator) -> None:
    logits = model(tokens, use_cache=False).logits
    slopes = logits.detach().float().softmax(-1)
    sampled = torch.multinomial(slopes.flatten(0, 1), 1, generator=generator).unflatten(0, tokens.shape)
    logits.backward(slopes.scatter_add_(-1, sampled, torch.full_like(sampled, -1, dtype=slopes.dtype)).to(logits.dtype))


def _with_weights(weights: Loader, block: str, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    weights.load(weights.names_in(block))
    try:
        return forward(*arguments, **named)
    finally:
        weights.unload(weights.names_in(block))


class _Probe(torch.autograd.Function):
    """The identity, which hands a matmul's operands and gradient to `add`. Checkpointing frees them with the block."""

    @staticmethod
    def forward(context: Any, outputs: torch.Tensor, inputs: torch.Tensor, weight: torch.Tensor, add: Callable) -> Any:
        context.save_for_backward(outputs, inputs, weight)
        context.add = add
        return outputs.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        context.add(gradient, *context.saved_tensors)
        return gradient, None, None, None


def _add_error(
    totals: dict[str, float],
    calibrated: Callable[[int, Mode], torch.Tensor | None],
    ends: torch.Tensor | None,
    *tensors: torch.Tensor,
) -> None:
    gradient, outputs, inputs, weight = tensors
    for mode in map(Mode, totals):
        rounded = torch.empty_like(weight)
        for expert, index in enumerate(range(len(weight)) if weight.ndim == 3 else [...]):  # which bounds the memory
            values = calibrated(expert, mode)
            rounded[index] = emulate_weight(weight[index], mode) if values is None else values
        scale = static_scale(inputs.abs().amax().item(), PRECISIONS[mode].activations)
        change = multiply(emulate_activation(inputs, PRECISIONS[mode], scale), rounded, ends) - outputs
        totals[mode] += (gradient.float() * change).sum(-1).square().sum().item() / 2
