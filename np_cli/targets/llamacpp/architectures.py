"""The architectures that np writes for llama.cpp, and their settings as a GGUF file's metadata.

llama.cpp fixes much that config.json may set. A model that differs there would load and compute something else.
"""

from typing import Any

import torch
from gguf import MODEL_ARCH, GGUFWriter, Keys, RopeScalingType
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from np_cli.errors import InputError

ANOTHER_TARGET = "Choose another `target` in project.yaml."
_ARCHITECTURES = {
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "mixtral": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "qwen2_moe": MODEL_ARCH.QWEN2MOE,
    "qwen3_moe": MODEL_ARCH.QWEN3MOE,
    "gemma2": MODEL_ARCH.GEMMA2,
    "gemma3": MODEL_ARCH.GEMMA3,
    "gemma3_text": MODEL_ARCH.GEMMA3,
    "phi3": MODEL_ARCH.PHI3,
    "gpt2": MODEL_ARCH.GPT2,
}
# For each Gemma: one block in so many sees the whole context, and the depth that llama.cpp knows as the 27B model.
_GEMMAS = {MODEL_ARCH.GEMMA2: (2, 46), MODEL_ARCH.GEMMA3: (6, 62)}
_NO_CAP = 1e4  # llama.cpp always caps Gemma 2's logits
_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


def architecture_of(config: PreTrainedConfig) -> MODEL_ARCH:
    if config.model_type not in _ARCHITECTURES:
        problem = f"np writes no GGUF file for the architecture `{config.model_type}`."
        raise InputError(problem, f"It writes {', '.join(_ARCHITECTURES)}. {ANOTHER_TARGET}")
    return _ARCHITECTURES[config.model_type]


def check_settings(whole: PreTrainedConfig) -> None:
    config, architecture = whole.get_text_config(), architecture_of(whole)
    found = config.to_dict() | _rope(config) | {"head_dim": _head_size(config)}
    if architecture in _GEMMAS and config.num_hidden_layers < (period := _GEMMAS[architecture][0]):
        raise InputError(
            f"llama.cpp cannot run a `{whole.model_type}` model of fewer than {period} blocks.", ANOTHER_TARGET
        )
    for key, allowed in _fixed(config, architecture).items():
        if found.get(key) is not None and found[key] not in allowed:
            problem = (
                f"llama.cpp computes a `{whole.model_type}` model as if `{key}` were {allowed[0]}, not {found[key]}."
            )
            raise InputError(problem, ANOTHER_TARGET)


def _fixed(config: PreTrainedConfig, architecture: MODEL_ARCH) -> dict[str, tuple[object, ...]]:
    """The values that llama.cpp takes for granted."""
    width = config.hidden_size // config.num_attention_heads
    fixed: dict[str, tuple[object, ...]] = {
        "hidden_act": ("silu", "swish"),
        "rope_type": ("default", "dynamic", "linear", "yarn"),  # dynamic scaling starts past the model's context
        "partial_rotary_factor": (1,),
    }
    if _rope(config).get("rope_type") == "yarn":
        fixed |= {key: (value,) for key, value in _YARN_DEFAULTS.items()}
    if architecture in (MODEL_ARCH.QWEN2, MODEL_ARCH.QWEN2MOE, MODEL_ARCH.PHI3):
        fixed["head_dim"] = (width,)
    if architecture in (MODEL_ARCH.QWEN3, MODEL_ARCH.QWEN3MOE, *_GEMMAS):
        fixed["attention_bias"] = (False,)
    if architecture in (MODEL_ARCH.QWEN2MOE, MODEL_ARCH.QWEN3MOE):
        is_third = architecture is MODEL_ARCH.QWEN3MOE
        fixed |= {"norm_topk_prob": (is_third,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)}
    if architecture in _GEMMAS:
        period, largest = _GEMMAS[architecture]
        kinds = [f"{'sliding' if (at + 1) % period else 'full'}_attention" for at in range(config.num_hidden_layers)]
        scalar = width if config.num_hidden_layers == largest else _head_size(config)
        del fixed["hidden_act"]  # which Gemma's config holds, and its code never reads
        fixed |= {"hidden_activation": _TANH_GELUS, "layer_types": (kinds,), "query_pre_attn_scalar": (scalar,)}
        fixed["use_bidirectional_attention"] = (False,)
    match architecture:
        case MODEL_ARCH.LLAMA:
            fixed["rope_type"] += ("llama3",)
        case MODEL_ARCH.PHI3:
            fixed["rope_type"] += ("longrope",)
            del fixed["partial_rotary_factor"]
        case MODEL_ARCH.GEMMA2:
            fixed["tie_word_embeddings"] = (True,)
        case MODEL_ARCH.GEMMA3:
            fixed["attn_logit_softcapping"] = (None,)
        case MODEL_ARCH.QWEN2MOE:
            fixed["tie_word_embeddings"] = (False,)
        case MODEL_ARCH.GPT2:
            fixed |= {"activation_function": _TANH_GELUS, "scale_attn_weights": (True,)}
            fixed |= dict.fromkeys(("scale_attn_by_inverse_layer_idx", "add_cross_attention"), (False,))
    return fixed


def ignored_window(whole: PreTrainedConfig) -> int | None:
    """A sliding window that llama.cpp does not apply. Up to its length it makes no difference."""
    config = whole.get_text_config()
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    slides = window and architecture_of(whole) not in _GEMMAS and (not kinds or "sliding_attention" in kinds)
    return window if slides and window < config.max_position_embeddings else None


def add_settings(file: GGUFWriter, whole: PreTrainedConfig) -> None:
    config, architecture = whole.get_text_config(), architecture_of(whole)
    file.add_block_count(config.num_hidden_layers)
    file.add_context_length(ignored_window(whole) or config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_head_count(config.num_attention_heads)
    if architecture is MODEL_ARCH.GPT2:
        file.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        file.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    file.add_vocab_size(config.vocab_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_key_length(_head_size(config))
    file.add_value_length(_head_size(config))
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_rope(file, config)
    if experts := getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None):
        file.add_expert_count(experts)
        file.add_expert_used_count(config.num_experts_per_tok)
    if architecture in (MODEL_ARCH.QWEN2MOE, MODEL_ARCH.QWEN3MOE):
        file.add_expert_feed_forward_length(config.moe_intermediate_size)
    if architecture is MODEL_ARCH.QWEN2MOE:
        file.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    if architecture in _GEMMAS:
        file.add_sliding_window(config.sliding_window)
        if config.final_logit_softcapping or architecture is MODEL_ARCH.GEMMA2:
            file.add_final_logit_softcapping(config.final_logit_softcapping or _NO_CAP)
    if architecture is MODEL_ARCH.GEMMA2:
        file.add_attn_logit_softcapping(config.attn_logit_softcapping or _NO_CAP)
    if architecture is MODEL_ARCH.GEMMA3:
        theta = config.rope_parameters["sliding_attention"]["rope_theta"]
        file.add_float32(Keys.Rope.FREQ_BASE_SWA.format(arch=file.arch), theta)


def _add_rope(file: GGUFWriter, config: PreTrainedConfig) -> None:
    rope = _rope(config)
    file.add_rope_freq_base(rope["rope_theta"])
    file.add_rope_dimension_count(int(_head_size(config) * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] in ("linear", "yarn"):
        file.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
        file.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        file.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "longrope":
        file.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["longrope"](config)[1])


def rope_tensors(whole: PreTrainedConfig) -> dict[str, torch.Tensor]:
    """What each rotary frequency is divided by, where they are not all scaled alike."""
    config = whole.get_text_config()
    rope = _rope(config)
    if rope.get("rope_type") == "longrope":
        return {
            f"rope_factors_{each}.weight": torch.tensor(rope[f"{each}_factor"]).float() for each in ("long", "short")
        }
    if rope.get("rope_type") != "llama3":
        return {}
    plain = rope["rope_theta"] ** -(torch.arange(0, _head_size(config), 2) / _head_size(config))
    return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]}


def _rope(config: PreTrainedConfig) -> dict[str, Any]:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention", rope)


def _head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
