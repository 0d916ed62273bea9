import torch

from np_cli.search.modes import PRECISIONS


def as_saved(weight, mode, peak=None):
    """The codes and scales that np's formats give a whole weight, in the types of the files."""
    format, weight = PRECISIONS[mode].weights, weight.float()
    scale = format.scales(weight, peak=peak)
    scale = scale[:1] if format.rows_share_scales else scale
    codes = format.element.pack(format.levels(weight, scale))
    return codes.view(torch.float8_e4m3fn) if format.bits == 8 else codes, format.pack_scales(scale)
