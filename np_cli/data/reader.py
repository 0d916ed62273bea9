"""One sample as a reader yields it, and helpers for the shapes of a model's inputs and outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from np_cli.data.card import Port
from np_cli.data.references import Reference
from np_cli.data.samples import TensorSpec


@dataclass(frozen=True)
class Sample:
    where: str
    inputs: Mapping[str, np.ndarray]  # without the batch axis
    label: np.ndarray | None = None  # one class, or one for each token, or a yes or no for each class
    token_mask: np.ndarray | None = None
    is_whole_run: bool = False  # the inputs already have every axis, so the sample cannot join others
    label_mapping: Mapping[str, int] = field(default_factory=dict)  # as in Batch
    is_labelled_by_token: bool = False  # so the label is padded with the text
    reference: Reference | None = None


class SampleReader(Protocol):
    warnings: list[str]

    def __len__(self) -> int: ...

    def read(self, indices: Sequence[int]) -> Iterator[Sample]:
        """The samples at these rising indices."""


def fits(shape: Sequence[int], axes: Sequence[int | str | None]) -> bool:
    pairs = zip(shape, axes, strict=False)
    return len(shape) == len(axes) and all(size == axis or not isinstance(axis, int) for size, axis in pairs)


def fixed_size(port: Port, axis: int) -> int | None:
    size = port.shape[axis] if port.shape and len(port.shape) > axis else None
    return size if isinstance(size, int) else None


def describe(port: Port) -> str:
    axes = "of any shape" if port.shape is None else f"[{', '.join(str(axis or '?') for axis in port.shape)}]"
    return f"'{port.name}' {port.dtype} {axes}"


def named_axes(port: Port) -> dict[int, str]:
    return {index: axis for index, axis in enumerate(port.shape or ()) if isinstance(axis, str)}


def ports_of(specs: Sequence[TensorSpec]) -> tuple[Port, ...]:
    return tuple(Port(spec.name, spec.dtype.name, spec.shape) for spec in specs)
