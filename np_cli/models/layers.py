"""What the quantizer needs to know of a layer, whether it lies in an ONNX graph or in a PyTorch program."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from np_cli.models.operators import Operator

Shape = tuple[int, ...]
Node = TypeVar("Node")


class Member(NamedTuple):
    """A module, as `np modules ls` lists it."""

    id: int
    name: str


def name_modules(heads: Mapping[Node, tuple[str, str]], layer_kinds: Container[str]) -> dict[Node, str]:
    """A name for each node, from the path of the PyTorch module that ran it and from its kind of operator.

    A childless module's path names its one kind of layer, or else its one kind of operator. Other operators become
    `<path>.add`, `<path>.add_1`.
    """
    inside: defaultdict[str, set[str]] = defaultdict(set)
    for path, kind in heads.values():
        inside[path].add(kind)
    parents = {"", *(path[: dot.start()] for path in inside for dot in re.finditer(r"\.", path))}
    names, repeats = {}, Counter[str]()
    for node, (path, kind) in heads.items():
        layers = {each for each in inside[path] if each in layer_kinds}
        if path not in parents and (layers or inside[path]) == {kind}:
            names[node] = path
            continue
        name = f"{path}.{kind}".lstrip(".")
        names[node] = f"{name}_{repeats[name]}" if repeats[name] else name
        repeats[name] += 1
    return names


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
