"""Tiny checkpoints, and mixes of them, for both engines' tests."""

import numpy as np
import torch
import transformers

from np_cli.models.language import Continuation
from np_cli.search.emulation.taps import with_scales
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode, Partition
from tests.search.helpers import SOURCES_MODES
from tests.tiny_language_models import VOCABULARY, random_tokens, tiny_tokenizer

TOKENS = random_tokens(2, 24).numpy()
NATIVE = Mix({})


def uniform(layout, mode, kv_cache=Mode.NATIVE):
    return Mix(dict.fromkeys(layout.partitions, mode) | {Partition.KV_CACHE: kv_cache})


def varied(layout, modes=SOURCES_MODES, kv_cache=Mode.FP8):
    """Each group takes the next mode."""
    overrides = {group.name: modes[(at + 1) % len(modes)] for at, group in enumerate(layout.groups)}
    return Mix({Partition.KV_CACHE: kv_cache}, overrides)


def observe(emulator, tokens=TOKENS):
    emulator.start_observing()
    emulator.model.likelihoods([Continuation([*row, row[-1]], 1) for row in tokens.tolist()])
    return emulator.stop_observing()


def logits_as(emulator, mix, layout, largest):
    emulator.apply(with_scales(mix, layout, largest))
    return emulator.model.logits(TOKENS)


def distance(first, second):
    return float(np.linalg.norm(first - second) / np.linalg.norm(second))


def save_latent_model(folder):
    """DeepSeek's architecture: latent attention, a dense layer, then routed and shared experts."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32}
    heads |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    config = transformers.DeepseekV3Config(
        vocab_size=VOCABULARY, first_k_dense_replace=1, initializer_range=0.1, **sizes, **heads, **experts
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
