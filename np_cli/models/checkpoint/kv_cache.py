"""Seeing or rounding a transformers model's KV cache, where attention reads it.

Keys and values are rounded each time that they are read, which under a static scale is the same as once.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from np_cli.errors import InputError
from np_cli.formats.floats import FP8_TENSOR
from np_cli.models.checkpoint.names import stored_rows
from np_cli.models.checkpoint.reading import read_config, stored_tensors

SCALE_NAMES = ("k_scale", "v_scale")
ANY_ATTENTION = ("sdpa", "eager")
_ATTENTION = "np_tapped"

Cached = tuple[torch.Tensor, ...]
"""Keys and then values, or the scale of each."""


def tap_attention(model: PreTrainedModel, kinds: Collection[str] = ("sdpa",)) -> bool:
    """From now on, a module's `np_cached` takes and returns its keys and values. False if it is not possible."""
    config = model.config.get_text_config()
    if (kind := config._attn_implementation) in kinds:
        # transformers reads `sdpa` anywhere in a name as its own.
        AttentionInterface.register(name := f"{_ATTENTION}_{ANY_ATTENTION.index(kind)}", partial(_attend, kind))
        AttentionMaskInterface.register(name, AttentionMaskInterface()[kind])
        parts = [part for part in model.config.sub_configs if getattr(model.config, part) is config]
        model.set_attn_implementation({parts[0]: name} if parts else name)
    return str(config._attn_implementation).startswith(_ATTENTION)


@contextmanager
def tapping(module: torch.nn.Module, tap: Callable[[str, torch.Tensor, torch.Tensor], Cached]) -> Iterator[None]:
    """Passes the keys and values of each attention in the module through `tap`, with that attention's name."""
    for name, child in module.named_modules():
        child.np_cached = partial(tap, name)
    try:
        yield
    finally:
        for child in module.modules():
            del child.np_cached


def rounded_cache(scales: Cached, *cached: torch.Tensor) -> Cached:
    """Gradients pass straight through the rounding."""
    pairs = zip(cached, scales, strict=True)
    return tuple(
        FP8_TENSOR.rounded_inputs(each.detach(), scale.to(each.device)) + (each - each.detach())
        for each, scale in pairs
    )


def scale_keys(model: PreTrainedModel, attention: str) -> list[str]:
    """The names of an attention's scales in the files, where they lie beside its layers."""
    layers = (name for name, child in model.get_submodule(attention).named_children() if _is_linear(child))
    pieces = (piece for name in layers for piece in stored_rows(model, f"{attention}.{name}.weight"))
    parent = next((piece.name.rpartition(".")[0] for piece in pieces), attention)
    return [f"{parent}.{name}" for name in SCALE_NAMES]


def round_cache(model: PreTrainedModel, folder: Path) -> None:
    """Makes a model that has plain layers round its cache, if its checkpoint says so."""
    scheme = (read_config(folder).get("quantization_config") or {}).get("kv_cache_scheme")
    if not scheme:
        return
    stored = stored_tensors(folder)
    if not (is_fp8_cache(scheme) and tap_attention(model, ANY_ATTENTION)):
        raise InputError("np cannot emulate this model's quantized KV cache.", "Measure it in vLLM.", str(folder))
    for name, module in model.named_modules():
        if name and any(map(_is_linear, module.children())) and (keys := scale_keys(model, name))[0] in stored:
            module.np_cached = partial(rounded_cache, tuple(stored[key].read().float() for key in keys))


def is_fp8_cache(scheme: Mapping[str, Any]) -> bool:
    return [scheme.get(key) for key in ("type", "num_bits", "strategy")] == ["float", 8, "tensor"]


def _is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear)


def _attend(
    kind: str, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any, **named: Any
) -> Any:
    if hasattr(module, "np_cached"):
        key, value = module.np_cached(key, value)
    if hasattr(module, "np_queried"):
        query = module.np_queried(query)
    own = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    return ALL_ATTENTION_FUNCTIONS.get_interface(kind, own)(module, query, key, value, *rest, **named)
