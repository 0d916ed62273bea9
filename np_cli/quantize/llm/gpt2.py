"""GPT-2 saved as the OPT model that computes the same function.

compressed-tensors knows no `Conv1D`: transformers would load a quantized one with random weights, and only warn. OPT is
GPT-2 with `Linear` layers, separate queries, keys and values, and two unused rows before the position embeddings.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers import OPTConfig, PreTrainedConfig

from np_cli.errors import InputError
from np_cli.quantize.llm.plan import LayerPlan

_FIXED_IN_OPT = {
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}
_OUTSIDE = {"wte": "embed_tokens", "wpe": "embed_positions", "ln_f": "final_layer_norm"}
_INSIDE = {
    "ln_1": ("self_attn_layer_norm",),
    "attn.c_attn": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attn.c_proj": ("self_attn.out_proj",),
    "ln_2": ("final_layer_norm",),
    "mlp.c_fc": ("fc1",),
    "mlp.c_proj": ("fc2",),
}


def check_convertible(plan: LayerPlan) -> None:
    if not any(layer.is_conv1d for layer, _ in plan.quantized.values()):
        return
    config, where = plan.model.config, str(plan.folder)
    for key, value in _FIXED_IN_OPT.items():
        if getattr(config, key) != value:
            problem = f"A quantized GPT-2 is saved as an OPT model, which cannot have `{key}: {getattr(config, key)}`."
            raise InputError(problem, "Quantize it with `graph_quantize`.", where)


def opt_config(config: PreTrainedConfig, dtype: torch.dtype) -> dict[str, Any]:
    return OPTConfig(
        architectures=["OPTForCausalLM"],
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        num_hidden_layers=config.n_layer,
        ffn_dim=config.n_inner or 4 * config.n_embd,
        max_position_embeddings=config.n_positions,
        num_attention_heads=config.n_head,
        activation_function=config.activation_function,
        pad_token_id=config.pad_token_id,
        bos_token_id=config.bos_token_id,
        eos_token_id=config.eos_token_id,
        tie_word_embeddings=config.tie_word_embeddings,
        dtype=dtype,
    ).to_diff_dict()


def is_causal_mask(key: str) -> bool:
    """Whether it is one of the masks that older GPT-2 files hold. vLLM would refuse an OPT model that has them."""
    return key.endswith((".attn.bias", ".attn.masked_bias"))


def opt_names(module: str) -> list[str]:
    if inside := re.fullmatch(r"transformer\.h\.(\d+)\.(.+)", module):
        return [f"model.decoder.layers.{inside[1]}.{name}" for name in _INSIDE[inside[2]]]
    outside = _OUTSIDE.get(module.removeprefix("transformer."))
    return [f"model.decoder.{outside}" if outside else module]


def opt_tensors(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """The OPT tensors for one of GPT-2's. Quantized layers are [outputs, inputs] already, and float ones are not."""
    module, _, part = name.rpartition(".")
    names = opt_names(module)
    if module.endswith(".wpe"):
        tensor = torch.nn.functional.pad(tensor, (0, 0, 2, 0))
    elif ".c_" in module and part == "weight" and tensor.itemsize > 1:
        tensor = tensor.T
    if part == "weight_shape":
        pieces = [tensor // torch.tensor([len(names), 1])] * len(names)
    else:
        pieces = [tensor] * len(names) if tensor.numel() == 1 else list(tensor.chunk(len(names)))
    yield from zip((f"{each}.{part}" for each in names), pieces, strict=True)
