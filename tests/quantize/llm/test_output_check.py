"""The step's check of its own output, with transformers' whole model as the oracle."""

import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from np_cli.errors import StepError
from np_cli.formats.schemes import Scheme
from np_cli.measure.loading import load_checkpoint
from np_cli.models.checkpoint import loader
from np_cli.quantize.llm import output_check
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.precision import Choices, precision_of
from np_cli.quantize.llm.settings import LlmSettings, NameRule, RtnParameters
from np_cli.quantize.llm.writer import CheckpointWriter
from np_cli.targets.vllm.target import CHECKPOINTS, FOR_TRANSFORMERS
from tests.tiny_language_models import auto_class, random_tokens, save_tiny_model

TOKENS = random_tokens(4, 24)
SAMPLES = [{"input_ids": pair} for pair in TOKENS.split(2)]


def rtn(scheme, for_vllm=False):
    target = CHECKPOINTS if for_vllm else FOR_TRANSFORMERS
    precision = precision_of(Choices(Scheme(scheme)), signed_scales=target.signed_scales)
    return LlmSettings(RtnParameters(), precision, target=target)


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def too_large_to_load(monkeypatch):
    monkeypatch.setattr(output_check, "WHOLE_MODEL_BYTES", 0)
    monkeypatch.setattr(loader, "_LARGE_TABLE", 0)
    monkeypatch.setattr(loader, "_HEAD_ROWS", 100)


@pytest.mark.parametrize(
    ("family", "scheme", "for_vllm"),
    [
        ("llama", "W4-A16", False),
        ("gpt2", "W8-A8", False),
        ("qwen2", "W8-A8_dynamic", False),
        ("mixtral", "W8-A8_dynamic", True),  # which transformers cannot read by itself
        ("mixtral", "W8-A8_dynamic", False),
    ],
)
@torch.no_grad()
def test_a_block_at_a_time_gives_the_whole_models_figures(tmp_path, too_large_to_load, family, scheme, for_vllm):
    source = save_tiny_model(tmp_path / "float", family, dtype=torch.bfloat16)
    found = quantize_checkpoint(source, tmp_path / "integer", rtn(scheme, for_vllm), SAMPLES).summary.proof
    before, after = (load_checkpoint(each)(TOKENS).logits.log_softmax(-1) for each in (source, tmp_path / "integer"))
    assert (found.kind, found.tokens) == ("blockwise", TOKENS.numel())
    # A value that lands on the other side of a rounding boundary moves the figure a little.
    tolerance = 1e-3 if scheme.endswith("A16") else 0.05
    assert found.kld == pytest.approx(float((before.exp() * (before - after)).sum(-1).mean()), rel=tolerance)
    agreement = float((before.argmax(-1) == after.argmax(-1)).float().mean())
    assert found.agreement == pytest.approx(agreement, abs=tolerance)


@torch.no_grad()
def test_an_encoder_decoder_model_runs_a_block_at_a_time_too(tmp_path):
    source = save_tiny_model(tmp_path / "float", "t5")
    result = quantize_checkpoint(source, tmp_path / "integer", rtn("W4-A16"))
    tokens = torch.randint(260, (1, 16), generator=torch.Generator().manual_seed(0))
    models = (auto_class("t5").from_pretrained(each) for each in (source, tmp_path / "integer"))
    before, after = (model(tokens, decoder_input_ids=tokens).logits.log_softmax(-1) for model in models)
    expected = float((before.exp() * (before - after)).sum(-1).mean())
    assert result.summary.proof.kld == pytest.approx(expected, rel=1e-3)


def test_the_check_never_holds_two_blocks(tmp_path, too_large_to_load, monkeypatch):
    source, held, place = save_tiny_model(tmp_path / "float", num_hidden_layers=3), set(), loader.place

    def counting(model, name, tensor):
        place(model, name, tensor)
        held.add(sum(not block.mlp.up_proj.weight.is_meta for block in model.model.layers))

    monkeypatch.setattr(loader, "place", counting)
    quantize_checkpoint(source, tmp_path / "integer", rtn("W4-A16"), SAMPLES)
    assert held == {0, 1}


def with_an_outlier_channel(tensors):
    """The float model is the same, but one input of one layer dwarfs the rest."""
    tensors["model.layers.1.mlp.up_proj.weight"][5] *= 1e5
    tensors["model.layers.1.mlp.down_proj.weight"][:, 5] /= 1e5
    tensors["model.layers.1.mlp.down_proj.weight"] *= 10
    tensors["lm_head.weight"] *= 4


def test_ruin_names_the_layer_that_does_it_and_a_rule_that_mends_it(tmp_path, too_large_to_load):
    source, settings = save_tiny_model(tmp_path / "float", "qwen2"), rtn("W8-A8_dynamic")
    edit_tensors(source, with_an_outlier_channel)
    result = quantize_checkpoint(source, tmp_path / "ruined", settings, SAMPLES)
    (sentence,) = result.ruined
    assert f"KLD {result.summary.proof.kld:.3g}" in sentence and not result.warnings
    assert "`model.layers.1.mlp.down_proj`: rounding its inputs" in sentence
    assert result.highlights[-1].endswith("(ruined).")

    rule = NameRule(re.search("`'(.*)': null`", sentence)[1], None)
    mended = quantize_checkpoint(source, tmp_path / "mended", replace(settings, rules=(rule,)), SAMPLES)
    assert not mended.ruined and mended.summary.proof.kld < 0.1

    on_random_tokens = quantize_checkpoint(source, tmp_path / "random", settings)
    assert not on_random_tokens.ruined and "may be ruined" in on_random_tokens.warnings[0]


def test_ruin_that_no_layers_error_shows_names_the_block(tmp_path, too_large_to_load):
    def with_an_outlier_weight(tensors):  # it takes each group's whole range, and meets only zeros
        tensors["model.layers.2.mlp.up_proj.weight"][::32] = 0
        tensors["model.layers.2.mlp.down_proj.weight"][:, ::32] = 1000
        tensors["model.layers.2.mlp.down_proj.weight"] *= 10
        tensors["lm_head.weight"] *= 4

    source = save_tiny_model(tmp_path / "float", "qwen2", num_hidden_layers=4)
    edit_tensors(source, with_an_outlier_weight)
    (sentence,) = quantize_checkpoint(source, tmp_path / "ruined", rtn("W8-A16"), SAMPLES).ruined
    assert "The likely cause is `model.layers.2`" in sentence


EXTRA = {
    "mtp.fc.weight": torch.arange(64 * 128).reshape(64, 128).bfloat16(),
    "mtp.norm.weight": torch.ones(64),
    "mtp.layers.0.mlp.experts.gate_up_proj": torch.ones(2, 8, 64),
    "model.layers.2.self_attn.q_proj.weight": torch.eye(64),
    "model.layers.2.eh_proj.weight": torch.eye(64),
    "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
}


def is_ignored(name, folder):
    ignore = json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]
    return any(re.match(each[3:], name) for each in ignore if each.startswith("re:"))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_tensors_that_transformers_does_not_load_are_kept_in_float(tmp_path, family):
    source, folder = save_tiny_model(tmp_path / "float", family), tmp_path / "integer"
    edit_tensors(source, lambda tensors: tensors.update(EXTRA))
    result = quantize_checkpoint(source, folder, rtn("W4-A16", for_vllm=True))
    written = load_file(folder / "model.safetensors")
    torch.testing.assert_close({key: written[key] for key in EXTRA}, EXTRA, rtol=0, atol=0)
    assert result.summary.unused_tensors == sorted(EXTRA)
    asked_by_vllm = ["mtp.fc", "mtp.layers.0.mlp.experts.0.gate_proj", "model.layers.2.mtp_block.self_attn.k_proj"]
    assert all(is_ignored(name, folder) for name in asked_by_vllm)
    assert not any(is_ignored(key.removesuffix(".weight_scale"), folder) for key in written if "weight_scale" in key)


def test_gpt2s_causal_masks_are_the_only_tensors_left_out(tmp_path):
    source = save_tiny_model(tmp_path / "float", "gpt2")
    extra = {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8).tril(), "score.weight": torch.ones(2, 64)}
    edit_tensors(source, lambda tensors: tensors.update(extra))
    quantize_checkpoint(source, tmp_path / "integer", rtn("W4-A16"))
    assert extra.keys() & load_file(tmp_path / "integer/model.safetensors").keys() == {"score.weight"}


def test_the_check_finds_a_dropped_tensor(tmp_path, monkeypatch):
    source, write = save_tiny_model(tmp_path / "float"), CheckpointWriter.write
    edit_tensors(source, lambda tensors: tensors.update(EXTRA))

    def dropping(output, folder, entries):
        size = write(output, folder, entries)
        edit_tensors(folder, lambda tensors: tensors.pop("mtp.norm.weight"))
        return size

    monkeypatch.setattr(CheckpointWriter, "write", dropping)
    with pytest.raises(StepError, match=r"mtp\.norm\.weight is missing"):
        quantize_checkpoint(source, tmp_path / "integer", rtn("W4-A16"))
