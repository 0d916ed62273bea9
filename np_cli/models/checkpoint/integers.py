"""Integer layers in the compressed-tensors format: their tensors, and their entries in config.json."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from np_cli.errors import InputError
from np_cli.formats.format import ACTIVATION_GRANULARITIES, WEIGHT_GRANULARITIES, Granularity
from np_cli.formats.schemes import ActivationMode
from np_cli.models.checkpoint.names import ModelWeights, Readable, place
from np_cli.models.checkpoint.reading import StoredTensor, read_config, stored_tensors
from np_cli.models.checkpoint.skeleton import empty_model

_PARTS = ("weight_packed", "weight_scale", "weight_shape", "input_scale")
NOT_FOR_VLLM = "not_for_vllm"
"""A group that names no layer and has no `weights`. The format allows that, and vLLM stops on it as it starts."""


@dataclass(frozen=True)
class LayerFormat:
    """Symmetric integers, for the weights and for activations that are not left in float."""

    bits: int
    granularity: Granularity
    group_size: int | None = None
    activations: ActivationMode = ActivationMode.FLOAT
    activation_granularity: Granularity | None = None
    is_packed: bool = True  # into 32-bit words; otherwise each weight has a byte

    def __str__(self) -> str:
        return f"W{self.bits}-{self.activations}"


@dataclass(frozen=True)
class IntegerLayer:
    values: torch.Tensor  # int8 [outputs, inputs]; 4-bit ones run from -8 to 7
    scales: torch.Tensor  # [outputs, groups], [outputs, 1] or [1, 1]; they may be negative
    format: LayerFormat
    input_scale: torch.Tensor | None = None  # [1], for static activations, whose levels run from -128 to 127

    def dequantized(self) -> torch.Tensor:
        groups = self.values.unflatten(1, (self.scales.shape[1], -1))
        return (groups * self.scales.float()[..., None]).flatten(1)

    def tensors(self, name: str) -> dict[str, torch.Tensor]:
        """What the files hold for it."""
        per_tensor = self.format.granularity is Granularity.TENSOR
        parts = {"weight_scale": self.scales.reshape(1) if per_tensor else self.scales}
        if self.format.is_packed:
            parts["weight_packed"] = pack(self.values, self.format.bits)
            parts["weight_shape"] = torch.tensor(self.values.shape)
        else:
            parts["weight"] = self.values
        if self.input_scale is not None:
            parts["input_scale"] = self.input_scale
        return {f"{name}.{part}": tensor for part, tensor in parts.items()}


@dataclass(frozen=True)
class StoredLayer:
    """An integer layer that is still in the files."""

    name: str
    group: str  # its key in `config_groups`
    format: LayerFormat
    stored: Mapping[str, StoredTensor]

    def integers(self) -> IntegerLayer:
        parts = {
            part: self.stored[key].read()
            for part in ("weight", *_PARTS)
            if (key := f"{self.name}.{part}") in self.stored
        }
        if "weight_packed" in parts:
            values = unpack(parts["weight_packed"], self.format.bits, int(parts["weight_shape"][1]))
        else:
            values = parts["weight"]
        scales = parts["weight_scale"]
        return IntegerLayer(
            values, scales if scales.ndim == 2 else scales.reshape(-1, 1), self.format, parts.get("input_scale")
        )

    def read(self) -> torch.Tensor:
        return self.integers().dequantized()


def pack(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Offsets the values to unsigned ones, and fills each int32 from its lowest bits."""
    unsigned = values.to(torch.int8).view(torch.uint8) + (1 << bits - 1)
    unsigned = torch.nn.functional.pad(unsigned, (0, -values.shape[1] % (32 // bits)))
    if bits == 4:
        unsigned = unsigned[:, 0::2] | unsigned[:, 1::2] << 4
    return unsigned.contiguous().view(torch.int32)


def unpack(words: torch.Tensor, bits: int, columns: int) -> torch.Tensor:
    unsigned = words.view(torch.uint8)
    if bits == 4:
        unsigned = torch.stack((unsigned & 15, unsigned >> 4), dim=2).flatten(1)
    return (unsigned[:, :columns] - (1 << bits - 1)).view(torch.int8)


def integer_layers(folder: Path) -> dict[str, StoredLayer]:
    """A checkpoint's integer layers by their names in the files; none for a float one. Other formats are refused."""
    config = read_config(folder).get("quantization_config")
    if not config:
        return {}
    if config.get("quant_method") != "compressed-tensors" or config.get("transform_config"):
        raise _unreadable(f"the {config.get('quant_method')} format, as it is used here", folder)
    groups = {key: group for key, group in config["config_groups"].items() if key != NOT_FOR_VLLM}
    formats = {key: _format_of(group, group.get("format") or config["format"], folder) for key, group in groups.items()}
    group_of = {target: key for key, group in groups.items() for target in group["targets"]}
    patterns = [target for target in group_of if target.startswith("re:")]
    stored = stored_tensors(folder)
    layers = {}
    for name in (key.removesuffix(".weight_scale") for key in stored if key.endswith(".weight_scale")):
        matching = (target for target in patterns if re.match(target.removeprefix("re:"), name))
        group = group_of.get(name if name in group_of else next(matching, "Linear"))
        if group is None or f"{name}.weight_g_idx" in stored:
            raise _unreadable(f"the layout of {name}", folder)
        layers[name] = StoredLayer(name, group, formats[group], stored)
    return layers


def dequantizing_weights(model: torch.nn.Module, folder: Path) -> ModelWeights:
    """A float or integer checkpoint's parameters, the integers multiplied by their scales."""
    layers = integer_layers(folder)
    parts = {f"{name}.{part}" for name in layers for part in _PARTS}
    readable: dict[str, Readable] = {key: tensor for key, tensor in stored_tensors(folder).items() if key not in parts}
    readable |= {f"{name}.weight": layer for name, layer in layers.items()}
    return ModelWeights(model, readable, str(folder))


def dequantized_model(folder: Path, *, trust_code: bool = False) -> torch.nn.Module:
    """The whole model with plain float32 layers, exactly the integers times their scales. Activations stay float."""
    model = empty_model(folder, trust_code=trust_code)
    return filled(model, dequantizing_weights(model, folder))


def filled(model: torch.nn.Module, weights: ModelWeights) -> torch.nn.Module:
    loaded: dict[tuple[int, str], torch.nn.Parameter] = {}  # tied parameters stay one, unless the files hold each
    for name, empty in model.state_dict(keep_vars=True).items():
        if (key := (id(empty), weights.stored_names(name)[0])) not in loaded:
            loaded[key] = torch.nn.Parameter(weights.read(name).to(empty.dtype), requires_grad=False)
        place(model, name, loaded[key])
    return model


def config_group(format: LayerFormat, targets: list[str]) -> dict[str, Any]:
    """An entry of `config_groups`."""
    integers = {"type": "int", "symmetric": True}
    weights = {"num_bits": format.bits, "strategy": format.granularity.lower(), "group_size": format.group_size}
    activations = None
    if format.activation_granularity:
        dynamic = format.activations is ActivationMode.DYNAMIC
        activations = integers | {"num_bits": 8, "strategy": format.activation_granularity.lower(), "dynamic": dynamic}
    return {
        "targets": targets,
        "format": "pack-quantized" if format.is_packed else "int-quantized",
        "weights": integers | weights | {"dynamic": False},
        "input_activations": activations,
        "output_activations": None,
    }


def _format_of(group: dict[str, Any], storage: str, folder: Path) -> LayerFormat:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    for spec, widths, strategies in ((weights, (4, 8), WEIGHT_GRANULARITIES), (inputs, (8,), ACTIVATION_GRANULARITIES)):
        if spec is not None and not (
            spec.get("type") == "int"
            and spec.get("symmetric", True)
            and spec.get("num_bits") in widths
            and str(spec.get("strategy")).upper() in strategies
        ):
            raise _unreadable("quantization other than symmetric 4-bit and 8-bit integers", folder)
    granularity = Granularity(weights["strategy"].upper())
    group_size = weights["group_size"] if granularity is Granularity.GROUP else None
    format = LayerFormat(weights["num_bits"], granularity, group_size, is_packed=storage == "pack-quantized")
    if inputs is None:
        return format
    mode = ActivationMode.DYNAMIC if inputs.get("dynamic") else ActivationMode.STATIC
    return replace(format, activations=mode, activation_granularity=Granularity(inputs["strategy"].upper()))


def _unreadable(what: str, folder: Path) -> InputError:
    return InputError(f"np cannot read {what}.", "Start from the model's float checkpoint.", str(folder))
