"""An element whose levels are unevenly spaced integers, listed in a table. Nothing heavy is imported."""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from np_cli.formats.element import Element

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class Codebook(Element):
    table: tuple[int, ...]  # ascending; a level's code is its place

    def round_(self, values: "Tensor") -> "Tensor":
        """The borders between integers are multiples of a half, so one lookup finds the nearest."""
        halves = values.nan_to_num_().clamp_(self.lowest, self.highest).sub_(self.lowest).mul_(2).int()
        return values.copy_(_nearest(self.table, values.device).index_select(0, halves.flatten()).view(values.shape))

    def encode(self, levels: "Tensor") -> "Tensor":
        import torch

        return torch.searchsorted(levels.new_tensor(self.table), levels.contiguous(), out_int32=True).byte()

    def decode(self, codes: "Tensor") -> "Tensor":
        return codes.char().new_tensor(self.table)[codes.int()]

    def compact(self, levels: "Tensor") -> "Tensor":
        return levels.char()


@cache
def _nearest(table: tuple[int, ...], device: "torch.device") -> "Tensor":
    """The nearest level to each half of an integer, from the lowest level up."""
    import torch

    levels = torch.tensor(table, dtype=torch.float32, device=device)
    middles = torch.arange(table[0], table[-1] + 0.5, 0.5, device=device) + 0.25
    return levels[(middles[:, None] - levels).abs().argmin(dim=1)]
