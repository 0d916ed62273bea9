"""A summary as report.json holds it. A field's name is its key there, so a released field is never renamed."""

from collections.abc import Mapping
from dataclasses import field, fields, is_dataclass
from typing import Any

SUMMARY_VERSION = 1  # raised when a key of any summary changes its meaning, but not for a new key


def optional() -> Any:
    """A field that only some models or targets have. It is not stored while it is None."""
    return field(default=None, kw_only=True, metadata={"optional": True})


def as_stored(value: Any) -> Any:
    if is_dataclass(value):
        present = (each for each in fields(value) if getattr(value, each.name) is not None or not each.metadata)
        return {each.name: as_stored(getattr(value, each.name)) for each in present}
    if isinstance(value, Mapping):
        return {key: as_stored(item) for key, item in value.items()}
    return [as_stored(item) for item in value] if isinstance(value, list | tuple) else value
