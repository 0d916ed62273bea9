"""Quantized mixtures of experts, whose activations transformers leaves in float."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from torch.overrides import TorchFunctionMode

from np_cli.errors import InputError
from np_cli.models.checkpoint.compressed import compressed_layers, group_finder
from np_cli.models.checkpoint.names import stored_rows
from np_cli.models.checkpoint.reading import StoredTensor, stored_tensors

Rounding = Callable[[torch.Tensor], torch.Tensor]


def is_readable_mixture(folder: Path) -> bool:
    """Whether np can read it, which is the safer way: transformers reads only some layouts of experts."""
    try:
        return any(".experts." in name for name in stored_tensors(folder)) and bool(compressed_layers(folder))
    except InputError:
        return False


def round_inputs(model: torch.nn.Module, config: QuantizationConfig, folder: Path) -> None:
    """Fake-quantizes the inputs of the layers that compressed-tensors skips. The model must be on its device."""
    by_target = {target: group.input_activations for group in config.config_groups.values() for target in group.targets}
    if not any(by_target.values()):
        return
    stored, inputs_of = stored_tensors(folder), group_finder(by_target)
    for name, module in model.named_modules():
        roundings: dict[int, Rounding] = {}  # by the address of a layer's or an expert's weight
        for own, weights in () if hasattr(module, "quantization_scheme") else module.named_parameters(recurse=False):
            for piece in stored_rows(model, f"{name}.{own}") if weights.ndim > 1 else ():
                if f"{piece.name}.weight_scale" in stored and (inputs := inputs_of(piece.name)):
                    weight = weights if piece.expert is None else weights[piece.expert]
                    roundings.setdefault(weight.data_ptr(), _rounding(piece.name, inputs, stored, folder))
        if roundings:
            module.forward = partial(_run_rounding, module.forward, roundings)
            if not isinstance(module, torch.nn.Linear):
                model.set_experts_implementation("eager")  # one `linear` for each expert


def _rounding(name: str, arguments: QuantizationArgs, stored: Mapping[str, StoredTensor], folder: Path) -> Rounding:
    if arguments.dynamic is True or (arguments.dynamic == "local" and f"{name}.input_global_scale" in stored):
        shared = None if arguments.dynamic is True else stored[f"{name}.input_global_scale"].read().reshape(1)

        def dynamic(inputs: torch.Tensor) -> torch.Tensor:
            tokens = inputs.reshape(1, -1, inputs.shape[-1])
            unit = {"global_scale": None if shared is None else shared.to(inputs.device)}
            scale, zero_point = compute_dynamic_scales_and_zp(tokens, arguments, torch.nn.Identity(), **unit)
            return fake_quantize(tokens, scale, zero_point, arguments, **unit).reshape(inputs.shape)

        return dynamic
    if arguments.dynamic or not arguments.symmetric or f"{name}.input_scale" not in stored:
        raise InputError(f"np cannot emulate the activations of {name}.", "Measure it in vLLM.", str(folder))
    scale = stored[f"{name}.input_scale"].read()
    return lambda inputs: fake_quantize(inputs, scale.to(inputs), None, arguments)


def _run_rounding(forward: Callable[..., Any], roundings: Mapping[int, Rounding], *inputs: Any, **named: Any) -> Any:
    with _RoundingInputs(roundings):
        return forward(*inputs, **named)


class _RoundingInputs(TorchFunctionMode):
    def __init__(self, roundings: Mapping[int, Rounding]) -> None:
        super().__init__()
        self._roundings = roundings

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.linear and (rounding := self._roundings.get(args[1].data_ptr())):
            args = (rounding(args[0]), *args[1:])
        return function(*args, **(kwargs or {}))
