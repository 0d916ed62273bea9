import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from np_cli.search.emulation.taps import with_scales
from np_cli.search.emulation.torch_engine import TorchEmulator, load_searched
from np_cli.search.export_formats import held_modes
from np_cli.search.kernels import ExportFormat
from np_cli.search.mix import Mix, write_mix
from np_cli.search.modes import Mode, Partition
from tests.devices import DEVICES
from tests.search.emulation.models import (
    NATIVE,
    TOKENS,
    distance,
    logits_as,
    observe,
    save_latent_model,
    uniform,
    varied,
)
from tests.search.helpers import export, nearest
from tests.tiny_language_models import save_tiny_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")

    def folder(family):
        if (root / family).exists():
            return root / family
        return save_latent_model(root / family) if family == "latent" else save_tiny_model(root / family, family)

    return folder


def start(folder, device="cpu"):
    weights = nearest(folder)
    return TorchEmulator(weights, device, False, taps_cache=True), weights.source.layout


@torch.no_grad()
def run(module, device="cpu"):
    return module(torch.tensor(TOKENS, device=device), use_cache=False).logits.float().cpu().numpy()


def to_fp8(values, scale):
    """By ml-dtypes, which shares no code with np's rounding."""
    scaled = (values.detach() / scale).clamp(-448, 448).numpy()
    return torch.from_numpy(scaled.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)) * scale


def by_row(values):
    return to_fp8(values, values.detach().abs().amax(-1, keepdim=True) / 448)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "mixtral", "qwen2_moe", "latent"])
def test_native_is_the_model_itself_before_and_after_any_mix(saved, family, device):
    emulator, layout = start(saved(family), device)
    native, largest = emulator.model.logits(TOKENS), observe(emulator)
    assert distance(native, run(transformers.AutoModelForCausalLM.from_pretrained(saved(family)))) < 1e-4
    assert distance(logits_as(emulator, varied(layout), layout, largest), native) > 1e-2
    assert distance(logits_as(emulator, uniform(layout, Mode.NATIVE, Mode.FP8), layout, largest), native) > 1e-4
    assert np.array_equal(logits_as(emulator, NATIVE, layout, largest), native)


def test_a_tied_head_that_the_files_hold_apart_is_read_as_transformers_reads_it(tmp_path):
    path = save_tiny_model(tmp_path, "llama") / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}, path, {"format": "pt"})
    expected = run(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert distance(start(tmp_path)[0].model.logits(TOKENS), expected) < 1e-4


def test_experts_are_rounded_before_and_between_their_products(saved, monkeypatch):
    emulator, layout = start(saved("mixtral"))
    found = logits_as(emulator, Mix({Partition.MLP: Mode.PTPC_FP8}), layout, {})
    plain = transformers.AutoModelForCausalLM.from_pretrained(saved("mixtral"), experts_implementation="eager")
    native, linear = run(plain), torch.nn.functional.linear

    def rounding(inputs, weight, bias=None):
        is_expert = weight._base is not None and weight._base.ndim == 3
        return linear(by_row(inputs), by_row(weight)) if is_expert else linear(inputs, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", rounding)
    assert distance(found, run(plain)) < distance(found, native) / 10


@pytest.mark.parametrize("device", DEVICES)
def test_experts_of_a_width_that_the_grouped_kernel_refuses(tmp_path, device):
    emulator, _ = start(save_tiny_model(tmp_path, "mixtral", intermediate_size=50), device)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert distance(emulator.model.logits(TOKENS), run(plain)) < 1e-4


def test_the_cache_is_rounded_as_it_is_stored(saved):
    emulator, layout = start(saved("llama"))
    mix = with_scales(Mix({Partition.KV_CACHE: Mode.FP8}), layout, observe(emulator))
    emulator.apply(mix)
    plain, seen = transformers.AutoModelForCausalLM.from_pretrained(saved("llama")), transformers.DynamicCache()

    class Rounding(transformers.DynamicCache):
        def update(self, keys, values, layer, *rest, **named):
            scales = mix.kv_scales[f"model.layers.{layer}.self_attn"]
            return super().update(to_fp8(keys, scales[0]), to_fp8(values, scales[1]), layer, *rest, **named)

    with torch.no_grad():
        native, expected = (plain(torch.tensor(TOKENS), past_key_values=each).logits for each in (seen, Rounding()))
    assert distance(run(emulator.module), expected.numpy()) < distance(native.numpy(), expected.numpy()) / 10
    stored = [seen.layers[1].keys.abs().max().item() / 448, seen.layers[1].values.abs().max().item() / 448]
    assert mix.kv_scales["model.layers.1.self_attn"] == pytest.approx(stored, rel=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", list(ExportFormat))
@pytest.mark.parametrize("family", ["qwen2_moe", "latent"])
def test_the_mix_and_its_export_compute_what_was_evaluated(saved, tmp_path, family, format, device):
    emulator, layout = start(saved(family), device)
    mix = with_scales(
        varied(layout, [mode for mode in held_modes(format) if mode is not Mode.FP8_BLOCK]), layout, observe(emulator)
    )
    emulator.apply(mix)
    write_mix(mix, tmp_path)
    export(saved(family), mix, tmp_path / "export", format)
    for folder in (tmp_path, tmp_path / "export"):
        assert np.array_equal(run(load_searched(saved(family), folder, device), device), run(emulator.module, device))


@pytest.mark.parametrize("mode", [Mode.FP8, Mode.PTPC_FP8])
def test_a_model_that_is_stored_as_fp8_is_that_when_native(saved, tmp_path, mode):
    emulator, layout = start(saved("qwen2_moe"))
    mix = with_scales(uniform(layout, mode), layout, observe(emulator))
    emulator.apply(mix)
    export(saved("qwen2_moe"), mix, tmp_path, ExportFormat.COMPRESSED_TENSORS)
    assert np.array_equal(run(start(tmp_path)[0].module), run(emulator.module))


@pytest.mark.parametrize("device", DEVICES)
def test_a_16_bit_model_is_near_its_float32_self(tmp_path, device):
    folder = save_tiny_model(tmp_path, "qwen2_moe", dtype=torch.bfloat16)
    (emulator, layout), (exact, _) = start(folder, device), start(folder)
    assert emulator.module.dtype == (torch.float32 if device == "cpu" else torch.bfloat16)
    mix, largest = uniform(layout, Mode.FP8), observe(exact)
    assert distance(logits_as(emulator, mix, layout, largest), logits_as(exact, mix, layout, largest)) < 0.3
