"""What `native` means for a model that is stored as FP8, from the `quantization_config` in its config.json."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from np_cli.errors import InputError
from np_cli.search.modes import FP8_BLOCK, FP8_BLOCKS, FP8_ROW, FP8_TENSOR, Scheme

_SKIP_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude")
_BY_STRATEGY = {"tensor": FP8_TENSOR, "channel": FP8_ROW, "block": FP8_BLOCKS}


@dataclass(frozen=True)
class Storage:
    scheme: Scheme | None = None
    skipped: tuple[str, ...] = ()  # modules that were left in float: names, parts of names, globs or `re:` patterns

    def scheme_of(self, module: str) -> Scheme | None:
        return None if any(_matches(module, pattern) for pattern in self.skipped) else self.scheme


def read_storage(settings: Mapping[str, Any] | None, where: str) -> Storage:
    if not settings:
        return Storage()
    try:
        if scheme := _fp8_scheme(settings):
            return Storage(scheme, tuple(str(name) for key in _SKIP_KEYS for name in settings.get(key) or ()))
        problem = f"The model is quantized already ({settings['quant_method']}), and not in one FP8 scheme."
    except (KeyError, TypeError, AttributeError) as error:
        problem = f"np cannot read its `quantization_config` ({type(error).__name__}: {error})."
    raise InputError(problem, "Give the model in 16 bits or in FP8.", where)


def _fp8_scheme(settings: Mapping[str, Any]) -> Scheme | None:
    method = settings["quant_method"]
    if method == "fbgemm_fp8":
        return Scheme(FP8_ROW, FP8_ROW)
    if method == "fp8":
        block = settings.get("weight_block_size")
        return _scheme("block" if block else "tensor", block, settings.get("activation_scheme") != "static")
    if method == "compressed-tensors" and len(settings["config_groups"]) == 1:
        (group,) = settings["config_groups"].values()
        weights, inputs = group["weights"], group.get("input_activations")
        if inputs and (weights["type"], weights["num_bits"]) == ("float", 8):
            return _scheme(weights["strategy"], weights.get("block_structure"), inputs["dynamic"])
    if method == "quark":
        common = settings["global_quant_config"]
        weights, inputs = common["weight"], common["input_tensors"]
        is_uniform = all(each["weight"] == weights for each in settings["layer_quant_config"].values())
        if inputs and is_uniform and weights["dtype"] == "fp8_e4m3":
            return _scheme(weights["qscheme"].removeprefix("per_"), weights.get("block_size"), inputs["is_dynamic"])
    return None


def _scheme(strategy: str, block: list[int] | None, is_dynamic: bool) -> Scheme | None:
    weights = _BY_STRATEGY.get(strategy)
    if weights is FP8_BLOCKS:
        return Scheme(FP8_BLOCKS, FP8_BLOCKS) if list(block or ()) == [FP8_BLOCK, FP8_BLOCK] else None
    return Scheme(weights, FP8_ROW if is_dynamic else FP8_TENSOR) if weights else None


def _matches(module: str, pattern: str) -> bool:
    if pattern.startswith("re:"):
        return bool(re.match(pattern.removeprefix("re:"), module))
    # A multimodal model's files put the language model one level down.
    pattern = pattern.replace("language_model.", "")
    return fnmatchcase(f".{module.replace('language_model.', '')}.", f"*.{pattern}.*")
