from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

from np_cli.formats.format import Format, Granularity
from np_cli.formats.integers import INT4
from np_cli.formats.precision import Precision
from np_cli.quantize.llm import solver
from np_cli.quantize.llm.coupling import OutputCurvature, solve_coupled
from np_cli.quantize.llm.gradients import GradientPass
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.plan import plan_layers
from np_cli.quantize.llm.settings import GptqParameters, LlmSettings
from np_cli.quantize.llm.source import Source
from tests.devices import DEVICES
from tests.tiny_language_models import random_tokens, save_tiny_model, tiny_model

FORMAT = Format(INT4, Granularity.GROUP, 32)
SETTINGS = LlmSettings(GptqParameters(), Precision(FORMAT))
SAMPLES = [{"input_ids": window} for window in random_tokens(2, 16).split(1)]
SIZES = {"vocab_size": 260, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
AWKWARD = {
    "gemma4_text": {"vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 32, "global_head_dim": 16}
    | {"num_kv_shared_layers": 0, "layer_types": ["sliding_attention", "full_attention"]},  # blocks take embeddings
    "bamba": {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
    | {"attn_layer_indices": [1]},  # blocks return pairs
}


@pytest.mark.parametrize("device", DEVICES)
def test_a_block_at_a_time_gives_the_whole_models_gradients(tmp_path, monkeypatch, device):
    folder, labels, found = save_tiny_model(tmp_path / "float"), [], []
    loss = torch.nn.functional.cross_entropy
    monkeypatch.setattr(
        torch.nn.functional, "cross_entropy", lambda *given, **named: labels.append(given[1]) or loss(*given, **named)
    )
    backward = GradientPass(Source(plan_layers(folder, SETTINGS), device), SAMPLES[:1], tmp_path, lambda *_: None)
    backward.through_head()

    def watch(linear, inputs, outputs):
        if linear.name == "model.layers.0.self_attn.k_proj":
            outputs.register_hook(found.append)

    assert list(backward.through_blocks(watch)) == ["model.layers.1", "model.layers.0"]
    model, expected = tiny_model(), []
    model.model.layers[0].self_attn.k_proj.register_full_backward_hook(lambda *given: expected.append(given[2][0]))
    loss(model(**SAMPLES[0]).logits[0], labels[0].cpu(), reduction="sum").backward()
    assert found[0].cpu().dist(expected[0]) < 0.05 * expected[0].norm()  # its matmuls may be in bfloat16


@pytest.mark.parametrize("device", DEVICES)
def test_outputs_that_the_loss_couples_make_up_for_each_other(device):
    generator = torch.Generator().manual_seed(0)
    inputs, weights, shared = (
        torch.randn(*size, generator=generator).to(device) for size in ((400, 64), (64, 96), (2, 48, 4))
    )
    curvature = shared @ shared.mT + 0.3 * torch.eye(48, device=device)
    problem = solver.factorize(inputs.T @ inputs, 400, GptqParameters())
    solve = partial(solver.solve, problem=problem, precision=Precision(FORMAT), sweeps=1)
    weights = torch.cat([weights[:, :8], weights], dim=1)  # after a layer with no curvature
    given = weights, FORMAT.scales(weights.T)

    def cost(levels, scales):
        errors = inputs @ (FORMAT.dequantized(levels.T, scales).T - weights)[:, 8:]
        return float((errors @ torch.block_diag(*curvature) * errors).sum())

    coupled, plain = solve_coupled(*given, FORMAT, solve, {8: OutputCurvature.of_neighbours(curvature)}), solve(*given)
    assert cost(*coupled) < 0.4 * cost(*plain)
    assert coupled[0][:, :8].equal(plain[0][:, :8])


def test_a_curvature_follows_its_outputs_when_they_are_reordered_and_scaled():
    generator = torch.Generator().manual_seed(0)
    blocks, errors, scales = (torch.rand(size, generator=generator) for size in ((2, 4, 4), (8,), (8,)))
    curvature, order = OutputCurvature.of_neighbours(blocks.clone()), torch.randperm(8, generator=generator)
    curvature.reorder_outputs(order)
    curvature.divide_outputs(scales, slice(0, 8))
    moved = (errors[order] / scales)[curvature.outputs]
    cost = torch.einsum("bi,bij,bj->", moved, curvature.blocks, moved)
    torch.testing.assert_close(cost, errors @ torch.block_diag(*blocks) @ errors)


@pytest.mark.parametrize("family", AWKWARD)
def test_they_pass_through_blocks_of_other_forms(tmp_path, family):
    config = transformers.AutoConfig.for_model(family, **SIZES | AWKWARD[family])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "float")
    quantize_checkpoint(tmp_path / "float", tmp_path / "output", SETTINGS, SAMPLES, resume=tmp_path / "resume")
    (first,) = (tmp_path / "resume").glob("*/curvatures/model.layers.0")
    assert load_file(first)


def test_a_model_with_no_backward_pass_is_rounded_without_and_says_so(tmp_path, monkeypatch):
    def refuse(*_):
        raise RuntimeError("a variable has been modified by an inplace operation")

    monkeypatch.setattr(torch.Tensor, "backward", refuse)
    result = quantize_checkpoint(save_tiny_model(tmp_path / "float"), tmp_path / "output", SETTINGS, SAMPLES)
    assert [len(note.layers) for note in result.summary.notes if "without gradients" in note.text] == [14]
