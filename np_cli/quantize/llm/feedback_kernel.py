"""`round_in_turn` as one GPU kernel. In torch it takes hundreds of launches, which each do next to nothing."""

from functools import cache

import torch
import triton
import triton.language as tl

from np_cli.formats.element import Element

_ROWS = _COLUMNS = 32  # of one program


def launch(
    element: Element, wanted: torch.Tensor, steps: torch.Tensor, errors: torch.Tensor, coupling: torch.Tensor
) -> torch.Tensor:
    """`wanted` and `errors` are contiguous, with at most 32 rows."""
    (rows, columns), table = wanted.shape, _table(element, wanted.device)
    strides = (*steps.stride(), *coupling.stride())
    with torch.cuda.device(wanted.device):
        _kernel[(triton.cdiv(columns, _COLUMNS),)](
            wanted, steps, errors, coupling, table, rows, columns, *strides, element.bits, _ROWS, _COLUMNS, num_warps=1
        )
    return wanted


@cache
def _table(element: Element, device: torch.device) -> torch.Tensor:
    """The levels in ascending order, one for each code, so that one kernel serves every element."""
    levels = element.decode(torch.arange(2**element.bits, dtype=torch.uint8)).float()
    return levels.nan_to_num().clamp(element.lowest, element.highest).sort().values.to(device)


@triton.jit(do_not_specialize=["rows", "columns", "step_row", "step_column", "coupling_row", "coupling_column"])
def _kernel(  # type: ignore[no-untyped-def]
    wanted,
    steps,
    errors,
    coupling,
    table,
    rows,
    columns,
    step_row,
    step_column,
    coupling_row,
    coupling_column,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    column, each_row = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, ROWS)
    inside = column < columns
    tile = tl.load(wanted + each_row[:, None] * columns + column, mask=(each_row < rows)[:, None] & inside, other=0)
    for row in range(rows):
        step = tl.load(steps + row * step_row + column * step_column, mask=inside, other=1)
        exact = tl.div_rn(tl.sum(tl.where(each_row[:, None] == row, tile, 0), axis=0), step)
        place = tl.zeros([COLUMNS], tl.int32)
        for bit in tl.static_range(BITS):  # a binary search among the borders between levels
            tried = place + (1 << BITS - 1 - bit)
            place = tl.where(2 * exact > tl.load(table + tried - 1) + tl.load(table + tried), tried, place)
        level, at = tl.load(table + place), row * columns + column
        error = tl.load(errors + at, mask=inside, other=0) - level * step
        tl.store(wanted + at, level, mask=inside)
        tl.store(errors + at, error, mask=inside)
        later = (each_row > row) & (each_row < rows)
        tile += (
            tl.load(coupling + each_row * coupling_row + row * coupling_column, mask=later, other=0)[:, None] * error
        )
