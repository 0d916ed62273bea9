import numpy as np
import pytest
import torch

from np_cli.formats.schemes import CalibrationMethod, RangeMethod
from np_cli.quantize.llm.grids import Grid
from np_cli.quantize.llm.settings import WeightSpec

WEIGHT = torch.randn(48, 256, generator=torch.Generator().manual_seed(0)) ** 3


def grid(bits, size, method=CalibrationMethod.MINMAX, *, signed=False, dtype=torch.float32, percentile=99.0):
    return Grid(WeightSpec(bits, size, RangeMethod(method, percentile), signed), dtype)


def error(grid):
    return float((grid.rounded(WEIGHT, grid.scales(WEIGHT)) - WEIGHT).norm())


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("size", [None, 32, 64, 128])
@pytest.mark.parametrize("bits", [4, 8])
def test_extremes_clip_nothing_and_a_search_does_better(bits, size, signed):
    plain = grid(bits, size, signed=signed)
    scales = plain.scales(WEIGHT)
    assert scales.shape == (48, 256 // (size or 256))
    assert bool((scales < 0).any()) == signed
    assert (plain.grouped(plain.rounded(WEIGHT, scales) - WEIGHT).abs() <= 0.5001 * scales.abs()[..., None]).all()
    assert error(grid(bits, size, CalibrationMethod.HISTOGRAM, signed=signed)) < error(plain)


@pytest.mark.parametrize("percentile", [60, 99, 99.99, 100])
def test_percentiles_are_numpys(percentile):
    scales = grid(8, None, CalibrationMethod.PERCENTILE, percentile=percentile).scales(WEIGHT)
    np.testing.assert_allclose(scales[:, 0] * 127, np.percentile(WEIGHT.abs(), percentile, axis=1), rtol=0.005)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("method", list(CalibrationMethod))
def test_scales_survive_their_stored_type_even_for_zero_and_tiny_weights(method, dtype):
    weight = WEIGHT * torch.tensor([0, 1e-12, 1e-4, 100]).repeat(12)[:, None]
    chosen = grid(4, 32, method, signed=True, dtype=dtype)
    scales = chosen.scales(weight)
    assert torch.equal(scales.to(dtype).float(), scales)
    assert scales.all()
    assert (chosen.rounded(weight, scales) - weight)[2::4].norm() < 0.3 * weight[2::4].norm()
    assert not chosen.rounded(weight, scales)[0::4].any()
