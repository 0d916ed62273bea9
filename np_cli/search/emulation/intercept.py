"""Replacing a transformers model's matmuls, and rounding its KV cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from np_cli.errors import InputError
from np_cli.models.checkpoint.kv_cache import ANY_ATTENTION, tap_attention
from np_cli.search.emulation.experts import run_experts
from np_cli.search.emulation.taps import Taps, cache_taps, query_tap
from np_cli.search.layout import AttentionKind, Group, ModelLayout, WeightMatrix

Matmul = Callable[[Group, WeightMatrix, torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]
"""Replaces `experts.multiply`. It takes the group and the matrix, and then that function's arguments."""


def intercept_matmuls(model: torch.nn.Module, layout: ModelLayout, matmul: Matmul) -> None:
    for group in layout.groups:
        if group.is_routed:
            module = model.get_submodule(group.name)
            if len(group.matrices) != 2 or not hasattr(module, "_apply_gate"):
                problem = f"np cannot emulate {type(module).__name__} in transformers."
                raise InputError(problem, "Use the vllm engine, without refining.")
            module.forward = partial(_experts, module, group, matmul)
        else:
            for matrix in group.matrices:
                module = model.get_submodule(matrix.name)
                module.forward = partial(_linear, module, group, matrix, matmul)


def _linear(module: Any, group: Group, matrix: WeightMatrix, matmul: Matmul, inputs: torch.Tensor) -> torch.Tensor:
    outputs = matmul(group, matrix, inputs, module.weight.mT if matrix.is_transposed else module.weight, None)
    return outputs if module.bias is None else outputs + module.bias


def _experts(module: Any, group: Group, matmul: Matmul, *routing: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
    """transformers gives the tokens, their experts and their shares, in that order, by position or by name."""
    up, down = sorted(group.matrices, key=lambda matrix: matrix.name.endswith("down_proj"))

    def compute(rows: torch.Tensor, experts: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        def project(matrix: WeightMatrix, rows: torch.Tensor) -> torch.Tensor:
            leaf = matrix.name.rpartition(".")[2]
            weight = getattr(module, leaf)
            outputs = matmul(group, matrix, rows, weight.mT if matrix.is_transposed else weight, ends)
            return outputs + getattr(module, f"{leaf}_bias")[experts] if module.has_bias else outputs

        rows = project(down, (module._apply_gate if module.has_gate else module.act_fn)(project(up, rows)))
        has_norm = getattr(module, "has_post_expert_norm", False)
        return module._apply_post_expert_norm(rows, experts) if has_norm else rows

    tokens, chosen, shares = (*routing, *named.values())
    return run_experts(tokens, chosen, shares, up.experts, compute)


def intercept_cache(model: Any, layout: ModelLayout, taps: Taps) -> None:
    for attention in layout.cached_attention:
        module, (keys, values) = model.get_submodule(attention.name), cache_taps(attention)
        if attention.kind is AttentionKind.LATENT:
            module.kv_a_layernorm.register_forward_hook(lambda _, __, latent, tap=keys: taps(tap, latent))
            module.np_cached = partial(_latent, partial(taps, keys), module.qk_nope_head_dim)
        else:
            module.np_cached = partial(_grouped, partial(taps, keys), partial(taps, values))
            module.np_queried = partial(taps, query_tap(attention))
    if not tap_attention(model, ANY_ATTENTION):
        problem = f"In transformers, np cannot quantize the KV cache of a `{layout.model_type}` model."
        raise InputError(problem, "Use the vllm engine, or leave the cache native.")


def _grouped(keys: Callable, values: Callable, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return keys(key), values(value)


def _latent(keys: Callable, expanded: int, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Only a key's rotary part is cached. The rest, and the values, are expanded from the rounded latent."""
    return torch.cat([key[..., :expanded], keys(key[..., expanded:])], dim=-1), value
