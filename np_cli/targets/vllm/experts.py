"""Rounding the inputs of both of a routed expert's matmuls, inside a vLLM worker."""

from types import SimpleNamespace
from typing import Any

import torch
from vllm.model_executor.layers.activation import SwigluOAIAndMul

from np_cli.errors import StepError
from np_cli.search.emulation.experts import multiply, run_experts
from np_cli.search.emulation.taps import Taps
from np_cli.search.layout import Group


def tap_experts(layer: Any, group: Group, taps: Taps) -> bool:
    """Returns whether the weights must be loaded again, since vLLM has repacked them."""
    up, down = sorted((matrix.name for matrix in group.matrices), key=lambda name: name.endswith("down_proj"))
    is_cpu: bool = layer.w2_weight.is_cpu
    (_take_over if is_cpu else tap_triton_kernels)(layer, up, down, taps)
    return is_cpu


def tap_triton_kernels(layer: Any, up: str, down: str, taps: Taps) -> None:
    """Each matmul stays one launch of vLLM's kernel for all experts, on CUDA and ROCm alike."""
    kernels, forward = layer.quant_method.moe_kernel.fused_experts, layer.forward_modular
    activate, is_pending = kernels.activation, False

    def activation(kind: Any, output: torch.Tensor, *others: Any, **named: Any) -> None:
        nonlocal is_pending
        activate(kind, output, *others, **named)
        output.copy_(taps(down, output))
        is_pending = False

    def rounding(x: torch.Tensor, **routing: Any) -> Any:
        nonlocal is_pending
        is_pending = bool(len(x))
        output = forward(x=taps(up, x), **routing)
        if is_pending:
            raise StepError(f"vLLM's kernel hides the inputs of {down}.", "Use the torch engine.")
        return output

    kernels.activation, layer.forward_modular = activation, rounding


def _take_over(layer: Any, up: str, down: str, taps: Taps) -> None:
    """The CPU's kernel fuses both matmuls, so np multiplies in its place."""

    def activate(both: torch.Tensor) -> torch.Tensor:
        if layer.activation.value == "swigluoai":  # gpt-oss's, which the CPU has only inside the fused kernel
            return SwigluOAIAndMul.forward_native(SimpleNamespace(alpha=1.702, limit=7.0), both)
        middle = both.new_empty(len(both), layer.w2_weight.shape[-1])
        layer.quant_method.moe_kernel.fused_experts.activation(layer.activation, middle, both)
        return middle

    def compute(rows: torch.Tensor, experts: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        def project(rows: torch.Tensor, name: str) -> torch.Tensor:
            outputs, bias = multiply(rows, getattr(layer, f"{name}_weight"), ends), getattr(layer, f"{name}_bias", None)
            return outputs if bias is None else outputs + bias[experts]

        return project(taps(down, activate(project(taps(up, rows), "w13"))), "w2")

    def forward(x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared: object) -> torch.Tensor:
        return run_experts(x, topk_ids, topk_weights, len(layer.w2_weight), compute)

    for weight in (layer.w13_weight, layer.w2_weight):
        weight.data.zero_()  # a loader does not write the padding
    layer.forward_modular = forward
