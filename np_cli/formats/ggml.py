"""The tensor types of GGUF files, and their bytes. Nothing heavy is imported."""

from typing import TYPE_CHECKING

from np_cli.formats.blocks import BlockFormat
from np_cli.formats.codebook import Codebook
from np_cli.formats.integers import INT4, INT8, Integer

if TYPE_CHECKING:
    from torch import Tensor


def _signed(bits: int) -> Integer:
    return Integer(bits, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _unsigned(bits: int) -> Integer:
    return Integer(bits, 0, 2**bits - 1)


_UNEVEN = Codebook(4, -127, 113, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))

Q2_K = BlockFormat(_unsigned(2), group_size=16, has_offsets=True, multiples=_unsigned(4), name="Q2_K")
Q3_K = BlockFormat(_signed(3), group_size=16, signed_scales=True, multiples=_signed(6), name="Q3_K")
IQ4_XS = BlockFormat(_UNEVEN, signed_scales=True, multiples=_signed(6), name="IQ4_XS")
IQ4_NL = BlockFormat(_UNEVEN, signed_scales=True, name="IQ4_NL")
Q4_0 = BlockFormat(INT4, signed_scales=True, name="Q4_0")
Q4_K = BlockFormat(_unsigned(4), has_offsets=True, multiples=_unsigned(6), name="Q4_K")
Q4_1 = BlockFormat(_unsigned(4), has_offsets=True, name="Q4_1")
Q5_0 = BlockFormat(_signed(5), signed_scales=True, name="Q5_0")
Q5_K = BlockFormat(_unsigned(5), has_offsets=True, multiples=_unsigned(6), name="Q5_K")
Q5_1 = BlockFormat(_unsigned(5), has_offsets=True, name="Q5_1")
Q6_K = BlockFormat(_signed(6), group_size=16, signed_scales=True, multiples=_signed(8), name="Q6_K")
Q8_0 = BlockFormat(INT8, name="Q8_0")
TYPES = (Q2_K, Q3_K, IQ4_XS, IQ4_NL, Q4_0, Q4_K, Q4_1, Q5_0, Q5_K, Q5_1, Q6_K, Q8_0)


def pack(format: BlockFormat, levels: "Tensor", scales: "Tensor") -> "Tensor":
    """Each row's bytes, block after block."""
    import torch

    codes = format.element.encode(levels).reshape(-1, format.row_multiple)
    step, offset, unit, offset_unit = scales.reshape(len(codes), -1, 4).unbind(-1)
    if format.multiples:
        steps = format.multiples.encode((step / unit).round())
        offsets = format.multiples.encode((offset / offset_unit).round())
        step, offset = unit[:, :1], -offset_unit[:, :1]  # these types subtract their offsets
    step, offset = (each.half().flatten().view(torch.uint8).view(-1, 2) for each in (step, offset))
    match format.name:
        case "Q2_K":
            fields = [_bits(torch.cat([steps, offsets], dim=1), 0, 4, 16), _bits(codes, 0, 2, 32), step, offset]
        case "Q3_K":
            fields = [
                _bits(codes, 2, 1, 32),
                _bits(codes, 0, 2, 32),
                _bits(steps, 0, 4, 8),
                _bits(steps, 4, 2, 4),
                step,
            ]
        case "IQ4_XS":
            fields = [step, _bits(steps, 4, 2, 1), _bits(steps, 0, 4, 1), _bits(codes, 0, 4, 16)]
        case "Q4_K" | "Q5_K":
            fifth = [_bits(codes, 4, 1, 32)] if format.bits == 5 else []
            fields = [step, offset, *_six_bit_pairs(steps, offsets), *fifth, _bits(codes, 0, 4, 32)]
        case "Q6_K":
            fields = [_bits(codes, 0, 4, 64), _bits(codes, 4, 2, 32), _twos_complement(steps), step]
        case "Q8_0":
            fields = [step, _twos_complement(codes)]
        case _:
            fifth = [_bits(codes, 4, 1, 1)] if format.bits == 5 else []
            fields = [step, *[offset] * format.has_offsets, *fifth, _bits(codes, 0, 4, 16)]
    return torch.cat(fields, dim=1).reshape(len(levels), -1)


def _bits(codes: "Tensor", lowest: int, count: int, apart: int) -> "Tensor":
    """Some bits of each code, as bytes. A byte holds those of codes that lie so far `apart`, the first lowest."""
    parts = (codes >> lowest & 2**count - 1).unflatten(1, (-1, 8 // count, apart)).unbind(2)
    packed = parts[0].clone()
    for place, part in enumerate(parts[1:], 1):
        packed |= part << place * count
    return packed.flatten(1)


def _six_bit_pairs(steps: "Tensor", offsets: "Tensor") -> list["Tensor"]:
    """The first four of each kind lie in whole bytes, whose spare bits hold the top of the last four."""
    first = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (steps, offsets)]
    return [*first, steps[:, 4:] & 15 | offsets[:, 4:] << 4]


def _twos_complement(codes: "Tensor") -> "Tensor":
    return codes ^ 128
