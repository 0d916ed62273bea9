"""Stored tensors that transformers' class does not load, such as multi-token prediction layers, which vLLM does."""

import re
from collections.abc import Collection, Iterator


def module_patterns(keys: Collection[str], others: Collection[str]) -> list[str]:
    """`re:` patterns for the outermost modules that hold some of these tensors and none of the `others`.

    Plain names are not enough. vLLM drops those under `mtp.` from its lists when it renames the main model's layers,
    and asks for experts that the files hold stacked by the names that they would have one by one.
    """
    shared = {module for key in others for module in _modules_around(key)}
    outermost = (next((module for module in _modules_around(key) if module not in shared), None) for key in keys)
    return [rf"re:{re.escape(module)}(\..*)?$" for module in sorted(set(filter(None, outermost)))]


def _modules_around(key: str) -> Iterator[str]:
    """From the outermost in."""
    return (key[: dot.start()] for dot in re.finditer(r"\.", key))
