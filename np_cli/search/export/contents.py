"""What an export's config.json has to describe, in either format."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from np_cli.formats.precision import Precision

_EXPERT = re.compile(r"(.*\.experts)\.(\d+\.\w+|gate_up_proj|down_proj)")


@dataclass(frozen=True)
class Contents:
    """Names are the files'. A layer's routed experts go by their container's, which ends in `.experts`."""

    model_type: str
    quantized: Mapping[str, Precision]
    native: tuple[str, ...]
    has_fp8_cache: bool
    cache_writers: tuple[str, ...]  # the layers that compute keys and values, where their scales are stored


def container_of(layer: str) -> str:
    """The name itself, unless it is a routed expert's."""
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
