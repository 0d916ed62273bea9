"""compressed-tensors' own schemes, with transformers, that library and ml-dtypes as the readers."""

import json
import math
from functools import cache

import ml_dtypes
import numpy as np
import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from safetensors.torch import load_file, save_file

from np_cli.errors import SettingError
from np_cli.formats.presets import FLOAT_PRESETS, INTEGER_PRESETS, KV_CACHE_FORMATS
from np_cli.measure.loading import load_checkpoint
from np_cli.models.checkpoint.compressed import compressed_layers
from np_cli.models.checkpoint.loader import dequantized_model
from np_cli.quantize.llm import output_check
from np_cli.quantize.llm.algorithms import gptq
from np_cli.quantize.llm.blockwise import run_blockwise
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.precision import Choices, precision_of
from np_cli.quantize.llm.settings import (
    AutoRoundParameters,
    AwqParameters,
    GptqParameters,
    LlmSettings,
    NameRule,
    RtnParameters,
    SmoothQuantParameters,
)
from np_cli.quantize.llm.solver import factorize
from np_cli.targets.table import checkpoint_support
from tests.devices import DEVICES
from tests.tiny_language_models import random_tokens, save_tiny_model

PRESETS = {each.name: precision_of(Choices(each)) for each in (*FLOAT_PRESETS, *INTEGER_PRESETS)}
SAMPLES = [{"input_ids": batch} for batch in random_tokens(32, 24).split(8)]
UNSEEN = random_tokens(8, 32, seed=1)
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 1}
FP8 = KV_CACHE_FORMATS["FP8"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(family="llama", **options):
        return save_tiny_model(tmp_path_factory.mktemp(family), family, dtype=torch.bfloat16, **WIDE | options)

    return cache(save)


def quantized(source, folder, scheme, parameters=None, device="cpu", target="vllm", **more):
    settings = LlmSettings(parameters or RtnParameters(), PRESETS[scheme], target=checkpoint_support(target), **more)
    return quantize_checkpoint(source, folder, settings, SAMPLES if settings.needs_calibration else (), device=device)


@torch.no_grad()
def logits(folder):
    return load_checkpoint(folder)(UNSEEN).logits


def error(found, expected):
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def by_the_specifications(tensors, name):
    """A float layer's weight, decoded by ml-dtypes."""
    scale = tensors[f"{name}.weight_scale"]
    if f"{name}.weight" in tensors:
        levels = tensors[f"{name}.weight"].view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)
        steps = scale.float().reshape(len(scale), -1).numpy()
    else:
        codes = tensors[f"{name}.weight_packed"].numpy()
        levels = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1).view(ml_dtypes.float4_e2m1fn)
        kind = ml_dtypes.float8_e8m0fnu if scale.dtype is torch.uint8 else ml_dtypes.float8_e4m3fn
        steps = scale.view(torch.uint8).numpy().view(kind).astype(np.float32)
        steps /= float(tensors.get(f"{name}.weight_global_scale", 1))
    return levels.astype(np.float32) * np.kron(steps, np.ones(np.floor_divide(levels.shape, steps.shape)))


@pytest.mark.parametrize("scheme", PRESETS)
def test_a_checkpoint_is_what_the_library_means_by_that_name(saved, tmp_path, scheme):
    result = quantized(saved(), tmp_path, scheme)
    assert result.summary.proof.kind == "loaded"
    config = QuantizationConfig.model_validate(
        json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    )
    (own,), theirs = config.config_groups.values(), preset_name_to_scheme(scheme, ["Linear"])
    for part in ("weights", "input_activations"):
        found, expected = (
            getattr(each, part) and getattr(each, part).model_dump(exclude={"observer"}) for each in (own, theirs)
        )
        assert found == expected

    tensors, source = load_file(tmp_path / "model.safetensors"), load_file(saved() / "model.safetensors")
    layers = compressed_layers(tmp_path)
    assert len(layers) == 7
    for name, layer in layers.items():
        assert error(layer.read(), source[f"{name}.weight"].float()) < (0.13 if layer.format.bits == 4 else 0.04)
        if "FP" in scheme:
            assert np.array_equal(layer.read(), by_the_specifications(tensors, name))
    shared = [
        key
        for key in ("weight_global_scale", "input_global_scale", "input_scale")
        if any(key in each for each in tensors)
    ]
    for key in shared + ["weight_scale"] * (scheme == "FP8"):
        for fused in (("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up")):
            assert len({float(tensors[f"model.layers.0.{part}_proj.{key}"]) for part in fused}) == 1


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("llama", "NVFP4"), ("llama", "MXFP4"), ("llama", "FP8_BLOCK"), ("mixtral", "NVFP4"), ("mixtral", "FP8")],
)
def test_the_output_check_rounds_activations_and_the_cache_as_the_library_does(
    saved, tmp_path, family, scheme, monkeypatch
):
    runs = []
    monkeypatch.setattr(
        output_check, "run_blockwise", lambda *given: runs.append((given, run_blockwise(*given))) or runs[-1][1]
    )
    quantized(saved(family), tmp_path, scheme, kv_cache=FP8)
    (_, _, (batch,)), own = runs[-1]
    with torch.no_grad():
        theirs = load_checkpoint(tmp_path)(**batch).logits
        unrounded = dequantized_model(tmp_path)(**batch).logits
    assert error(torch.stack(own.logits), theirs) < 1e-4 < 0.01 < error(unrounded, theirs)


@pytest.mark.parametrize("scheme", ["NVFP4", "MXFP4", "FP8"])
def test_gptq_calibrates_on_the_inputs_that_the_library_gives_the_result(saved, tmp_path, scheme, monkeypatch):
    """The last layer's inputs have passed every other quantized layer, and its own rounding."""
    hessians, matmul_inputs, linear = [], [], torch.nn.functional.linear
    monkeypatch.setattr("np_cli.quantize.llm.hessians._emphasis", lambda *_: None)
    monkeypatch.setattr(LoadedLinear, "matmul_type", torch.float32)
    monkeypatch.setattr(gptq, "factorize", lambda *given: hessians.append(given[0].clone()) or factorize(*given))
    quantized(saved(), tmp_path, scheme, GptqParameters(gradients=False, refit=False))
    model = load_checkpoint(tmp_path)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *given: matmul_inputs.append(given[0]) or linear(*given))
    with torch.no_grad():
        model(torch.cat([each["input_ids"] for each in SAMPLES]))
    tokens = matmul_inputs[-2].flatten(0, 1)  # the head's are the last
    assert (tokens.T @ tokens).dist(hessians[-1]) < 1e-3 * hessians[-1].norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("parameters", "scheme", "most"),
    [
        *((GptqParameters(), scheme, 0.85) for scheme in ("NVFP4", "MXFP4A16", "W4A16_ASYM", "FP8", "FP8_BLOCK")),
        *((AwqParameters(grid_points=4), scheme, 1) for scheme in ("NVFP4A16", "MXFP4", "W4A16_ASYM")),
        *((AutoRoundParameters(iterations=12), scheme, 1) for scheme in ("NVFP4A16", "MXFP4A16", "W4A16_ASYM")),
        (SmoothQuantParameters(), "MXFP4", 1),
        (AutoRoundParameters(iterations=12), "FP8_BLOCK", 1),
        (AwqParameters(grid_points=2), "FP8", 1.1),  # an 8-bit float hardly cares how its channels are scaled
    ],
    ids=lambda each: type(each).__name__ if hasattr(each, "__dataclass_fields__") else None,
)
def test_each_algorithm_beats_rounding_to_nearest(saved, tmp_path, monkeypatch, parameters, scheme, most, device):
    monkeypatch.setattr(output_check, "WHOLE_MODEL_BYTES", 0)  # `logits` loads it
    quantized(saved(), tmp_path / "rtn", scheme)
    quantized(saved(), tmp_path / "own", scheme, parameters, device)
    expected = logits(saved())
    assert error(logits(tmp_path / "own"), expected) < most * error(logits(tmp_path / "rtn"), expected)


def test_the_caches_scales_cover_the_keys_and_values_that_transformers_caches(saved, tmp_path):
    quantized(saved("qwen3"), tmp_path, "FP8_DYNAMIC", kv_cache=FP8)
    with torch.no_grad():
        cache = dequantized_model(saved("qwen3"))(torch.cat([each["input_ids"] for each in SAMPLES])).past_key_values
    tensors = load_file(tmp_path / "model.safetensors")
    for name, cached in (("k_scale", cache.layers[0].keys), ("v_scale", cache.layers[0].values)):
        assert 448 * float(tensors[f"model.layers.0.self_attn.{name}"]) == pytest.approx(
            2 * float(cached.abs().max()), rel=0.1
        )


def test_a_mix_of_formats_loads(saved, tmp_path):
    rules = NameRule(".*self_attn", PRESETS["FP8_DYNAMIC"]), NameRule(".*down_proj", PRESETS["W4A16_ASYM"])
    assert quantized(saved(), tmp_path, "NVFP4", rules=rules).summary.proof.kind == "loaded"
    assert error(logits(tmp_path), logits(saved())) < 0.3


@pytest.mark.parametrize(
    ("family", "options", "scheme", "more", "message"),
    [
        ("llama", {"num_key_value_heads": 1}, "FP8_BLOCK", {}, "blocks of 128 must divide its outputs"),
        ("llama", {"hidden_size": 64}, "FP8_BLOCK", {}, "Groups of 128 do not divide the 64 inputs"),
        ("llama", {}, "NVFP4", {"rules": (NameRule(".*k_proj", PRESETS["NVFP4A16"]),)}, "joins them into one layer"),
        ("mixtral", {}, "NVFP4", {"target": "onnxruntime"}, "transformers cannot read routed experts in NVFP4"),
        ("gpt2", {}, "FP8", {"kv_cache": FP8}, "cannot calibrate the KV cache"),
    ],
)
def test_what_a_runtime_would_misread_is_refused(saved, tmp_path, family, options, scheme, more, message):
    with pytest.raises(SettingError, match=message):
        quantized(saved(family, **options), tmp_path, scheme, **more)


@pytest.mark.parametrize(
    "parameters", [GptqParameters(), AwqParameters(grid_points=2), AutoRoundParameters(iterations=2)], ids=str
)
def test_an_expert_that_no_token_chooses_is_calibrated(saved, tmp_path, parameters):
    source = saved("mixtral", num_local_experts=8, intermediate_size=128)
    few = [{"input_ids": torch.full((1, 8), token)} for token in (5, 6)]  # each goes to two experts
    settings = LlmSettings(parameters, PRESETS["NVFP4"], target=checkpoint_support("vllm"))
    notes = [note.text for note in quantize_checkpoint(source, tmp_path / "own", settings, few).summary.notes]
    assert not any("no calibration token" in text for text in notes)
    quantized(source, tmp_path / "rtn", "NVFP4")
    nearest = compressed_layers(tmp_path / "rtn")
    experts = {name: layer for name, layer in compressed_layers(tmp_path / "own").items() if "experts" in name}
    assert len(experts) == 24
    assert not any(layer.levels().equal(nearest[name].levels()) for name, layer in experts.items())


def test_a_source_in_fp8_gives_what_its_dequantized_twin_gives(saved, tmp_path):
    """In DeepSeek's dialect, with a layer that only vLLM loads."""
    tensors, twin = load_file(saved("mixtral") / "model.safetensors"), {}
    tensors["model.mtp.proj.weight"] = tensors["lm_head.weight"][:128].clone()
    for key in list(tensors):
        twin[key] = tensors[key]
        if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            blocks = [size // 128 for size in tensors[key].shape]
            tensors[f"{key}_scale_inv"] = scales = 2.0 ** -(8 + torch.arange(math.prod(blocks)).view(blocks))
            scales = scales.kron(torch.ones(128, 128)).bfloat16()
            tensors[key] = (tensors[key] / scales).to(torch.float8_e4m3fn)
            twin[key] = tensors[key].bfloat16() * scales
    config = json.loads((saved("mixtral") / "config.json").read_text())
    dialect = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    results = []
    for name, weights, more in (("fp8", tensors, {"quantization_config": dialect}), ("twin", twin, {})):
        (source := tmp_path / name).mkdir()
        save_file(weights, source / "model.safetensors", {"format": "pt"})
        (source / "config.json").write_text(json.dumps(config | more))
        quantized(source, tmp_path / f"{name}-out", "MXFP4A16", GptqParameters(), rules=(NameRule(".*o_proj", None),))
        results.append(
            [(tmp_path / f"{name}-out" / file).read_bytes() for file in ("config.json", "model.safetensors")]
        )
    assert results[0] == results[1]


@pytest.mark.parametrize("scheme", ["FP8", "FP8_BLOCK", "NVFP4", "W4A16_ASYM"])
def test_gpt2_takes_them_as_an_opt_model(saved, tmp_path, scheme):
    source = saved("gpt2", n_embd=128, n_layer=1, n_head=2)
    assert quantized(source, tmp_path, scheme).summary.proof.kind == "loaded"
    assert error(logits(tmp_path), logits(source)) < (0.15 if "FP8" in scheme else 0.4)
