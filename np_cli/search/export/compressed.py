"""An export in the compressed-tensors format."""

from typing import Any

from np_cli.formats.floats import FP8_TENSOR
from np_cli.formats.format import Format
from np_cli.formats.precision import Precision
from np_cli.models.checkpoint.compressed import Compression, quantization_config
from np_cli.models.checkpoint.compressed import scale_shape as scale_shape
from np_cli.search.export.contents import Contents, with_members

_FIRST_EXPERT = ("0.gate_proj", "0.up_proj", "0.down_proj")  # the names that are looked up, whatever the files say


def weight_name(format: Format) -> str:
    return "weight_packed" if format.bits < 8 else "weight"


def cache_scale_names(attention: str, has_separate_keys: bool) -> tuple[str, str]:
    return f"{attention}.k_scale", f"{attention}.v_scale"


def describe(contents: Contents) -> dict[str, Any]:
    """Returns the `quantization_config`."""
    layers: dict[Precision, list[str]] = {}
    for name, precision in contents.quantized.items():
        layers.setdefault(precision, []).append(name)
    groups = [
        (Compression(precision, is_packed=precision.weights.bits < 8), with_members(names, *_FIRST_EXPERT))
        for precision, names in layers.items()
    ]
    kv_cache = FP8_TENSOR if contents.has_fp8_cache else None
    return quantization_config(groups, with_members(contents.native, *_FIRST_EXPERT), kv_cache)
