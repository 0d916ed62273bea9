"""The integer elements. Nothing heavy is imported."""

from dataclasses import dataclass

from np_cli.formats.format import Element


@dataclass(frozen=True)
class Integer(Element):
    lowest: int
    highest: int


INT4 = Integer(4, -8, 7)
INT8 = Integer(8, -127, 127)  # symmetric, so -128 is not used
UINT8 = Integer(8, 0, 255)
WEIGHT_INTEGERS = {4: INT4, 8: INT8}


@dataclass(frozen=True)
class BoundedPairs(Integer):
    """INT8 in which no two neighbours sum to more than 128.

    x86 kernels without VNNI add `a0*w0 + a1*w1` in 16 bits, and 255 * 128 just fits. The usual cure, 7-bit weights,
    gives up twice as much or more.
    """

    bits: int = INT8.bits
    lowest: int = INT8.lowest
    highest: int = INT8.highest
    run: int | None = None  # pairs start anew after this many columns, where the kernel sees padding
