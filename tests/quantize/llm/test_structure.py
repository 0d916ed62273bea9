"""What the walk finds by running a block, against what each architecture is known to be."""

import pytest
import torch

from np_cli.models.checkpoint.loader import dequantized_model
from np_cli.models.checkpoint.reading import read_config
from np_cli.quantize.llm.algorithms import smoothquant
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.settings import LlmSettings, SmoothQuantParameters
from tests.tiny_language_models import random_tokens, save_tiny_model

TOKENS = random_tokens(2, 24)
ATTENTION = {"input_layernorm": "q_proj k_proj v_proj", "v_proj": "o_proj"}
LLAMA = ATTENTION | {"post_attention_layernorm": "gate_proj up_proj", "up_proj": "down_proj"}
FOLDS = {
    "llama": LLAMA,
    "qwen3": LLAMA,
    "gemma": LLAMA,
    "gemma3_text": ATTENTION | {"pre_feedforward_layernorm": "gate_proj up_proj", "up_proj": "down_proj"},
    "gpt2": {"ln_1": "c_attn", "c_attn": "c_proj", "ln_2": "c_fc"},  # nothing passes through its GELU
    "phi3": {
        "input_layernorm": "qkv_proj",
        "qkv_proj": "o_proj",
        "post_attention_layernorm": "gate_up_proj",
        "gate_up_proj": "down_proj",
    },
    "mixtral": ATTENTION | {"post_attention_layernorm": "gate w1 w1 w1 w1", "w1": "w2"},
}


def scaled_at_random(source, destination, monkeypatch):
    """Folds arbitrary scales everywhere. Gives the last block's folds, and the layers that add to its residual."""
    found = {}

    def scale_all(block, parameters):
        generator = torch.Generator().manual_seed(0)
        for fold in block.folds:
            block.scale(fold, torch.randn(fold.size, generator=generator).exp())
        leaves = {linear: linear.name.rpartition(".")[2] for linear in block.linears}
        found["folds"] = {
            fold.source.rpartition(".")[2]: " ".join(leaves[each] for each in fold.readers) for fold in block.folds
        }
        found["writers"] = [leaves[linear] for linear in block.observe_float(0).residuals]

    monkeypatch.setattr(smoothquant, "quantize", scale_all)
    result = quantize_checkpoint(
        source, destination, LlmSettings(SmoothQuantParameters(), None), [{"input_ids": TOKENS}]
    )
    assert "quantization_config" not in read_config(destination)
    before, after = (dequantized_model(folder) for folder in (source, destination))
    torch.testing.assert_close(after(TOKENS).logits, before(TOKENS).logits, atol=2e-3, rtol=0)
    assert any(not torch.equal(*pair) for pair in zip(before.parameters(), after.parameters(), strict=True))
    return found["folds"], found["writers"], result


@pytest.mark.parametrize("family", FOLDS)
def test_every_possible_fold_is_found_and_keeps_the_float_model(tmp_path, monkeypatch, family):
    folds, writers, result = scaled_at_random(save_tiny_model(tmp_path / "in", family), tmp_path / "out", monkeypatch)
    assert folds == FOLDS[family]
    odd = {"gemma3_text": [], "gpt2": ["c_proj", "c_proj"], "mixtral": ["o_proj"]}
    assert writers == odd.get(family, ["o_proj", "down_proj"])
    skipped = [name for note in result.summary.notes for name in note.layers]
    assert skipped == ([f"transformer.h.{block}.mlp.c_proj" for block in (0, 1)] if family == "gpt2" else [])


def test_a_norm_that_also_feeds_the_residual_stream_takes_no_fold(tmp_path, monkeypatch):
    source = save_tiny_model(tmp_path / "in", "opt", do_layer_norm_before=False)
    folds, _, _ = scaled_at_random(source, tmp_path / "out", monkeypatch)
    assert folds == {"v_proj": "out_proj", "fc1": "fc2"}  # a positive scale passes through ReLU
