"""vLLM's own config parsing and weight loaders read advanced_quantize's schemes. Only the kernels are replaced."""

from functools import cache

import pytest
import torch

from np_cli.formats.presets import KV_CACHE_FORMATS
from np_cli.models.checkpoint.compressed import compressed_layers
from np_cli.models.checkpoint.reading import stored_tensors
from np_cli.quantize.llm.settings import NameRule
from tests.quantize.llm.test_float_schemes import PRESETS, quantized
from tests.tiny_language_models import save_tiny_model

pytestmark = pytest.mark.vllm
pytest.importorskip("vllm")

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
SCHEMES = {"FP8": "W8A8Fp8", "NVFP4": "W4A4Fp4", "MXFP4": "W4A4Mxfp4", "W4A16": "WNA16"}
FUSED = {"self_attn.qkv_proj": "qkv", "self_attn.o_proj": "o"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: save_tiny_model(tmp_path_factory.mktemp(family), family, dtype=torch.bfloat16, **SIZES))


def dequantized(held, scheme):
    """By vLLM's own reference code, from the parameters that it loaded."""
    from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils, quant_utils
    from vllm.scalar_type import scalar_types

    scale = held["weight_scale"]
    if scheme.startswith("FP8"):
        scale = scale.unique()[:, None] if scheme == "FP8" else scale  # or it would round the shards again
        return quant_utils.scaled_dequantize(held["weight"], scale, (128, 128) if "BLOCK" in scheme else None)
    if scheme == "W4A16_ASYM":
        unpack = quant_utils.unpack_quantized_values_into_int32
        levels = unpack(held["weight_packed"], scalar_types.uint4, packed_dim=1)
        zero_points = unpack(held["weight_zero_point"], scalar_types.uint4, packed_dim=0)
        return (levels - zero_points.repeat_interleave(128, 1)) * scale.float().repeat_interleave(128, 1)
    levels = nvfp4_emulation_utils.break_fp4_bytes(held["weight_packed"], torch.float32)
    if scheme.startswith("MX"):
        return levels * scale.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)
    (inverse,) = held["weight_global_scale"].unique()
    return levels * scale.float().repeat_interleave(16, 1) / inverse


def parameters(layer, prefix="", expert=...):
    return {
        key.removeprefix(prefix): each.detach()[expert]
        for key, each in layer.named_parameters()
        if key.startswith(prefix)
    }


def check_attention(model, folder, scheme):
    layers = compressed_layers(folder)
    for name, parts in FUSED.items():
        layer, own = (
            model.model.layers[0].get_submodule(name),
            [layers[f"model.layers.0.self_attn.{each}_proj"] for each in parts],
        )
        assert type(layer.scheme).__name__.endswith(
            next(kind for start, kind in SCHEMES.items() if scheme.startswith(start))
        )
        held = parameters(layer)
        assert dequantized(held, scheme).equal(torch.cat([each.read() for each in own]))
        if PRESETS[scheme].is_static:
            found = held["input_scale"] if scheme == "FP8" else 1 / held["input_global_scale"]
            assert found.unique().equal(own[0].input_scale())


@pytest.mark.parametrize("scheme", [name for name in PRESETS if name not in ("W4A16", "W8A8")])
def test_it_holds_the_numbers_that_np_chose(load, saved, tmp_path, scheme):
    quantized(saved("llama"), tmp_path, scheme)
    check_attention(load(tmp_path), tmp_path, scheme)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16", "MXFP4"])
def test_so_do_its_experts_beside_another_scheme(load, saved, tmp_path, scheme):
    quantized(saved("mixtral"), tmp_path, scheme, rules=(NameRule(".*self_attn", PRESETS["NVFP4A16"]),))
    model, layers = load(tmp_path), compressed_layers(tmp_path)
    check_attention(model, tmp_path, "NVFP4A16")
    (experts,) = (each for each in model.modules() if any(key.startswith("w13_") for key in each._parameters))
    for expert in range(4):
        for prefix, parts in (("w13_", ("w1", "w3")), ("w2_", ("w2",))):
            own = [layers[f"model.layers.0.block_sparse_moe.experts.{expert}.{part}"].read() for part in parts]
            assert dequantized(parameters(experts, prefix, expert), scheme).equal(torch.cat(own))


def test_it_reads_the_caches_scales(load, saved, tmp_path):
    quantized(saved("llama"), tmp_path, "FP8_DYNAMIC", kv_cache=KV_CACHE_FORMATS["FP8"])
    attention, stored = load(tmp_path).model.layers[0].self_attn.attn, stored_tensors(tmp_path)
    assert attention.kv_cache_dtype == "fp8"
    for name in ("k_scale", "v_scale"):
        assert getattr(attention, name).equal(stored[f"model.layers.0.self_attn.{name}"].read().float())
