"""The GGUF types, against the `gguf` package's own table of sizes and its own reader."""

import gguf
import pytest
import torch

from np_cli.formats import ggml
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import MINMAX, CalibrationMethod, RangeMethod
from np_cli.quantize.llm import solver
from np_cli.quantize.llm.settings import GptqParameters

SEARCHED = RangeMethod(CalibrationMethod.HISTOGRAM)
pytestmark = pytest.mark.parametrize("format", ggml.TYPES, ids=lambda format: format.name)


def read_back(format, levels, scales):
    packed = ggml.pack(format, format.element.compact(levels), scales)
    assert packed.numel() == format.size_bytes(*levels.shape)
    return torch.from_numpy(gguf.dequantize(packed.numpy(), gguf.GGMLQuantizationType[format.name]))


def awkward_weights():
    """Rows of very different sizes, of one sign, of one value, with zeros, and with an outlier."""
    weight = torch.randn(12, 512, generator=torch.Generator().manual_seed(0)) * torch.logspace(-4, 2, 12)[:, None]
    weight[4], weight[5], weight[6], weight[7] = weight[4].abs(), -weight[5].abs(), 0.25, 0
    weight[8, 32:96], weight[9, 3] = 0, 500
    return weight


@pytest.mark.parametrize("method", [MINMAX, SEARCHED, RangeMethod(CalibrationMethod.PERCENTILE)], ids=str)
def test_the_bytes_read_back_as_the_rounded_weights(format, method):
    weight = awkward_weights()
    scales = format.scales(weight, method)
    found = read_back(format, format.levels(weight, scales), scales)
    torch.testing.assert_close(found, format.rounded(weight, scales), rtol=1e-6, atol=1e-9)
    limits = 3 * weight.abs().amax(dim=1) / 2**format.bits + 1e-5
    assert ((found - weight).abs().amax(dim=1) <= limits * (1.6 if method is SEARCHED else 1)).all()


def test_the_search_beats_the_widest_scales(format):
    weight = torch.randn(16, 512, generator=torch.Generator().manual_seed(0))
    widest, searched = (format.rounded(weight, format.scales(weight, each)).dist(weight) for each in (MINMAX, SEARCHED))
    assert searched < 0.99 * widest


def test_gptq_stays_on_the_grid_and_each_sweep_lowers_its_error(format):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(2000, 256, generator=generator) @ torch.randn(256, 256, generator=generator)
    weight = torch.randn(24, 256, generator=generator)
    problem = solver.factorize(inputs.T @ inputs, len(inputs), GptqParameters())
    gaps = [format.rounded(weight, format.scales(weight, SEARCHED)) - weight]
    for sweeps in range(3):
        levels, scales = solver.solve(
            weight.T.contiguous(), format.scales(weight, SEARCHED, problem.costs), problem, Precision(format), sweeps
        )
        gaps.append(read_back(format, levels.T, scales) - weight)
        torch.testing.assert_close(gaps[-1] + weight, format.dequantized(levels.T, scales))
    errors = [float((gap @ problem.hessian * gap).sum()) for gap in gaps]
    assert errors[1] > errors[2] > errors[3] < errors[0]
