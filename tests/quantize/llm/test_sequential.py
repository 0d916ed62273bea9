"""Whole checkpoints through the walk, with transformers as the reader."""

import json
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from np_cli.errors import InputError, StepError
from np_cli.formats.schemes import Scheme
from np_cli.models.checkpoint.compressed import integer_layers
from np_cli.models.checkpoint.loader import dequantized_model
from np_cli.quantize.llm import activation_cache
from np_cli.quantize.llm.algorithms import gptq
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.precision import Choices, precision_of
from np_cli.quantize.llm.settings import ComponentPrecision, GptqParameters, LlmSettings, NameRule, RtnParameters
from np_cli.quantize.llm.writer import CheckpointWriter
from np_cli.summaries.stored import as_stored
from tests.devices import DEVICES
from tests.tiny_language_models import FAMILIES, auto_class, random_tokens, save_tiny_model

SAMPLES = [{"input_ids": window[None]} for window in random_tokens(4, 192)]
UNSEEN = random_tokens(16, 48, seed=1)


def precision(scheme):
    return precision_of(Choices(Scheme(scheme)))


RTN = LlmSettings(RtnParameters(), precision("W4-A16"))
GPTQ = LlmSettings(GptqParameters(), precision("W4-A16"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family, **options: save_tiny_model(tmp_path_factory.mktemp(family), family, **options))


def logits(folder, family="llama", **inputs):
    with torch.no_grad():
        return auto_class(family).from_pretrained(folder, dtype=torch.float32)(**inputs or {"input_ids": UNSEEN}).logits


def error(found, expected):
    """The typical token's: a router's changed choice makes a few far larger."""
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def tensors(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_gptq_beats_rounding_to_nearest_as_transformers_loads_them(saved, tmp_path, family, device):
    source = saved(family, dtype=torch.bfloat16)
    quantize_checkpoint(source, tmp_path / "rtn", RTN, device=device)
    result = quantize_checkpoint(source, tmp_path / "gptq", GPTQ, SAMPLES, device=device)
    expected = logits(source)
    assert error(logits(tmp_path / "gptq"), expected) < 0.9 * error(logits(tmp_path / "rtn"), expected) < 0.4
    floats = [row.name for row in result.summary.modules if row.precision == "float"]
    assert all(name.endswith(("lm_head", "gate")) for name in floats)
    assert result.summary.proof.kind == "loaded"
    assert (tmp_path / "gptq" / "chat_template.jinja").exists()
    json.dumps(as_stored(result.summary), allow_nan=False)


@pytest.mark.parametrize("family", [pytest.param("qwen2", marks=pytest.mark.slow), "gpt2", "mixtral"])
@pytest.mark.parametrize("scheme", list(Scheme))
def test_the_checkpoint_holds_the_whole_scheme(saved, tmp_path, family, scheme):
    source = saved(family)
    quantize_checkpoint(source, tmp_path, LlmSettings(RtnParameters(), precision(scheme)), SAMPLES)
    assert {layer.precision.scheme for layer in integer_layers(tmp_path).values()} == {scheme}
    found = logits(tmp_path)
    assert error(found, logits(source)) < (0.45 if scheme.bits == 4 else 0.2)
    rounds_activations = error(found, dequantized_model(tmp_path)(UNSEEN).logits) > 1e-4
    assert rounds_activations == ("A8" in scheme)


@pytest.mark.parametrize(
    ("family", "rules"),
    [
        ("qwen2", {"model.layers.0.*": "W8-A8_dynamic", ".*1.self_attn.k_proj": None, "model.lm_head": "W8-A16"}),
        ("gpt2", {"transformer.h.0.attn.*": "W8-A16", ".*1.attn.c_attn": None}),
        ("mixtral", {".*experts": None}),
        ("qwen2_moe", {".*self_attn": "W8-A8_dynamic", ".*shared": None}),
    ],
)
def test_a_mix_loads_as_it_was_asked_for(saved, tmp_path, family, rules):
    rules = tuple(NameRule(pattern, scheme and precision(scheme)) for pattern, scheme in rules.items())
    result = quantize_checkpoint(saved(family), tmp_path, LlmSettings(GptqParameters(), GPTQ.precision, rules), SAMPLES)
    asked = {row.precision.partition(",")[0] for row in result.summary.modules}
    assert asked == {"float", "W4-A16", *(rule.precision.scheme for rule in rules if rule.precision)}
    assert {layer.precision.scheme for layer in integer_layers(tmp_path).values()} == asked - {"float"}
    assert error(logits(tmp_path), logits(saved(family))) < 0.3


class Crash(Exception):
    pass


@pytest.mark.parametrize("device", DEVICES)
def test_a_resumed_walk_skips_finished_blocks_and_ends_the_same(saved, tmp_path, monkeypatch, device):
    source, visited, real = saved("llama", num_hidden_layers=3), [], gptq.quantize

    def crashing_once(block, parameters):
        visited.append(block.name[-1])
        real(block, parameters)
        if visited == ["0", "1", "2"]:
            raise Crash

    quantize_checkpoint(source, tmp_path / "whole", GPTQ, SAMPLES, device=device)
    monkeypatch.setattr(gptq, "quantize", crashing_once)
    monkeypatch.setattr(activation_cache, "KEPT_BYTES", 500_000)  # nor may the cap on kept activations change anything
    with pytest.raises(Crash):
        quantize_checkpoint(source, tmp_path / "resumed", GPTQ, SAMPLES, resume=tmp_path / "work", device=device)
    quantize_checkpoint(source, tmp_path / "resumed", GPTQ, SAMPLES, resume=tmp_path / "work", device=device)
    assert visited == ["0", "1", "2", "2"]
    torch.testing.assert_close(tensors(tmp_path / "resumed"), tensors(tmp_path / "whole"), atol=0, rtol=0)


def test_integers_are_not_quantized_again(saved, tmp_path):
    quantize_checkpoint(saved("llama"), tmp_path / "once", RTN)
    with pytest.raises(InputError, match="already quantized"):
        quantize_checkpoint(tmp_path / "once", tmp_path / "twice", RTN)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weight: None, "has no weights for"),
        (lambda weight: weight / 0, "not all finite"),
        (lambda weight: weight[1:], "config.json makes it"),
        (lambda weight: weight.to(torch.int8), "already quantized"),
    ],
)
def test_damaged_weights_are_named(tmp_path, damage, message):
    source, name = save_tiny_model(tmp_path / "source"), "model.layers.1.mlp.up_proj"
    weights = tensors(source)
    if (damaged := damage(weights.pop(f"{name}.weight"))) is not None:
        weights[f"{name}.weight"] = damaged
    save_file(weights, source / "model.safetensors")
    with pytest.raises(InputError, match=message) as caught:
        quantize_checkpoint(source, tmp_path / "output", RTN)
    assert name in str(caught.value)


def test_a_layer_that_is_written_wrongly_fails_the_check(saved, tmp_path, monkeypatch):
    real = CheckpointWriter.block_tensors

    def with_words_swapped(*args):
        return ((name, each.flip(1) if name.endswith("packed") else each) for name, each in real(*args))

    monkeypatch.setattr(CheckpointWriter, "block_tensors", with_words_swapped)
    with pytest.raises(StepError, match="does not read back"):
        quantize_checkpoint(saved("llama"), tmp_path / "broken", RTN)


@pytest.mark.parametrize("family", ["t5", pytest.param("whisper", marks=pytest.mark.slow)])
def test_an_override_on_one_component_changes_only_that_one(saved, tmp_path, family):
    source, generator = saved(family), torch.Generator().manual_seed(0)
    sounds = [{"input_features": torch.randn(1, 8, 48, generator=generator)} for _ in range(4)]
    samples = sounds if family == "whisper" else [{"input_ids": window[None]} for window in UNSEEN[:4]]
    quick = replace(GPTQ, parameters=GptqParameters(channel_scaling=False, sweeps=0))
    result = quantize_checkpoint(source, tmp_path / "plain", quick, samples)
    inputs = samples[0] | {"decoder_input_ids": UNSEEN[:1, :8]}
    assert error(logits(tmp_path / "plain", family, **inputs), logits(source, family, **inputs)) < 0.4
    component_of = {row.name: row.component for row in result.summary.modules}
    assert sum("decoder." in name and component == "encoder" for name, component in component_of.items()) == 4

    plain = integer_layers(tmp_path / "plain")
    for component in ("encoder", "decoder"):
        overrides = (ComponentPrecision(component, precision("W8-A16")),)
        settings = replace(quick, components=overrides)
        quantize_checkpoint(source, tmp_path / component, settings, samples)
        for name, layer in integer_layers(tmp_path / component).items():
            assert (layer.format.bits == 8) == (component_of[name] == component)
            assert torch.equal(layer.read(), plain[name].read()) == (component_of[name] != component)


@pytest.mark.parametrize("damaged", ["0/record.json", "0/model.safetensors", "1/streams/model.safetensors"])
def test_damaged_saved_blocks_are_done_again(saved, tmp_path, damaged):
    source, work = saved("llama", num_hidden_layers=3), tmp_path / "work"
    settings = LlmSettings(RtnParameters(), precision("W8-A8"))

    def stop_before_the_last(activity, done, total):
        if done == 2:
            raise Crash

    quantize_checkpoint(source, tmp_path / "whole", settings, SAMPLES[:1])
    with pytest.raises(Crash):
        quantize_checkpoint(source, tmp_path / "out", settings, SAMPLES[:1], resume=work, progress=stop_before_the_last)
    (path,) = work.glob(f"*/model.layers.{damaged}")
    path.write_bytes(path.read_bytes()[:-40] + b"\x7e" * 40)
    quantize_checkpoint(source, tmp_path / "out", settings, SAMPLES[:1], resume=work)
    torch.testing.assert_close(tensors(tmp_path / "out"), tensors(tmp_path / "whole"), atol=0, rtol=0)
