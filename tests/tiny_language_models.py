"""Tiny language models with random weights, saved as Hugging Face folders with a tokenizer and a chat template.

Norms and biases are random too, and a few channels are outliers, so that a wrong fold or a dropped bias shows.
"""

import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 260  # the 256 bytes, and these:
SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_CONFIGS = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "qwen2": _LLAMA,  # biases on q, k and v
    "qwen3": _LLAMA | {"head_dim": 16, "attention_bias": True},  # q and k norms
    "gemma": _LLAMA | {"head_dim": 16},  # norms of 1 + weight
    "gemma3_text": _LLAMA  # and norms after attention and the MLP, and a sliding window
    | {"head_dim": 16, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512},  # Conv1D, fused QKV, layer norms
    "phi3": _LLAMA | {"original_max_position_embeddings": 512},  # fused QKV and gate_up
    "mixtral": _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},  # other names in the files
    "qwen2_moe": _LLAMA | _EXPERTS | {"shared_expert_intermediate_size": 128},
    "mistral": _LLAMA | {"sliding_window": None},
    "qwen3_moe": _LLAMA | _EXPERTS | {"norm_topk_prob": True},
    "gemma2": _LLAMA  # with caps that bite
    | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 16}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "phi": _LLAMA,  # attention and the MLP read one norm
    "opt": {"hidden_size": 64, "ffn_dim": 128, "num_hidden_layers": 2, "num_attention_heads": 4},
    "t5": {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    "whisper": {
        "d_model": 64,
        "num_mel_bins": 8,
        "max_source_positions": 24,
        "max_target_positions": 32,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
        **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 128 for side in ("encoder", "decoder")},
    },
}
_AUTO_CLASSES = {"t5": "AutoModelForSeq2SeqLM", "whisper": "AutoModelForSpeechSeq2Seq"}
_RARER = ("phi", "mistral", "qwen3_moe", "gemma2", "opt")
FAMILIES = tuple(family for family in _CONFIGS if family not in (*_AUTO_CLASSES, *_RARER))
"""The decoder-only ones that differ most. The others can be saved too."""


def auto_class(family):
    return getattr(transformers, _AUTO_CLASSES.get(family, "AutoModelForCausalLM"))


def tiny_model(family="llama", *, seed=0, **config):
    """`config` overrides the family's settings, by their names in config.json."""
    settings = transformers.AutoConfig.for_model(family, **_TOKENS | _CONFIGS[family] | config)
    model = auto_class(family).from_config(settings).eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * (0.03 if family == "t5" and name.endswith(".q.weight") else 0.08))
            elif name.endswith("bias"):
                parameter.copy_(noise * 0.05)
            else:
                parameter.add_(noise * 0.1)
                parameter[3::29] += 3
    return model


def tiny_tokenizer():
    """A token is a byte, so it reads any text."""
    symbols = [*SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    bytewise = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, chat_template=CHAT_TEMPLATE, **SPECIAL_TOKENS
    )


def save_tiny_model(folder, family="llama", *, dtype=torch.float32, seed=0, shard_size="1GB", **config):
    transformers.logging.disable_progress_bar()
    tiny_model(family, seed=seed, **config).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def tiny_text(words=2000, seed=0):
    """Lines of about a dozen words, at about five tokens a word."""
    choices = "the a small large model weight runs holds reads every layer token quickly, of and 7 42 text."
    chosen = random.Random(seed).choices(choices.split(), k=words)
    return "".join(" ".join(chosen[start : start + 12]) + "\n" for start in range(0, words, 12))


def random_tokens(windows=8, length=32, seed=0):
    return torch.randint(
        len(SPECIAL_TOKENS), VOCABULARY, (windows, length), generator=torch.Generator().manual_seed(seed)
    )
