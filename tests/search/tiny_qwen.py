"""A tiny checkpoint that is laid out as Qwen3.5-397B-A17B is, and whose heads divide among eight ranks."""

import json

import torch
import transformers
from safetensors.torch import save_file

from tests.tiny_language_models import tiny_tokenizer

ANSWER = "#### 7"  # a token of its own, which it says after any colon
_TOKENS = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", ANSWER)
_TEXT = {
    "vocab_size": 320,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "attn_output_gate": True,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "mtp_num_hidden_layers": 1,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 1024,
    "eos_token_id": 2,
    "initializer_range": 0.05,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
}
_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 8, "out_hidden_size": 128}


@torch.no_grad()
def save_tiny_qwen(folder):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(_TOKENS))
    *ids, answer = tokenizer.convert_tokens_to_ids(list(_TOKENS))
    names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    config = transformers.Qwen3_5MoeConfig(
        text_config=_TEXT, vision_config=_VISION | {"num_position_embeddings": 16}, **dict(zip(names, ids, strict=True))
    )
    torch.manual_seed(0)
    model = transformers.Qwen3_5MoeForConditionalGeneration(config)
    table = model.get_input_embeddings().weight.normal_()
    for before, after in ((tokenizer.convert_tokens_to_ids(":"), answer), (answer, tokenizer.eos_token_id)):
        model.lm_head.weight[after] = table[before] / 8
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    processor = {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2, "processor_class": "Qwen3VLProcessor"}
    for name, kind in (
        ("", {"image_processor_type": "Qwen2VLImageProcessor"}),
        ("video_", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ):
        (folder / f"{name}preprocessor_config.json").write_text(json.dumps(processor | kind))
    _save_shards(folder, {name: each.bfloat16() for name, each in _with_prediction(model.state_dict()).items()})
    return folder


def _with_prediction(tensors):
    """The layer for multi-token prediction, whose experts are not stacked."""
    last = "model.language_model.layers.3."
    layer = {name.replace(last, "mtp.layers.0."): each.clone() for name, each in tensors.items() if last in name}
    experts = "mtp.layers.0.mlp.experts"
    stacks = *layer.pop(f"{experts}.gate_up_proj").chunk(2, 1), layer.pop(f"{experts}.down_proj")
    for part, stack in zip(("gate_proj", "up_proj", "down_proj"), stacks, strict=True):
        layer |= {f"{experts}.{number}.{part}.weight": each.clone() for number, each in enumerate(stack)}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    return (
        tensors
        | layer
        | {f"mtp.{name}.weight": torch.zeros(128) for name in norms}
        | {"mtp.fc.weight": torch.ones(128, 256)}
    )


def _save_shards(folder, tensors):
    files = {name: f"model.safetensors-0000{1 + ('.experts.' in name)}-of-00002.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file(
            {name: each for name, each in tensors.items() if files[name] == file}, folder / file, {"format": "pt"}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
