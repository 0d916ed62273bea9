import pytest
import torch

from np_cli.formats.format import Format, Granularity, ScaleType
from np_cli.formats.integers import INT4
from np_cli.formats.mx import MXFP4
from np_cli.formats.nvfp4 import NVFP4
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import CalibrationMethod, RangeMethod
from np_cli.formats.zero_points import ZeroPointFormat
from np_cli.quantize.llm import hessians, solver
from np_cli.quantize.llm.settings import GptqParameters
from tests.devices import DEVICES
from tests.tiny_language_models import SPECIAL_TOKENS, auto_class, random_tokens, tiny_model

FORMAT = Format(INT4, Granularity.GROUP, 32, ScaleType.BFLOAT16, signed_scales=True)
WIDEST, SEARCHED = Precision(FORMAT), RangeMethod(CalibrationMethod.HISTOGRAM)
SMALL_GROUPS = [FORMAT, NVFP4, MXFP4, ZeroPointFormat(INT4, Granularity.GROUP, 32, ScaleType.BFLOAT16)]


def layer(device, parameters, precisions=()):
    """Weights as [inputs, outputs], and the problem that correlated inputs of uneven sizes make."""
    generator = torch.Generator().manual_seed(0)
    mixing, weights = torch.randn(96, 96, generator=generator), torch.randn(96, 24, generator=generator)
    inputs = torch.randn(400, 96, generator=generator) @ mixing * torch.rand(96, generator=generator)
    hessian = (inputs.T @ inputs).to(device)
    return weights.to(device), solver.factorize(hessian, 400, parameters, None, precisions)


def by_the_papers_equations(weights, scales, hessian, order):
    """After each input, the inverse of what is left of the Hessian spreads its error."""
    weights, integers = weights.double().clone(), torch.empty_like(weights)
    for done, index in enumerate(order.tolist()):
        left = order[done:]
        spread = hessian.double()[left][:, left].inverse()[0]
        integers[index] = (weights[index] / scales[index // 32]).round().clamp(-8, 7)
        weights[left] -= (spread / spread[0]).outer(weights[index] - integers[index] * scales[index // 32])
    return integers


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("activation_order", [False, True])
def test_the_integers_are_the_papers(device, activation_order):
    weights, problem = layer(device, GptqParameters(activation_order=activation_order))
    assert problem.order.diff().eq(1).all() != activation_order
    integers, scales = solver.solve(weights, FORMAT.scales(weights.T), problem, WIDEST, sweeps=0)
    assert integers.equal(by_the_papers_equations(weights, scales.T, problem.hessian, problem.order))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", SMALL_GROUPS, ids=["int4", "nvfp4", "mxfp4", "zero points"])
def test_scales_that_are_searched_in_turn_are_storable_and_beat_those_searched_before(device, format):
    precision = Precision(format, weight_range=SEARCHED)
    _, problem = layer(device, GptqParameters(), [precision, Precision(NVFP4, weight_range=SEARCHED)])
    weights = torch.randn(96, 400, generator=torch.Generator().manual_seed(1)).to(device)

    def error(levels, scales):
        gap = format.dequantized(levels.T, scales).T - weights
        return float((gap * (problem.hessian @ gap)).sum())

    levels, scales = solver.solve(weights, solver.first_scales(weights, precision, problem), problem, precision, 0)
    assert format.storable(scales).equal(scales)
    # Plain GPTQ, given the scales that won, finds the same levels, but for a rare tie.
    assert solver.solve(weights, scales, problem, Precision(format), 0)[0].ne(levels).float().mean() < 1e-3
    before = solver.solve(weights, format.scales(weights.T, SEARCHED, problem.costs), problem, Precision(format), 0)
    assert error(levels, scales) < error(*before)


@pytest.mark.parametrize("device", DEVICES)
def test_each_sweep_lowers_the_output_error(device):
    weights, problem = layer(device, GptqParameters())
    errors = []
    for sweeps in range(3):
        integers, scales = solver.solve(weights, FORMAT.scales(weights.T), problem, WIDEST, sweeps)
        gap = FORMAT.dequantized(integers.T, scales).T - weights
        errors.append(float((gap * (problem.hessian @ gap)).sum()))
    assert errors[0] > errors[1] > errors[2]


@pytest.mark.parametrize("device", DEVICES)
def test_an_undamped_token_is_added_whole(device):
    inputs = torch.randn(401, 96, generator=torch.Generator().manual_seed(0)).to(device) * torch.linspace(2, 1, 96).to(
        device
    )
    hessian, token = inputs[1:].T @ inputs[1:], 30 * inputs[0]
    wanted = solver.factorize(hessian.clone(), 400, GptqParameters()).hessian + token.outer(token)
    problem = solver.factorize(hessian, 400, GptqParameters(), token)
    torch.testing.assert_close(problem.hessian, wanted)
    torch.testing.assert_close(wanted @ problem.inverse_times(inputs[1]), inputs[1], atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_the_last_block_still_cancels_a_sinks_huge_value(bench, tmp_path, monkeypatch):
    """One token's huge first channel wakes two neurons of the last block, which take it out again."""
    model, sink = tiny_model("llama"), len(SPECIAL_TOKENS) - 1
    table, mlp = model.model.embed_tokens.weight, model.model.layers[-1].mlp
    tokens = random_tokens(40, 24).index_fill(1, torch.tensor(0), sink)
    table[sink, 0] = 1000
    for layer in (mlp.gate_proj, mlp.up_proj):
        layer.weight[:2], layer.weight[:2, 0] = 0, 0.3
    mlp.down_proj.weight[0, :2] = 1
    mlp.down_proj.weight[0, :2] = -1000 / mlp(model.model.layers[-1].post_attention_layernorm(table[sink]))[0]
    model.save_pretrained(tmp_path)

    def errors():
        folder = bench.quantize(tmp_path, GptqParameters(gradients=False), tokens=tokens[:32], batch_size=8)
        quantized = auto_class("llama").from_pretrained(folder, dtype=torch.float32)
        found, expected = (each(tokens[32:]).logits for each in (quantized, model))
        sizes = (found - expected).norm(dim=-1)
        return float(sizes[:, 0].mean()), float(sizes[:, 1:].median())

    of_sink, of_others = errors()
    monkeypatch.setattr(hessians, "_HUGE", torch.inf)
    plain = errors()
    assert of_sink < 2 * of_others < plain[0]  # the last varies tenfold with the arithmetic
    assert of_others < 1.1 * plain[1]


def test_a_hessian_with_no_factor_is_damped_more_and_its_layers_named(bench, monkeypatch):
    monkeypatch.setattr(solver, "_CHANCE", 0)
    source = bench.saved("llama")
    folder = bench.quantize(source, GptqParameters(damping=1e-12), tokens=random_tokens(1, 8))
    (note,) = [note for note in bench.summary["notes"] if note["text"].startswith("Damped more")]
    assert "model.layers.0.mlp.down_proj" in note["layers"]
    assert bench.error(folder, source) < 1


def test_one_that_no_damping_mends_is_rounded_to_nearest_and_named(bench, monkeypatch):
    monkeypatch.setattr(solver, "cholesky", lambda matrix: None)
    source = bench.saved("llama")
    folder = bench.quantize(source, GptqParameters(channel_scaling=False, refit=False))
    (note,) = bench.summary["notes"]
    assert "singular however it is damped" in note["text"]
    assert len(note["layers"]) == 14
    assert bench.error(folder, source) == pytest.approx(bench.nearest_error(source))
