"""Tiny checkpoints of each kind that the export meets, and mixes for them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from np_cli.search.discovery import read_layout
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode, Partition
from tests.search.saved import as_saved
from tests.tiny_language_models import save_tiny_model, tiny_tokenizer

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
_SMALL = {"vocab_size": 260, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
CONFIGS = {
    "deepseek_v3": _SMALL
    | _ROUTED
    | {"intermediate_size": 128, "n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
    | {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
    | {"num_key_value_heads": 4, "topk_method": "noaux_tc"},
    "qwen3_5_moe_text": _SMALL
    | _ROUTED
    | {"num_experts": 4, "shared_expert_intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 32}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    | {"layer_types": ["linear_attention", "full_attention"]},
}
_GPT_OSS = {"intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}
_GPT_OSS |= {"head_dim": 32, "hidden_size": 128, "initializer_range": 0.08, "sliding_window": 512, "eos_token_id": 2}


def save(folder, family, **config):
    """In bfloat16. Qwen3.5's experts stay stacked in three dimensions, as in its published files."""
    if family == "gpt_oss":
        return _save_gpt_oss(folder)
    if family not in CONFIGS:
        return save_tiny_model(folder, family, dtype=torch.bfloat16, **config)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **CONFIGS[family]))
    model.bfloat16().save_pretrained(folder, save_original_format=family == "deepseek_v3")
    return folder


@torch.no_grad()
def _save_gpt_oss(folder):
    torch.manual_seed(0)
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**_SMALL | _GPT_OSS))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
    model.bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def store_as_mxfp4(folder):
    """As OpenAI's gpt-oss is stored. Gives the values that the files then stand for."""
    stored, values = {}, tensors(folder)
    for name, weight in values.items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stored[name] = weight
            continue
        blocks, scales = as_saved(weight.mT.contiguous(), Mode.MXFP4)
        stored |= {f"{name}_blocks": blocks.unflatten(-1, (-1, 16)), f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(stored[f"{name}_blocks"], scales)
    save_file(stored, folder / "model.safetensors")
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    _add_to_config(folder, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    return values


def _add_to_config(folder, settings):
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


def tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def store_as_block_fp8(folder):
    """As DeepSeek-V3 is stored. Gives the values that the files then stand for."""
    stored, values = {}, tensors(folder)
    for name, weight in values.items():
        if not name.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight")):
            stored[name] = weight
            continue
        blocks = weight.float().reshape(len(weight) // 128, 128, -1, 128)
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scale).to(torch.float8_e4m3fn)
        stored |= {name: codes.reshape(weight.shape), f"{name}_scale_inv": scale[:, 0, :, 0].contiguous()}
        values[name] = (codes.float() * scale).reshape(weight.shape)
    save_file(stored, folder / "model.safetensors")
    _add_to_config(folder, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]})
    return values


def mix_for(folder, everywhere=Mode.NATIVE, overrides=None, **modes):
    """With scales for whatever may need them, each different."""
    layout = read_layout(folder)
    chosen = dict.fromkeys(layout.partitions, everywhere) | {Partition(key): Mode(mode) for key, mode in modes.items()}
    products = [matrices for group in layout.groups for matrices in group.fused]
    inputs = {matrix.name: (number + 1) / 128 for number, matrices in enumerate(products) for matrix in matrices}
    cache = {each.name: ((each.layer + 1) / 4, (each.layer + 1) / 32) for each in layout.cached_attention}
    return Mix(chosen, overrides or {}, inputs, cache)
