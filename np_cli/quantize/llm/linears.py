"""A loaded block's linear layers, and a way to see or replace each as the block's own code runs.

They are recognised by their weights' addresses, so an `nn.Linear`, a `Conv1D`, a router and one expert's slice of a 3-D
parameter are all alike.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from np_cli.formats.format import Format, Granularity
from np_cli.formats.integers import Integer
from np_cli.formats.precision import Precision
from np_cli.quantize.llm.coupling import OutputCurvature


@dataclass(eq=False)
class LoadedLinear:
    name: str
    parameter: str  # the weight's name in the block; routed experts share one
    expert: int | None
    weight: torch.Tensor  # float32 [outputs, inputs], a view of the parameter; only folds change it
    bias: torch.Tensor | None
    precision: Precision | None  # None stays in float
    dtype: torch.dtype  # in the files
    is_foreign: bool = False  # it runs with the encoder, so the decoder's working stream keeps it in float
    levels: torch.Tensor | None = None  # once `LoadedBlock.set` has been called
    scales: torch.Tensor | None = None
    input_scale: torch.Tensor | None = None
    fused_weights: tuple[torch.Tensor, ...] = ()  # of the layers that a runtime joins, if this is one of them
    output_curvature: OutputCurvature | None = None

    @property
    def parent(self) -> str:
        """The name in the block of the module that holds it, such as `mlp`."""
        return ".".join(self.parameter.split(".")[: -2 if self.expert is None else -1])

    @cached_property
    def format(self) -> Format:
        assert self.precision is not None
        return self.precision.weights.for_dtype(self.dtype)

    @cached_property
    def input_format(self) -> Format:
        assert self.precision and self.precision.activations
        return self.precision.activations.for_dtype(self.dtype)

    @property
    def has_coarse_inputs(self) -> bool:
        """Whether rounding its inputs costs so much that channel scales should be chosen for that too."""
        if not (inputs := self.precision and self.precision.activations):
            return False
        is_wide = inputs.granularity is Granularity.TOKEN and isinstance(inputs.element, Integer)
        return inputs.bits < 8 or inputs.granularity is Granularity.TENSOR or is_wide

    @property
    def weight_precision(self) -> Precision:
        """Its weights' format and calibration method."""
        assert self.precision is not None
        return Precision(self.format, weight_range=self.precision.weight_range)

    def shared_peak(self) -> torch.Tensor | None:
        return self.format.shared_peak(self.fused_weights or (self.weight,))

    def choose_scales(self, importance: torch.Tensor | None = None) -> torch.Tensor:
        return self.format.scales(self.weight, self.weight_precision.weight_range, importance, self.shared_peak())

    @cached_property
    def matmul_type(self) -> torch.dtype:
        """bfloat16 for 4-bit weights, where it is native: it is twice as fast, and its error is 25 dB below theirs."""
        if not self.precision or self.precision.weights.bits != 4 or self.is_foreign:
            return torch.float32
        native = torch.cpu._is_avx512_bf16_supported() if self.weight.is_cpu else torch.cuda.is_bf16_supported(False)
        return torch.bfloat16 if native else torch.float32

    def apply(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """The layer's matmul, with any weight, in float32."""
        outputs = torch.nn.functional.linear(inputs.to(self.matmul_type), weight.to(self.matmul_type)).float()
        return outputs if bias is None else outputs.add_(bias)

    def current_weight(self) -> torch.Tensor:
        if self.levels is None or self.scales is None:
            return self.weight
        return self.format.dequantized(self.levels, self.scales)

    def rounded_inputs(self, inputs: torch.Tensor) -> torch.Tensor:
        """The inputs as the quantized layer takes them. Gradients pass straight through the rounding."""
        precision = self.precision
        if not (precision and precision.activations and inputs.numel()):
            return inputs
        if precision.is_static and self.input_scale is None:  # static scales are calibrated after the folds
            return inputs
        rounded = precision.activations.rounded_inputs(inputs.detach(), self.input_scale)
        return inputs + (rounded - inputs.detach()) if inputs.requires_grad else rounded


Matmul = Callable[[LoadedLinear, torch.Tensor, torch.Tensor | None], torch.Tensor]
"""Computes a layer's outputs from its inputs and its bias."""


class Intercepting(TorchFunctionMode):
    """While it is entered, `matmul` computes each of the `linears`."""

    def __init__(self, linears: Iterable[LoadedLinear], matmul: Matmul) -> None:
        super().__init__()
        self._at = {linear.weight.data_ptr(): linear for linear in linears}
        self._matmul = matmul

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear and len(args) > 1:
            inputs, weight, bias = args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias")
        elif func is torch.addmm and len(args) == 3 and not kwargs:
            inputs, weight, bias = args[1], args[2].T, args[0]
        elif func in (torch.matmul, torch.Tensor.matmul) and len(args) == 2 and args[1].ndim == 2:
            inputs, weight, bias = args[0], args[1].T, None
        else:
            return func(*args, **kwargs)
        linear = self._at.get(weight.data_ptr())
        if linear is None or (weight.shape, weight.stride()) != (linear.weight.shape, linear.weight.stride()):
            return func(*args, **kwargs)
        return self._matmul(linear, inputs, bias)
