"""Routed experts as two grouped matmuls. A fused kernel would hide the values between them, which a mode rounds."""

import os
from collections.abc import Callable

import torch

_ALIGNMENT = 16  # the grouped kernel takes only rows of a multiple of these bytes
os.environ.setdefault("ROCM_ALLOW_GROUP_GEMM_CK", "1")  # without it, torch on ROCm loops over the experts on the host

ExpertsForward = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes rows that are sorted by expert, each row's expert, and where each expert's rows end."""


def multiply(rows: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor | None = None) -> torch.Tensor:
    """Rows times a weight of [outputs, inputs]; or with `ends`, a grouped matmul by [experts, outputs, inputs]."""
    if ends is None:
        return torch.nn.functional.linear(rows, weight)
    if any(size * weight.itemsize % _ALIGNMENT for size in weight.shape[1:]):
        parts = rows.tensor_split(ends[:-1].tolist())
        return torch.cat([part @ own.mT for part, own in zip(parts, weight, strict=True)])
    return torch._grouped_mm(rows, weight.mT, offs=ends)


def run_experts(
    tokens: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor, experts: int, compute: ExpertsForward
) -> torch.Tensor:
    """The experts' weighted sum for each token. `chosen` and `shares` come from the router, as [tokens, top k]."""
    by_row, order = chosen.flatten().long().sort(stable=True)
    ends = torch.searchsorted(by_row, torch.arange(experts, device=by_row.device), right=True, out_int32=True)
    results = compute(tokens[order // chosen.shape[-1]], by_row, ends)
    by_token = results[order.argsort()].unflatten(0, chosen.shape)
    return (by_token * shares[..., None]).sum(1).to(tokens.dtype)
