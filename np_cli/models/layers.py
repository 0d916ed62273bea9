"""What the quantizer needs to know of a layer, whether it lies in an ONNX graph or in a PyTorch program."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from np_cli.models.operators import Operator

Shape = tuple[int, ...]


class Member(NamedTuple):
    """A module, as `np modules ls` lists it."""

    id: int
    name: str


@dataclass(frozen=True, eq=False)
class Layer(ABC):
    """An operator that can have a precision of its own, with the bias or the clamp that its kernel absorbs."""

    operator: Operator
    obstacle: str | None = field(default=None, kw_only=True)  # why it cannot be quantized

    @property
    @abstractmethod
    def key(self) -> str:
        """Names the same layer in every copy of the graph."""

    @property
    @abstractmethod
    def members(self) -> tuple[Member, ...]: ...

    @property
    @abstractmethod
    def input_names(self) -> list[str]:
        """The names of the activations that it reads."""

    @property
    @abstractmethod
    def output_name(self) -> str: ...

    @property
    @abstractmethod
    def weight_shape(self) -> Shape | None:
        """As the graph holds it; None for a layer without a constant weight."""

    @property
    @abstractmethod
    def groups(self) -> int: ...

    @property
    @abstractmethod
    def is_dilated(self) -> bool: ...

    @abstractmethod
    def rows(self) -> np.ndarray:
        """The weight as [output channels, inputs], with a convolution's input channels last."""

    @property
    def name(self) -> str:
        return self.members[0].name if self.members else self.key

    @property
    def has_weight(self) -> bool:
        return self.weight_shape is not None

    @property
    def fan_in(self) -> int:
        """How many inputs each output sums."""
        return math.prod((self.weight_shape or ())[1:])

    @property
    def channel_axis(self) -> int:
        """The axis of its activations that holds the channels."""
        return -1 if self.operator in (Operator.LINEAR, Operator.EMBEDDING) else 1

    @property
    def listed_modules(self) -> Mapping[tuple[Member, ...], Shape | None]:
        """Each weight's shape, by the modules that share it."""
        return {self.members: self.weight_shape} if self.members else {}

    @property
    def module_names(self) -> list[str]:
        """One for each of the model's layers that this one holds."""
        return [members[0].name for members in self.listed_modules] or [self.name]


AnyLayer = TypeVar("AnyLayer", bound=Layer)
