"""The values that one number can take before it is scaled, and their bit codes.

The methods take torch tensors, but importing this module imports nothing heavy.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import gcd
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Element(ABC):
    """An element type, such as INT4 or E4M3. Its values are called levels, and need not be evenly spaced."""

    bits: int
    lowest: float
    highest: float

    smallest_scale: ClassVar[float] = 2.0**-60  # the product of two such scales is still a normal float32

    @abstractmethod
    def round_(self, values: "Tensor") -> "Tensor":
        """Rounds float32 values to the nearest level, in place. Values out of range saturate."""

    @abstractmethod
    def encode(self, levels: "Tensor") -> "Tensor":
        """Each level's code, in the low bits of a uint8."""

    @abstractmethod
    def decode(self, codes: "Tensor") -> "Tensor": ...

    def covering_scale(self, above: "Tensor", below: "Tensor") -> "Tensor":
        """The smallest scale that clips nothing from `-below` to `above`."""
        return divided(below, -self.lowest).maximum(divided(above, self.highest))

    def is_in_range(self, values: "Tensor") -> "Tensor":
        return (values >= self.lowest) & (values <= self.highest)

    def spacing(self, values: "Tensor") -> "Tensor | float":
        """The distance between the levels around each value. By default, the mean distance."""
        return (self.highest - self.lowest) / (2**self.bits - 1)

    def compact(self, levels: "Tensor") -> "Tensor":
        """The same levels in the narrowest type that holds them exactly."""
        return levels

    def pack(self, levels: "Tensor") -> "Tensor":
        """The levels' codes as bytes. Along the last axis, they fill a little-endian stream from its lowest bit."""
        from torch.nn.functional import pad

        count = 8 // gcd(self.bits, 8)  # so many codes fill whole bytes
        codes = pad(self.encode(levels), (0, -levels.shape[-1] % count)).unflatten(-1, (-1, count))
        packed = codes.new_zeros(*codes.shape[:-1], count * self.bits // 8)
        for index in range(count):
            byte, shift = divmod(index * self.bits, 8)
            packed[..., byte] |= codes[..., index] << shift
            if shift + self.bits > 8:
                packed[..., byte + 1] |= codes[..., index] >> 8 - shift
        return packed.flatten(-2)

    def unpack(self, packed: "Tensor") -> "Tensor":
        """The levels that `pack` was given, and then any padding."""
        count = 8 // gcd(self.bits, 8)
        packed = packed.unflatten(-1, (-1, count * self.bits // 8))
        codes = packed.new_empty(*packed.shape[:-1], count)
        for index in range(count):
            byte, shift = divmod(index * self.bits, 8)
            codes[..., index] = packed[..., byte] >> shift
            if shift + self.bits > 8:
                codes[..., index] |= packed[..., byte + 1] << 8 - shift
        return self.decode(codes.flatten(-2).bitwise_and_(2**self.bits - 1))


def divided(values: "Tensor", divisor: float) -> "Tensor":
    """Given a Python number, CUDA would multiply by its reciprocal, which can differ in the last bit."""
    return values / values.new_full((), divisor)
