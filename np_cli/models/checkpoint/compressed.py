"""Writing and reading the compressed-tensors format: a layer's tensors, and config.json's `quantization_config`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from np_cli.errors import InputError
from np_cli.formats.floats import E2M1
from np_cli.formats.format import ACTIVATION_GRANULARITIES, WEIGHT_GRANULARITIES, Format, Granularity, ScaleType
from np_cli.formats.integers import WEIGHT_INTEGERS, Integer, int8_activations
from np_cli.formats.mx import MXFP4
from np_cli.formats.nvfp4 import NVFP4, NvFp4
from np_cli.formats.precision import Precision
from np_cli.formats.zero_points import ZeroPointFormat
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
    def packs_either_way(self) -> bool:
        weights = self.precision.weights
        return isinstance(weights.element, Integer) and not weights.has_zero_point

    @property
    def weight_name(self) -> str:
        return "weight_packed" if self.is_packed else "weight"

    @property
    def name(self) -> str:
        if isinstance(self.precision.weights.element, Integer):
            return "pack-quantized" if self.is_packed else "int-quantized"
        if not self.is_packed:
            return "float-quantized"
        return "nvfp4-pack-quantized" if self.precision.weights == NVFP4 else "mxfp4-pack-quantized"

    def tensors(
        self, layer: str, levels: torch.Tensor, scales: torch.Tensor, input_scale: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        """The tensors of a quantized layer, by their names in the files."""
        beside = self.beside_weight(layer, levels.shape, scales, input_scale)
        return {**beside, f"{layer}.{self.weight_name}": self.weight(levels)}

    def weight(self, levels: torch.Tensor) -> torch.Tensor:
        """Any rows of levels, as the files hold them."""
        format = self.precision.weights
        if isinstance(format.element, Integer):
            return _words(format, levels) if self.is_packed else format.element.compact(levels)
        codes = format.element.pack(levels.float())
        return codes if self.is_packed else codes.view(torch.float8_e4m3fn)

    def beside_weight(
        self, layer: str, shape: Sequence[int], scales: torch.Tensor, input_scale: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        format, parts = self.precision.weights, dict[str, torch.Tensor]()
        if isinstance(format, NvFp4):  # the files hold the inverses of the units
            steps, units = scales.unbind(-1)
            scales, parts["weight_global_scale"] = (steps / units).to(torch.float8_e4m3fn), 1 / units[0, :1]
        elif format.has_zero_point:
            parts["weight_zero_point"] = _words(format, format.centres(scales).T).T
            scales = format.steps(scales)
        elif format.rows_share_scales:
            scales = scales[:: format.group_size or len(scales)].clone(memory_format=torch.contiguous_format)
        parts["weight_scale"] = scales.reshape(scale_shape(format) or scales.shape)
        if isinstance(format.element, Integer) and self.is_packed:
            parts["weight_shape"] = torch.tensor(shape)
        if input_scale is not None:
            parts |= {"input_global_scale": 1 / input_scale} if format == NVFP4 else {"input_scale": input_scale}
        return {f"{layer}.{part}": tensor for part, tensor in parts.items()}


def _words(format: Format, levels: torch.Tensor) -> torch.Tensor:
    packed = format.element.pack(levels)
    return torch.nn.functional.pad(packed, (0, -packed.shape[1] % 4)).contiguous().view(torch.int32)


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
            input_activations=inputs and _arguments(inputs, is_input=True, is_static=precision.is_static),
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


def _arguments(format: Format, is_input: bool = False, is_static: bool = True) -> "QuantizationArgs":
    from compressed_tensors.quantization import QuantizationArgs

    details: dict[str, Any] = {}
    if format.granularity is Granularity.BLOCK:
        details["block_structure"] = [format.group_size, format.group_size]
    elif format.group_size:
        details["group_size"] = format.group_size
    if scale_type := {ScaleType.E8M0: torch.uint8, ScaleType.E4M3: torch.float8_e4m3fn}.get(format.scale_type):
        details["scale_dtype"] = scale_type
    has_unit = isinstance(format, NvFp4)
    return QuantizationArgs(
        type="int" if isinstance(format.element, Integer) else "float",
        num_bits=format.bits,
        symmetric=not format.has_zero_point,
        strategy="tensor_group" if has_unit else format.granularity.lower(),
        dynamic="local" if has_unit and is_input else is_input and not is_static,
        **details,
    )


def integer_layers(folder: Path) -> dict[str, EncodedLayer]:
    """The quantized layers of a checkpoint that is to become a graph, which takes symmetric integers alone."""
    layers = compressed_layers(folder)
    if any(layer.format.has_zero_point or not isinstance(layer.format.element, Integer) for layer in layers.values()):
        raise _unreadable("quantization other than symmetric 4-bit and 8-bit integers into a graph", folder)
    return layers


def compressed_layers(folder: Path) -> dict[str, EncodedLayer]:
    """A checkpoint's quantized layers by their names in the files; none for a float one. Other formats are refused."""
    config = read_config(folder).get("quantization_config")
    if not config:
        return {}
    if config.get("quant_method") != METHOD or config.get("transform_config"):
        raise _unreadable(f"the {config.get('quant_method')} format, as it is used here", folder)
    precisions, group_of = dict[str, Precision](), dict[str, str]()
    for key, group in (config.get("config_groups") or {}).items():
        if not (group.get("weights") or group.get("input_activations")):
            continue  # it quantizes nothing
        if not (precision := read_precision(group)):
            raise _unreadable(f"the scheme of `{key}` in config.json", folder)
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

    def dequantize(layer: EncodedLayer) -> torch.Tensor:
        scheme = schemes[layer.group]
        parts = {part: tensor.read() for part, tensor in layer.parts().items()}
        if parts["weight_scale"].is_floating_point():
            parts["weight_scale"] = parts["weight_scale"].float()
        return BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"].float()

    return dequantize


def decompress(model: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Unpacks a model that transformers has loaded, which a first run does, and returns that run's logits.

    The library gives 4-bit floats and experts in a type of its own choice, which the model's kernels may not take.
    """
    dtype = model.get_input_embeddings().weight.dtype

    def convert(*_: object) -> None:
        for name, parameter in model.named_parameters():
            if (
                parameter.is_floating_point()
                and (parameter.ndim == 3 or name.endswith(".weight"))
                and parameter.ndim > 1
            ):
                parameter.data = parameter.data.to(dtype)

    with model.register_forward_pre_hook(convert), torch.no_grad():  # it runs after the library's own hook
        return model(**inputs, use_cache=False).logits


def read_precision(group: Mapping[str, Any]) -> Precision | None:
    """The precision of an entry of `config_groups`, if np has it."""
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    if inputs and (weights.get("type"), weights.get("num_bits")) == ("float", 8):
        return fp8_precision(weights["strategy"], weights.get("block_structure"), inputs["dynamic"])
    if (weights.get("type"), weights.get("num_bits")) == ("float", E2M1.bits):
        small = {each.group_size: each for each in (NVFP4, MXFP4)}.get(weights.get("group_size", 0))
        if not small or (inputs and any(inputs.get(key) != weights[key] for key in ("type", "num_bits", "group_size"))):
            return None
        return Precision(small, small if inputs else None, is_static=bool(inputs) and small == NVFP4)
    if not (granularity := _integer_granularity(weights, (4, 8), WEIGHT_GRANULARITIES)):
        return None
    size = weights["group_size"] if granularity is Granularity.GROUP else None
    if not weights.get("symmetric", True):
        is_known = weights["num_bits"] == 4 and granularity is not Granularity.TENSOR and not inputs
        return Precision(ZeroPointFormat(WEIGHT_INTEGERS[4], granularity, size)) if is_known else None
    format = Format(WEIGHT_INTEGERS[weights["num_bits"]], granularity, size)
    if inputs is None:
        return Precision(format)
    granularity = _integer_granularity(inputs, (8,), ACTIVATION_GRANULARITIES)
    if not (granularity and inputs.get("symmetric", True)):
        return None
    is_static = not inputs.get("dynamic")
    return Precision(format, int8_activations(granularity, is_static=is_static), is_static)


def _integer_granularity(
    arguments: Mapping[str, Any], widths: Sequence[int], known: Sequence[Granularity]
) -> Granularity | None:
    strategy = str(arguments.get("strategy")).upper()
    is_integer = arguments.get("type") == "int"
    return Granularity(strategy) if is_integer and arguments.get("num_bits") in widths and strategy in known else None


def _unreadable(what: str, folder: Path) -> InputError:
    return InputError(f"np cannot read {what}.", "Start from the model's float checkpoint.", str(folder))
