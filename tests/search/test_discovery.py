import json
from pathlib import Path

import pytest
import transformers

from np_cli.errors import InputError
from np_cli.formats.floats import FP8_BLOCKS
from np_cli.search.discovery import read_layout
from np_cli.search.mix import MIX_FILE, Mix, read_mix, write_mix
from np_cli.search.modes import Partition
from tests.targets.vllm.export.checkpoints import CONFIGS

SHARED = Path(__file__).parents[3] / "shared" / "data" / "configs"


def layout(folder, family, **config):
    transformers.AutoConfig.for_model(family, **CONFIGS.get(family, {"num_hidden_layers": 2}) | config).save_pretrained(
        folder
    )
    return read_layout(folder)


def groups(found, layer):
    return {
        group.name.split(f".{layer}.")[1]: (group.partition, len(group.matrices))
        for group in found.groups
        if group.layer == layer
    }


@pytest.mark.skipif(not SHARED.is_dir(), reason="the big models' configs are not beside the repository")
@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Llama-3.1-70B", 70.55),
        ("Mixtral-8x7B-v0.1", 46.70),
        ("Qwen3-235B-A22B", 235.09),
        ("Qwen3.5-397B-A17B", 396.35),
        ("DeepSeek-V3", 671.03),
    ],
)
def test_published_parameter_counts(name, billions):
    found = read_layout(SHARED / name)
    assert round(found.parameters / 1e9, 2) == billions and not found.unknown
    assert sum(group.parameters for group in found.groups) > 0.97 * found.parameters


def test_latent_attention_and_experts_in_a_model_stored_as_block_fp8(tmp_path):
    stored = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["o_proj"]}
    found = layout(tmp_path, "deepseek_v3", quantization_config=stored)
    assert groups(found, 1) == {
        "self_attn.fused_qkv_a_proj": ("self_attn", 2),
        "self_attn.q_b_proj": ("self_attn", 1),
        "self_attn.kv_b_proj": ("self_attn", 1),
        "self_attn.o_proj": ("self_attn", 1),
        "mlp.experts": ("mlp", 2),
        "mlp.shared_experts.gate_up_proj": ("shared_expert", 2),
        "mlp.shared_experts.down_proj": ("shared_expert", 1),
    }
    assert [matrix.name for matrix in found.native] == ["model.layers.1.mlp.gate", "lm_head"]
    assert [each.latent_size for each in found.attention] == [48, 48]
    for group in found.groups:
        assert (group.stored and group.stored.weights) == (None if group.name.endswith("o_proj") else FP8_BLOCKS)


def test_linear_attention_keeps_its_gates_native(tmp_path):
    found = layout(tmp_path, "qwen3_5_moe_text")
    assert groups(found, 0).items() > {"linear_attn.in_proj_qkvz": ("linear_attn", 2)}.items()
    native = {matrix.name.rpartition(".")[2] for matrix in found.native}
    assert native == {"in_proj_a", "in_proj_b", "gate", "shared_expert_gate", "lm_head"}
    assert [each.kind for each in found.attention] == ["linear", "grouped"]


@pytest.mark.parametrize(
    ("family", "config", "kv_heads", "windows"),
    [
        ("mistral", {}, 8, [4096, 4096]),
        ("qwen2", {"sliding_window": 99}, 32, [None, None]),
        ("gemma2", {}, 4, [4096, None]),
        ("gpt_oss", {}, 8, [128, None]),
        ("llama4_text", {}, 8, [8192, 8192]),
        ("phi3", {"num_key_value_heads": 4}, 4, [None, None]),
        ("falcon", {}, 1, [None, None]),
        ("gpt2", {}, 12, [None, None]),
        ("opt", {}, 12, [None, None]),
    ],
)
def test_other_families(tmp_path, family, config, kv_heads, windows):
    found = layout(tmp_path, family, **config)
    assert [(each.kv_heads, each.window) for each in found.attention] == [(kv_heads, window) for window in windows]
    assert not found.unknown and {Partition.SELF_ATTN, Partition.MLP} <= set(found.partitions)
    for group in found.groups:
        assert all(
            found.hidden_size == (each.outputs if each.split == "inputs" else each.inputs) for each in group.matrices
        )


def test_a_state_space_layer_is_not_taken_for_an_mlp_because_the_models_name_says_moe(tmp_path):
    found = layout(tmp_path, "granitemoehybrid")
    assert groups(found, 0)["mamba.in_proj"] == ("linear_attn", 1) and "Mamba" in found.unknown


def test_a_model_quantized_to_integers_is_refused(tmp_path):
    with pytest.raises(InputError, match="quantized already"):
        layout(tmp_path, "llama", quantization_config={"quant_method": "gptq", "bits": 4})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version `3`"),
        ({"modes": {"mlp": "int3"}}, "int3"),
        ({"input_scales": {"x": -1}}, "cannot be -1"),
        ({"overrides": {"model.layers.9.mlp.down_proj": "mxfp4"}}, "does not have"),
        ({"modes": {"linear_attn": "mxfp4"}}, "does not have"),
        ({"modes": {"kv_cache": "fp8"}}, "no calibrated scale"),
    ],
)
def test_a_mix_from_a_newer_np_or_for_another_model_is_refused(tmp_path, change, message):
    found = layout(tmp_path, "llama")
    write_mix(Mix({}), tmp_path)
    (tmp_path / MIX_FILE).write_text(json.dumps(json.loads((tmp_path / MIX_FILE).read_text()) | change))
    with pytest.raises(InputError, match=message):
        read_mix(tmp_path).check(found)
