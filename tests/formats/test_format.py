import numpy as np
import pytest
import torch

from np_cli.formats.format import Format, Granularity, ScaleType
from np_cli.formats.integers import WEIGHT_INTEGERS
from np_cli.formats.presets import FLOAT_PRESETS, INTEGER_PRESETS
from np_cli.formats.schemes import MINMAX, CalibrationMethod, RangeMethod

WEIGHT = torch.randn(48, 256, generator=torch.Generator().manual_seed(0)) ** 3


def integers(bits, size, *, signed=False, dtype=torch.float32):
    granularity = Granularity.GROUP if size else Granularity.CHANNEL
    return Format(WEIGHT_INTEGERS[bits], granularity, size, ScaleType.MODEL, signed).for_dtype(dtype)


def error(format, method=MINMAX):
    return float((format.rounded(WEIGHT, format.scales(WEIGHT, method)) - WEIGHT).norm())


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("size", [None, 32, 64, 128])
@pytest.mark.parametrize("bits", [4, 8])
def test_extremes_clip_nothing_and_a_search_does_better(bits, size, signed):
    plain = integers(bits, size, signed=signed)
    scales = plain.scales(WEIGHT)
    assert scales.shape == (48, 256 // (size or 256))
    assert bool((scales < 0).any()) == signed
    assert (plain.grouped(plain.rounded(WEIGHT, scales) - WEIGHT).abs() <= 0.5001 * scales.abs()[..., None]).all()
    assert error(plain, RangeMethod(CalibrationMethod.HISTOGRAM)) < error(plain)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("preset", [*FLOAT_PRESETS, *INTEGER_PRESETS], ids=lambda preset: preset.name)
def test_a_gpu_rounds_to_the_same_bits(preset):
    format = preset.weights.for_dtype(torch.float32)
    on_cpu, on_gpu = (format.rounded(each, format.scales(each)).cpu() for each in (WEIGHT, WEIGHT.cuda()))
    assert torch.equal(on_cpu, on_gpu)


@pytest.mark.parametrize("percentile", [60, 99, 99.99, 100])
def test_percentiles_are_numpys(percentile):
    scales = integers(8, None).scales(WEIGHT, RangeMethod(CalibrationMethod.PERCENTILE, percentile))
    np.testing.assert_allclose(scales[:, 0] * 127, np.percentile(WEIGHT.abs(), percentile, axis=1), rtol=0.005)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("method", list(CalibrationMethod))
def test_scales_survive_their_stored_type_even_for_zero_and_tiny_weights(method, dtype):
    weight = WEIGHT * torch.tensor([0, 1e-12, 1e-4, 100]).repeat(12)[:, None]
    chosen = integers(4, 32, signed=True, dtype=dtype)
    scales = chosen.scales(weight, RangeMethod(method, 99.0))
    assert torch.equal(scales.to(dtype).float(), scales)
    assert scales.all()
    assert (chosen.rounded(weight, scales) - weight)[2::4].norm() < 0.3 * weight[2::4].norm()
    assert not chosen.rounded(weight, scales)[0::4].any()
