"""The quark format, as vLLM reads it."""

from collections import Counter
from typing import Any

from np_cli.formats.float_formats import E2M1, E2M3, E4M3, MX_BLOCK
from np_cli.search.export.contents import Contents, is_container, with_members
from np_cli.search.export.formats import FUSED_IN_FILES
from np_cli.search.modes import FP8_BLOCK, FP8_TENSOR, SCHEMES, Encoding, Mode, Scaling, Scheme

_DTYPES = {E4M3: "fp8_e4m3", E2M1: "fp4", E2M3: "fp6_e2m3"}


def weight_name(encoding: Encoding) -> str:
    return "weight"


def scale_shape(scaling: Scaling) -> tuple[int, ...]:
    """Of a scale for a tensor or for each row."""
    return () if scaling is Scaling.TENSOR else (-1,)


def cache_scale_names(attention: str, has_separate_keys: bool) -> tuple[str, str]:
    if has_separate_keys:
        return f"{attention}.k_proj.output_scale", f"{attention}.v_proj.output_scale"
    return f"{attention}.k_scale", f"{attention}.v_scale"


def describe(contents: Contents) -> dict[str, Any]:
    """The `quantization_config`. It lists every layer, so that none depends on the global entry by accident."""
    layers: dict[str, Any] = {}
    for name, scheme in contents.quantized.items():
        layers |= {key: _entry(scheme) for key in ((name, f"{name}.*") if is_container(name) else (name,))}
    for name in contents.cache_writers:
        layers.setdefault(name, _entry(None))["output_tensors"] = _spec(FP8_TENSOR)
    return {
        "quant_method": "quark",
        "quant_mode": "eager_mode",
        "global_quant_config": _entry(_global_scheme(contents)),
        "layer_quant_config": layers,
        "layer_type_quant_config": {},
        "exclude": with_members(contents.native),
        "export": {
            "kv_cache_group": sorted({f"*.{name.rpartition('.')[2]}" for name in contents.cache_writers}),
            "pack_method": "reorder",
            "weight_format": "real_quantized",
        },
    }


def _global_scheme(contents: Contents) -> Scheme:
    fused = [scheme for name, scheme in contents.quantized.items() if name.endswith(FUSED_IN_FILES)]
    schemes = fused or list(contents.quantized.values())
    if contents.model_type.startswith("deepseek_v3"):  # with FP4 here, vLLM would quantize the excluded attention
        schemes = [scheme for scheme in schemes if scheme.weights.element is not E2M1]
    return Counter(schemes).most_common(1)[0][0] if schemes else SCHEMES[Mode.PTPC_FP8]


def _entry(scheme: Scheme | None) -> dict[str, Any]:
    entry: dict[str, Any] = dict.fromkeys(("weight", "input_tensors", "output_tensors", "bias"))
    if scheme:
        # A model with one scale a weight and none for its inputs has those found for the whole tensor too.
        inputs = FP8_TENSOR if scheme.weights == FP8_TENSOR else scheme.activations
        entry["weight"] = _spec(scheme.weights)
        entry["input_tensors"] = _spec(inputs, is_input=True) | {"is_dynamic": not scheme.calibrates}
    return entry


def _spec(encoding: Encoding, is_input: bool = False) -> dict[str, Any]:
    blocks = {"qscheme": "per_block", "block_size": [FP8_BLOCK, FP8_BLOCK]}
    groups = {"qscheme": "per_group", "ch_axis": -1}
    by_scaling: dict[Scaling, dict[str, Any]] = {
        Scaling.TENSOR: {"qscheme": "per_tensor"},
        Scaling.ROW: {"qscheme": "per_channel", "ch_axis": 1 if is_input else 0},
        Scaling.MX: groups | {"group_size": MX_BLOCK, "scale_format": "e8m0", "scale_calculation_mode": "even"},
        Scaling.BLOCK: groups | {"group_size": FP8_BLOCK} if is_input else blocks,
    }
    common = {"dtype": _DTYPES[encoding.element], "is_dynamic": False, "symmetric": True, "round_method": "half_even"}
    return common | {"scale_type": "float", "ch_axis": None, "group_size": None} | by_scaling[encoding.scaling]
