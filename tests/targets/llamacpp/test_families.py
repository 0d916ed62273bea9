"""Each family's file, run in llama.cpp, against the same model in transformers."""

import numpy as np
import pytest
import torch
import transformers

from np_cli.errors import InputError
from np_cli.quantize.llm.plan import plan_layers
from np_cli.quantize.llm.settings import GptqParameters
from np_cli.targets.llamacpp.runtime import LlamaCppModel
from tests.targets.llamacpp.harness import convert, needs_llama_cpp, settings
from tests.tiny_language_models import random_tokens, save_tiny_model, tiny_model, tiny_tokenizer


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **more}}


SHORT = {"original_max_position_embeddings": 64}
GEMMA3 = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 16}
FACTORS = {"short_factor": [1 + at / 4 for at in range(6)], "long_factor": [9.0] * 6}
LOCAL = {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
CASES = {
    "llama": ("llama", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    "llama 3": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "linear rope": ("llama", rope("linear", factor=4.0)),
    "mistral": ("mistral", {"head_dim": 32}),
    "mixtral": ("mixtral", {}),
    "qwen2": ("qwen2", {}),
    "yarn": ("qwen2", rope("yarn", factor=8.0, **SHORT)),
    "qwen3": ("qwen3", {"attention_bias": False, "head_dim": 32}),
    "qwen2_moe": ("qwen2_moe", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "gemma2": ("gemma2", {}),
    "gemma3": (
        "gemma3_text",
        GEMMA3 | {"rope_parameters": LOCAL | {"full_attention": rope("linear", factor=8.0)["rope_parameters"]}},
    ),
    "phi3": ("phi3", {}),
    "longrope": ("phi3", rope("longrope", partial_rotary_factor=0.75, **FACTORS) | {"max_position_embeddings": 4096}),
    "gpt2": ("gpt2", {}),
}


def assert_logits_match(file, model):
    tokens = random_tokens(1, 48)
    with torch.no_grad():
        expected = model(input_ids=tokens).logits.numpy()
    errors = np.linalg.norm(LlamaCppModel(file).logits(tokens.numpy()) - expected, axis=-1)
    # llama.cpp's cache is in float16, and that may tip a token to another expert.
    assert np.quantile(errors / np.linalg.norm(expected, axis=-1), 0.9) < 0.01


@needs_llama_cpp
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_computes_what_transformers_does(tmp_path, case):
    family, config = CASES[case]
    file, _ = convert(save_tiny_model(tmp_path / "float", family, **config))
    assert_logits_match(file, tiny_model(family, **config))


@needs_llama_cpp
def test_a_model_that_sees_gives_its_language_model(tmp_path):
    text = tiny_model("gemma3_text", **GEMMA3).config
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    for each in (model, tiny_tokenizer()):
        each.save_pretrained(tmp_path / "float")
    assert_logits_match(convert(tmp_path / "float")[0], model)
    assert "reads no images" in convert(tmp_path / "float", "Q4_0", GptqParameters(), "q4")[1].warnings[-1]


@pytest.mark.parametrize("case", ["llama with biases", "qwen2_moe", "phi3", "gpt2"])
def test_gptq_lowers_the_error_of_the_file(tmp_path, case):
    """The step has read each tensor back, and has run the file in llama.cpp where that is installed."""
    family, config = CASES[case]
    source = save_tiny_model(tmp_path / "float", family, dtype=torch.bfloat16, **config)
    nearest, gptq = (convert(source, "Q4_0", each, str(at))[1] for at, each in enumerate((None, GptqParameters())))
    assert gptq.summary.proof.kld < 0.7 * nearest.summary.proof.kld


@pytest.mark.parametrize(
    ("family", "config", "named"),
    [
        ("opt", {}, "architecture `opt`"),
        ("llama", {"hidden_act": "gelu"}, "`hidden_act` were silu, not gelu"),
        ("qwen3", {}, "`attention_bias`"),
        ("qwen2_moe", {"norm_topk_prob": True}, "`norm_topk_prob`"),
        ("gemma2", {"query_pre_attn_scalar": 64}, "`query_pre_attn_scalar` were 16"),
        ("gemma3_text", {}, "fewer than 6 blocks"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "`layer_types`"),
        ("qwen2", rope("yarn", factor=8.0, beta_fast=8, **SHORT), "`beta_fast`"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name(tmp_path, family, config, named):
    with pytest.raises(InputError, match=named):
        plan_layers(save_tiny_model(tmp_path / "float", family, **config), settings("Q4_0"))


@needs_llama_cpp
def test_the_context_ends_where_an_ignored_sliding_window_would_begin(tmp_path):
    file, result = convert(save_tiny_model(tmp_path / "float", "mistral", sliding_window=64))
    assert LlamaCppModel(file).max_length == 64
    assert "sliding window" in result.warnings[-1]


@needs_llama_cpp
def test_generating_from_the_cache_gives_the_tokens_of_whole_runs(tmp_path):
    model = LlamaCppModel(convert(save_tiny_model(tmp_path / "float", max_position_embeddings=1024))[0])
    prompt = random_tokens(1, 600)[0].tolist()  # more than one batch
    generated = list(model.greedy(prompt, 5))
    assert model.logits(np.array([prompt + generated[:-1]]), 100)[0, -5:].argmax(axis=1).tolist() == generated
