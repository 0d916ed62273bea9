import pytest
import torch
from safetensors.torch import load_file, save_file

from np_cli.models.checkpoint.loader import dequantized_model
from np_cli.models.checkpoint.reading import read_config
from np_cli.quantize.llm.settings import GptqParameters, SmoothQuantParameters
from tests.tiny_language_models import FAMILIES, random_tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_without_a_scheme_the_weights_change_and_the_function_does_not(bench, family):
    source = bench.saved(family)
    folder = bench.quantize(source, SmoothQuantParameters(alpha=0.7), scheme=None)
    before, after = (dequantized_model(each).state_dict() for each in (source, folder))
    assert sum(not before[name].equal(after[name]) for name in before) >= 10
    assert "quantization_config" not in read_config(folder)
    assert bench.error(folder, source) < 1e-5


@pytest.mark.parametrize(("family", "scheme"), [("llama", "W8-A8_dynamic"), ("gpt2", "W8-A8"), ("qwen2_moe", "W8-A8")])
def test_it_beats_rounding_to_nearest(bench, family, scheme):
    source = bench.saved(family, dtype=torch.bfloat16)
    nearest = bench.nearest_error(source, scheme)
    assert bench.error(bench.quantize(source, SmoothQuantParameters(), scheme), source) < 0.9 * nearest


def test_at_one_half_each_channel_has_the_same_reach_in_inputs_and_weights(bench):
    tokens = random_tokens(4, 64)
    model = dequantized_model(bench.quantize(bench.saved("llama"), SmoothQuantParameters(0.5), None, tokens))
    mlp, seen = model.model.layers[1].mlp, []
    mlp.down_proj.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    model(tokens)
    ratios = seen[0].abs().amax(dim=(0, 1)) / mlp.down_proj.weight.abs().amax(dim=0)
    assert ratios.max() / ratios.min() < 1.001


def test_silent_and_pruned_channels_stay_finite_in_float16(bench):
    source = bench.saved("qwen2", dtype=torch.float16, seed=7)
    weights = load_file(source / "model.safetensors")
    weights["model.layers.0.input_layernorm.weight"][:8] = 0
    weights["model.layers.0.mlp.down_proj.weight"][:, :8] = 0
    weights["model.layers.1.mlp.up_proj.weight"][:] = 0
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    for alpha in (0.0, 1.0, None):
        assert bench.error(bench.quantize(source, SmoothQuantParameters(alpha), scheme=None), source) < 0.01


def test_gptq_takes_its_output(bench):
    source = bench.saved("gemma", dtype=torch.bfloat16)
    smoothed = bench.quantize(source, SmoothQuantParameters(), scheme=None)
    nearest = bench.nearest_error(source, "W8-A8")
    assert bench.error(bench.quantize(smoothed, GptqParameters(), "W8-A8"), source) < nearest
