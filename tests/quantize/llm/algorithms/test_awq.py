import pytest
import torch

from np_cli.formats.format import Granularity
from np_cli.formats.schemes import CalibrationMethod
from np_cli.quantize.llm.algorithms.awq import InputSketch
from np_cli.quantize.llm.settings import AwqParameters, RtnParameters
from tests.tiny_language_models import FAMILIES

MINMAX = {"calibration_method": CalibrationMethod.MINMAX}


@pytest.mark.parametrize("family", FAMILIES)
def test_it_beats_rounding_to_nearest(bench, family):
    source = bench.saved(family, dtype=torch.bfloat16)
    nearest = bench.nearest_error(source)
    assert bench.error(bench.quantize(source, AwqParameters(grid_points=8), **MINMAX), source) < nearest


@pytest.mark.parametrize("granularity", [Granularity.GROUP, Granularity.CHANNEL])
def test_scaling_and_clipping_each_help(bench, granularity):
    source, weight = bench.saved("llama"), MINMAX | {"granularity": granularity}
    nearest, scaled, clipped = (
        bench.error(bench.quantize(source, parameters, **weight), source)
        for parameters in (RtnParameters(), AwqParameters(clip=False), AwqParameters(clip=True))
    )
    assert nearest > scaled > clipped


def test_the_sketch_keeps_a_rare_huge_token_and_the_rest():
    generator = torch.Generator().manual_seed(0)
    tokens, weight = torch.randn(6000, 32, generator=generator) + 1, torch.randn(16, 32, generator=generator)
    tokens[1234, 0] = 3000
    inputs = InputSketch(weight)
    for piece in tokens.split(700):
        inputs.add(piece)
    for columns in (slice(None), slice(1, None)):
        sketched, exact = ((each[:, columns] @ weight[:, columns].T).square().sum() for each in (inputs.sketch, tokens))
        assert float(sketched) == pytest.approx(float(exact), rel=0.1)
