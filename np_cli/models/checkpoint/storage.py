"""The precision of a model that is published in FP8, or with MXFP4 experts, from its `quantization_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from np_cli.errors import InputError
from np_cli.formats.floats import E4M3, FP8_CHANNEL, FP8_TOKEN
from np_cli.formats.mx import MXFP4
from np_cli.formats.precision import Precision
from np_cli.models.checkpoint.compressed import METHOD, read_precision
from np_cli.models.checkpoint.patterns import matches_module
from np_cli.models.checkpoint.quantized import fp8_precision
from np_cli.models.checkpoint.reading import read_config

_SKIP_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude")


@dataclass(frozen=True)
class SourcePrecision:
    precision: Precision | None = None
    skipped: tuple[str, ...] = ()  # patterns of the modules that were left in float

    def precision_of(self, module: str) -> Precision | None:
        return None if any(matches_module(module, pattern) for pattern in self.skipped) else self.precision


def read_storage(folder: Path) -> SourcePrecision:
    settings = read_config(folder).get("quantization_config")
    if not settings:
        return SourcePrecision()
    try:
        if settings["quant_method"] == "mxfp4":
            return SourcePrecision(Precision(MXFP4), ("self_attn",))
        if precision := _uniform_fp8(settings):
            return SourcePrecision(
                precision, tuple(str(name) for key in _SKIP_KEYS for name in settings.get(key) or ())
            )
        problem = f"The model is quantized already ({settings['quant_method']}), and not in one FP8 scheme."
    except (KeyError, TypeError, AttributeError) as error:
        problem = f"np cannot read its `quantization_config` ({type(error).__name__}: {error})."
    raise InputError(problem, "Give the model in 16 bits or in FP8.", str(folder / "config.json"))


def _uniform_fp8(settings: Mapping[str, Any]) -> Precision | None:
    method = settings["quant_method"]
    if method == "fbgemm_fp8":
        return Precision(FP8_CHANNEL, FP8_TOKEN)
    if method == "fp8":
        block = settings.get("weight_block_size")
        return fp8_precision("block" if block else "tensor", block, settings.get("activation_scheme") != "static")
    if method == METHOD and len(settings["config_groups"]) == 1:
        (group,) = settings["config_groups"].values()
        precision = read_precision(group)
        return precision if precision and precision.weights.element == E4M3 else None
    if method == "quark":
        common = settings["global_quant_config"]
        weights, inputs = common["weight"], common["input_tensors"]
        is_uniform = all(each["weight"] == weights for each in settings["layer_quant_config"].values())
        if inputs and is_uniform and weights["dtype"] == "fp8_e4m3":
            return fp8_precision(
                weights["qscheme"].removeprefix("per_"), weights.get("block_size"), inputs["is_dynamic"]
            )
    return None
