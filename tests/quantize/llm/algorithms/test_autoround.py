import pytest
import torch

from np_cli.formats.schemes import CalibrationMethod, Scheme
from np_cli.models.checkpoint.compressed import integer_layers
from np_cli.quantize.llm.algorithms import autoround
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.precision import Choices, precision_of
from np_cli.quantize.llm.settings import AutoRoundParameters, RtnParameters
from tests.tiny_language_models import FAMILIES, random_tokens

MINMAX = {"calibration_method": CalibrationMethod.MINMAX}


def layers(folder):
    return list(integer_layers(folder).values())


@pytest.mark.parametrize("family", FAMILIES)
def test_it_fits_the_calibration_tokens_better_than_rounding_to_nearest(bench, family):
    source, tokens = bench.saved(family, dtype=torch.bfloat16), random_tokens(32, 24, seed=1)
    tuned = bench.quantize(source, AutoRoundParameters(iterations=6), tokens=tokens)
    assert bench.error(tuned, source, tokens) < 0.9 * bench.nearest_error(source)


@pytest.mark.parametrize("scheme", ["W4-A8_dynamic", "W8-A16"])
def test_rounding_alone_keeps_the_scales_and_moves_no_weight_past_its_neighbour(bench, scheme):
    source = bench.saved("llama")
    nearest = bench.quantize(source, RtnParameters(), scheme, **MINMAX)
    tuned = bench.quantize(source, AutoRoundParameters(20, learn_ranges=False), scheme, **MINMAX)
    for before, after in zip(layers(nearest), layers(tuned), strict=True):
        assert before.scales().equal(after.scales())
        assert (before.levels().int() - after.levels().int()).abs().max() == 1
    assert bench.error(tuned, source) < bench.error(nearest, source)


def test_a_step_follows_the_sign_of_autograds_straight_through_gradient():
    generator = torch.Generator().manual_seed(0)
    weight, pull = torch.randn(2, 16, 64, generator=generator)
    precision = precision_of(Choices(Scheme.W4_A16))
    rounding = autoround.LearnedRounding.nearest(
        LoadedLinear("w", "w", None, weight, None, precision, torch.float32), None
    )
    offsets, factors = (each.clone().requires_grad_() for each in (rounding.offsets, rounding.factors))
    scales = (rounding.first_scales * factors).repeat_interleave(32, dim=1)
    levels = weight / scales + offsets
    passed = levels + (levels.round() - levels).detach()
    integers = torch.where((levels.round() >= -8) & (levels.round() <= 7), passed, passed.detach().clamp(-8, 7))
    (integers * scales * pull).sum().backward()
    rounding.descend(pull, 0.1, learn_ranges=True)
    assert rounding.offsets.sign().equal(-offsets.grad.sign())
    assert (rounding.factors - 1).sign().equal(-factors.grad.sign())


def test_tuning_that_does_harm_is_dropped_and_said(bench):
    source = bench.saved("llama")
    nearest = bench.quantize(source, RtnParameters(), **MINMAX)
    tuned = bench.quantize(source, AutoRoundParameters(iterations=1, learning_rate=1), **MINMAX)
    assert "raised the error" in bench.summary["notes"][0]["text"]
    assert all(a.levels().equal(b.levels()) for a, b in zip(layers(nearest), layers(tuned), strict=True))


def test_it_repeats_itself(bench):
    first, second = (
        bench.quantize(bench.saved("llama"), AutoRoundParameters(3, batch_size=16), batch_size=8) for _ in range(2)
    )
    assert all(a.levels().equal(b.levels()) for a, b in zip(layers(first), layers(second), strict=True))
