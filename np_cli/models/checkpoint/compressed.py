"""Writing and reading the compressed-tensors format: a layer's tensors, and config.json's `quantization_config`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from np_cli.errors import InputError
from np_cli.formats.format import ACTIVATION_GRANULARITIES, WEIGHT_GRANULARITIES, Format, Granularity, ScaleType
from np_cli.formats.integers import WEIGHT_INTEGERS, Integer, int8_activations
from np_cli.formats.precision import Precision
from np_cli.models.checkpoint.quantized import EncodedLayer, fp8_precision
from np_cli.models.checkpoint.reading import read_config, stored_tensors

if TYPE_CHECKING:
    from compressed_tensors.quantization import QuantizationArgs

METHOD = "compressed-tensors"

Group = TypeVar("Group")


@dataclass(frozen=True)
class Compression:
    """How the files hold a layer. Layers that are alike in this share a group in config.json."""

    precision: Precision
    is_packed: bool  # otherwise each weight has a byte

    @classmethod
    def usual(cls, precision: Precision) -> "Compression":
        """The layout that servers read: a byte a weight for W8A8 kernels, and packed weights for all others."""
        weights = precision.weights
        in_bytes = weights.bits == 8 and precision.activations and weights.granularity is not Granularity.GROUP
        return cls(as_read_back(precision), is_packed=not in_bytes)

    @property
    def weight_name(self) -> str:
        return "weight_packed" if self.is_packed else "weight"

    @property
    def name(self) -> str:
        if isinstance(self.precision.weights.element, Integer):
            return "pack-quantized" if self.is_packed else "int-quantized"
        return "mxfp4-pack-quantized" if self.is_packed else "float-quantized"

    def tensors(
        self, layer: str, levels: torch.Tensor, scales: torch.Tensor, input_scale: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        """The tensors of an integer layer, by their names in the files."""
        format = self.precision.weights
        parts = {"weight_scale": scales.reshape(scale_shape(format) or scales.shape)}
        if self.is_packed:
            packed = format.element.pack(levels)
            parts[self.weight_name] = torch.nn.functional.pad(packed, (0, -packed.shape[1] % 4)).view(torch.int32)
            parts["weight_shape"] = torch.tensor(levels.shape)
        else:
            parts[self.weight_name] = levels
        if input_scale is not None:
            parts["input_scale"] = input_scale
        return {f"{layer}.{part}": tensor for part, tensor in parts.items()}


def as_read_back(precision: Precision) -> Precision:
    """The precision as `read_precision` would return it: the files do not say how the scales were chosen."""
    return Precision(replace(precision.weights, signed_scales=False), precision.activations, precision.is_static)


def scale_shape(format: Format) -> tuple[int, ...] | None:
    """The shape of the scales in the files, unless that is [outputs, groups]."""
    return {Granularity.TENSOR: (1,), Granularity.CHANNEL: (-1, 1)}.get(format.granularity)


def quantization_config(
    groups: Sequence[tuple[Compression, list[str]]], ignore: list[str], kv_cache: Format | None = None
) -> dict[str, Any]:
    """The entry of config.json, built by the library's classes. A group lists its layers by name or `re:` pattern."""
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme

    schemes = {}
    for number, (compression, targets) in enumerate(groups):
        precision, inputs = compression.precision, compression.precision.activations
        if inputs and inputs.granularity is Granularity.BLOCK:
            inputs = replace(inputs, granularity=Granularity.GROUP)
        schemes[f"group_{number}"] = QuantizationScheme(
            targets=targets,
            format=compression.name,
            weights=_arguments(precision.weights),
            input_activations=inputs and _arguments(inputs, is_dynamic=not precision.is_static),
            output_activations=None,
        )
    names = {compression.name for compression, _ in groups} or {"dense"}
    config = QuantizationConfig(
        quant_method=METHOD,
        format=names.pop() if len(names) == 1 else "mixed-precision",
        quantization_status="compressed",
        config_groups=schemes,
        ignore=ignore,
        kv_cache_scheme=kv_cache and _arguments(kv_cache),
    )
    return config.model_dump(mode="json", exclude_unset=True)  # an older reader would refuse the newer keys


def _arguments(format: Format, is_dynamic: bool = False) -> "QuantizationArgs":
    from compressed_tensors.quantization import QuantizationArgs

    details: dict[str, Any] = {}
    if format.granularity is Granularity.BLOCK:
        details["block_structure"] = [format.group_size, format.group_size]
    elif format.group_size:
        details["group_size"] = format.group_size
    if format.scale_type is ScaleType.E8M0:
        details["scale_dtype"] = torch.uint8
    return QuantizationArgs(
        type="int" if isinstance(format.element, Integer) else "float",
        num_bits=format.bits,
        symmetric=True,
        strategy=format.granularity.lower(),
        dynamic=is_dynamic,
        **details,
    )


def integer_layers(folder: Path) -> dict[str, EncodedLayer]:
    """A checkpoint's integer layers by their names in the files; none for a float one. Other formats are refused."""
    config = read_config(folder).get("quantization_config")
    if not config:
        return {}
    if config.get("quant_method") != METHOD or config.get("transform_config"):
        raise _unreadable(f"the {config.get('quant_method')} format, as it is used here", folder)
    precisions, group_of = dict[str, Precision](), dict[str, str]()
    for key, group in (config.get("config_groups") or {}).items():
        if not (group.get("weights") or group.get("input_activations")):
            continue  # it quantizes nothing
        precision = read_precision(group)
        if not (precision and isinstance(precision.weights.element, Integer)):
            raise _unreadable("quantization other than symmetric 4-bit and 8-bit integers", folder)
        precisions[key] = precision
        group_of |= dict.fromkeys(group["targets"], key)
    stored, layers, find_group = stored_tensors(folder), {}, group_finder(group_of)
    for name in (key.removesuffix(".weight_scale") for key in stored if key.endswith(".weight_scale")):
        group = find_group(name)
        if group is None or f"{name}.weight_g_idx" in stored:
            raise _unreadable(f"the layout of {name}", folder)
        layers[name] = EncodedLayer(name, precisions[group], stored, group)
    return layers


def group_finder(by_target: Mapping[str, Group]) -> Callable[[str], Group | None]:
    """A function from a linear layer's name to its group. An exact name beats a `re:` pattern, which beats `Linear`."""
    patterns = [target for target in by_target if target.startswith("re:")]

    def find(layer: str) -> Group | None:
        matching = (target for target in patterns if re.match(target.removeprefix("re:"), layer))
        return by_target.get(layer if layer in by_target else next(matching, "Linear"))

    return find


def library_reader(folder: Path) -> Callable[[EncodedLayer], torch.Tensor]:
    """A function that dequantizes the folder's layers with the library's own code, to check np's against."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    schemes = QuantizationConfig.model_validate(read_config(folder)["quantization_config"]).config_groups

    def decompress(layer: EncodedLayer) -> torch.Tensor:
        scheme = schemes[layer.group]
        parts = {part: tensor.read() for part, tensor in layer.parts().items()}
        parts["weight_scale"] = parts["weight_scale"].float()
        return BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]

    return decompress


def read_precision(group: Mapping[str, Any]) -> Precision | None:
    """The precision of an entry of `config_groups`, if it is symmetric integers, or FP8 for weights and inputs."""
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    if inputs and (weights.get("type"), weights.get("num_bits")) == ("float", 8):
        return fp8_precision(weights["strategy"], weights.get("block_structure"), inputs["dynamic"])
    if not (granularity := _integer_granularity(weights, (4, 8), WEIGHT_GRANULARITIES)):
        return None
    size = weights["group_size"] if granularity is Granularity.GROUP else None
    format = Format(WEIGHT_INTEGERS[weights["num_bits"]], granularity, size)
    if inputs is None:
        return Precision(format)
    if not (granularity := _integer_granularity(inputs, (8,), ACTIVATION_GRANULARITIES)):
        return None
    is_static = not inputs.get("dynamic")
    return Precision(format, int8_activations(granularity, is_static=is_static), is_static)


def _integer_granularity(
    arguments: Mapping[str, Any], widths: Sequence[int], known: Sequence[Granularity]
) -> Granularity | None:
    strategy = str(arguments.get("strategy")).upper()
    is_integer = arguments.get("type") == "int" and arguments.get("symmetric", True)
    return Granularity(strategy) if is_integer and arguments.get("num_bits") in widths and strategy in known else None


def _unreadable(what: str, folder: Path) -> InputError:
    return InputError(f"np cannot read {what}.", "Start from the model's float checkpoint.", str(folder))
