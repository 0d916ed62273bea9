"""The compressed-tensors format, as vLLM and transformers read it."""

from typing import Any

from np_cli.formats.float_formats import MX_BLOCK
from np_cli.search.export.contents import Contents, with_members
from np_cli.search.modes import FP8_BLOCK, FP8_TENSOR, Encoding, Scaling, Scheme

_ASKED_BY_VLLM = ("0.gate_proj", "0.up_proj", "0.down_proj")  # for any container, whatever its files call them


def weight_name(encoding: Encoding) -> str:
    return "weight_packed" if encoding.scaling is Scaling.MX else "weight"


def scale_shape(scaling: Scaling) -> tuple[int, ...]:
    """Of a scale for a tensor or for each row."""
    return (1,) if scaling is Scaling.TENSOR else (-1, 1)


def cache_scale_names(attention: str, has_separate_keys: bool) -> tuple[str, str]:
    return f"{attention}.k_scale", f"{attention}.v_scale"


def describe(contents: Contents) -> dict[str, Any]:
    """The `quantization_config`."""
    targets: dict[Scheme, list[str]] = {}
    for name, scheme in contents.quantized.items():
        targets.setdefault(scheme, []).append(name)
    groups = [_group(scheme, names) for scheme, names in targets.items()]
    formats = {group["format"] for group in groups} or {"dense"}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": with_members(contents.native, *_ASKED_BY_VLLM),
        "kv_cache_scheme": _arguments(FP8_TENSOR) if contents.has_fp8_cache else None,
    }


def _group(scheme: Scheme, names: list[str]) -> dict[str, Any]:
    inputs = FP8_TENSOR if scheme.weights == FP8_TENSOR else scheme.activations
    return {
        "targets": with_members(names, *_ASKED_BY_VLLM),
        "format": "mxfp4-pack-quantized" if scheme.weights.scaling is Scaling.MX else "float-quantized",
        "weights": _arguments(scheme.weights),
        "input_activations": _arguments(inputs, is_input=True) | {"dynamic": not scheme.calibrates},
        "output_activations": None,
    }


def _arguments(encoding: Encoding, is_input: bool = False) -> dict[str, Any]:
    blocks = {"strategy": "block", "block_structure": [FP8_BLOCK, FP8_BLOCK]}
    by_scaling: dict[Scaling, dict[str, Any]] = {
        Scaling.TENSOR: {"strategy": "tensor"},
        Scaling.ROW: {"strategy": "token" if is_input else "channel"},
        Scaling.MX: {"strategy": "group", "group_size": MX_BLOCK, "scale_dtype": "torch.uint8"},
        Scaling.BLOCK: {"strategy": "group", "group_size": FP8_BLOCK} if is_input else blocks,
    }
    common = {"type": "float", "num_bits": encoding.element.bits, "symmetric": True, "dynamic": False}
    return common | by_scaling[encoding.scaling]
