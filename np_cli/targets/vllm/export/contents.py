"""What an export's config.json has to describe, in either format."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from np_cli.formats.floats import FP8_TENSOR
from np_cli.formats.precision import Precision
from np_cli.models.checkpoint.compressed import Compression, quantization_config

_EXPERT = re.compile(r"(.*\.experts)\.(\d+\.\w+|gate_up_proj|down_proj)")
_FIRST_EXPERT = ("0.gate_proj", "0.up_proj", "0.down_proj")  # the names that vLLM looks up, whatever the files say


@dataclass(frozen=True)
class Contents:
    """Layers have their names in the files. Routed experts go by their container's name, which ends in `.experts`."""

    model_type: str
    quantized: Mapping[str, Precision]
    native: tuple[str, ...]
    has_fp8_cache: bool
    cache_writers: tuple[str, ...]  # the layers that compute keys and values, where their scales are stored


def container_of(layer: str) -> str:
    """A routed expert's container, or for any other layer its own name."""
    return match[1] if (match := _EXPERT.fullmatch(layer)) else layer


def is_container(name: str) -> bool:
    return name.endswith(".experts")


def with_members(names: Iterable[str], *members: str) -> list[str]:
    """The names, and for each container these members of it and a pattern for all its experts."""
    listed = []
    for name in names:
        listed.append(name)
        if is_container(name):
            listed += [*(f"{name}.{member}" for member in members), rf"re:{re.escape(name)}\..+"]
    return listed


def compressed_tensors_config(contents: Contents) -> dict[str, Any]:
    layers: dict[Compression, list[str]] = {}
    for name, precision in contents.quantized.items():
        layers.setdefault(Compression.usual(precision), []).append(name)
    groups = [(compression, with_members(names, *_FIRST_EXPERT)) for compression, names in layers.items()]
    kv_cache = FP8_TENSOR if contents.has_fp8_cache else None
    return quantization_config(groups, with_members(contents.native, *_FIRST_EXPERT), kv_cache)
