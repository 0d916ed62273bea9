"""A number format that np does not know: eight unevenly spaced levels, with a float16 scale for each 16 weights."""

from dataclasses import dataclass

from np_cli.formats.element import Element
from np_cli.formats.format import Format, Granularity, ScaleType

LEVELS = (-1.0, -0.55, -0.25, 0.0, 0.125, 0.3, 0.6, 1.0)


@dataclass(frozen=True)
class Codebook(Element):
    def encode(self, levels):
        return (levels[..., None] - levels.new_tensor(LEVELS)).abs().argmin(dim=-1).byte()

    def decode(self, codes):
        return codes.float().new_tensor(LEVELS)[codes.long()]

    def round_(self, values):
        return values.copy_(self.decode(self.encode(values)))


TOY3 = Format(Codebook(3, LEVELS[0], LEVELS[-1]), Granularity.GROUP, 16, ScaleType.FLOAT16)
