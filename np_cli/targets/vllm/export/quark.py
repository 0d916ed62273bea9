"""The quark format, as vLLM reads it."""

from collections import Counter
from typing import Any

from np_cli.formats.element import Element
from np_cli.formats.floats import E2M1, E2M3, E4M3, FP8_TENSOR
from np_cli.formats.format import Format, Granularity
from np_cli.formats.precision import Precision
from np_cli.search.export_formats import FUSED_IN_FILES
from np_cli.search.modes import PRECISIONS, Mode
from np_cli.targets.vllm.export.contents import Contents, is_container, with_members

CACHE_SCALES = ("k_proj.output_scale", "v_proj.output_scale")  # where keys and values have layers of their own
_DTYPES: dict[Element, str] = {E4M3: "fp8_e4m3", E2M1: "fp4", E2M3: "fp6_e2m3"}


def scale_shape(format: Format) -> tuple[int, ...] | None:
    """The shape of the scales in the files, unless that is [outputs, groups]."""
    return {Granularity.TENSOR: (), Granularity.CHANNEL: (-1,)}.get(format.granularity)


def describe(contents: Contents) -> dict[str, Any]:
    """The `quantization_config`. It lists every layer, so that none depends on the global entry by accident."""
    layers: dict[str, Any] = {}
    for name, precision in contents.quantized.items():
        layers |= {key: _entry(precision) for key in ((name, f"{name}.*") if is_container(name) else (name,))}
    for name in contents.cache_writers:
        layers.setdefault(name, _entry(None))["output_tensors"] = _spec(FP8_TENSOR)
    return {
        "quant_method": "quark",
        "quant_mode": "eager_mode",
        "global_quant_config": _entry(_global_precision(contents)),
        "layer_quant_config": layers,
        "layer_type_quant_config": {},
        "exclude": with_members(contents.native),
        "export": {
            "kv_cache_group": sorted({f"*.{name.rpartition('.')[2]}" for name in contents.cache_writers}),
            "pack_method": "reorder",
            "weight_format": "real_quantized",
        },
    }


def _global_precision(contents: Contents) -> Precision:
    fused = [precision for name, precision in contents.quantized.items() if name.endswith(FUSED_IN_FILES)]
    precisions = fused or list(contents.quantized.values())
    if contents.model_type.startswith("deepseek_v3"):  # with FP4 here, vLLM would quantize the excluded attention
        precisions = [precision for precision in precisions if precision.weights.element != E2M1]
    return Counter(precisions).most_common(1)[0][0] if precisions else PRECISIONS[Mode.PTPC_FP8]


def _entry(precision: Precision | None) -> dict[str, Any]:
    entry: dict[str, Any] = dict.fromkeys(("weight", "input_tensors", "output_tensors", "bias"))
    if precision:
        entry["weight"] = _spec(precision.weights)
    if precision and precision.activations:
        entry["input_tensors"] = _spec(precision.activations, is_input=True) | {"is_dynamic": not precision.is_static}
    return entry


def _spec(format: Format, is_input: bool = False) -> dict[str, Any]:
    groups = {"qscheme": "per_group", "ch_axis": -1, "group_size": format.group_size}
    blocks = {"qscheme": "per_block", "block_size": [format.group_size, format.group_size]}
    by_granularity: dict[Granularity, dict[str, Any]] = {
        Granularity.TENSOR: {"qscheme": "per_tensor"},
        Granularity.CHANNEL: {"qscheme": "per_channel", "ch_axis": 0},
        Granularity.TOKEN: {"qscheme": "per_channel", "ch_axis": 1},
        Granularity.GROUP: groups | {"scale_format": "e8m0", "scale_calculation_mode": "even"},
        Granularity.BLOCK: groups if is_input else blocks,
    }
    common = {"dtype": _DTYPES[format.element], "is_dynamic": False, "symmetric": True, "round_method": "half_even"}
    return common | {"scale_type": "float", "ch_axis": None, "group_size": None} | by_granularity[format.granularity]
