"""What is refused before any weight is read."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from np_cli.errors import InputError
from np_cli.formats.format import Granularity
from np_cli.formats.schemes import CalibrationMethod, RangeMethod
from np_cli.quantize.llm.settings import ActivationSpec, LlmSettings, Precision, RtnParameters, Rule, WeightSpec
from np_cli.quantize.llm.survey import survey
from tests.tiny_language_models import tiny_model

MINMAX = RangeMethod(CalibrationMethod.MINMAX)
W4, W8 = Precision(WeightSpec(4, 32, MINMAX)), Precision(WeightSpec(8, None, MINMAX))
BY_TOKEN = ActivationSpec(Granularity.TOKEN, dynamic=True)
STATIC = ActivationSpec(Granularity.TENSOR, dynamic=False)
CONFIGS = Path(__file__).parents[4] / "shared/data/configs"


def surveyed(folder, family, precision=W4, rules=(), *, for_vllm=False, gpus=1, **config):
    tiny_model(family, **config).config.save_pretrained(folder)
    return survey(folder, LlmSettings(RtnParameters(), precision, rules, for_vllm=for_vllm), gpus)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"rules": (Rule(".*0.self_attn.v_proj", W8),)}, "q_proj.*v_proj.*joins them"),
        ("llama", {"rules": (Rule(".*up_proj", None),)}, "gate_proj.*up_proj.*joins them"),
        ("llama", {"gpus": 4}, "each holds 16 of the inputs"),
        ("llama", {"precision": replace(W8, activation=replace(STATIC, dynamic=True))}, "for each token"),
        ("llama", {"precision": Precision(WeightSpec(8, 32, MINMAX), STATIC)}, "no kernel"),
        ("llama", {"precision": Precision(WeightSpec(4, 32, MINMAX, True), BY_TOKEN)}, "unsigned"),
        ("mixtral", {"precision": replace(W8, activation=STATIC)}, "cannot run routed experts"),
    ],
)
def test_a_mix_that_only_vllm_would_misread(tmp_path, family, options, message):
    if "gpus" not in options:  # several GPUs mean vLLM, whatever the target
        assert re.search(message, surveyed(tmp_path, family, **options).unservable)
    with pytest.raises(InputError, match=message):
        surveyed(tmp_path, family, for_vllm=True, **options)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"precision": Precision(WeightSpec(4, 128, MINMAX))}, "(?s)do not divide the 64.*group_size: 64"),
        ("llama", {"rules": (Rule("lm_head", W8),)}, "shares its weight"),
        ("llama", {"rules": (Rule(".*", None),)}, "No layer is left"),
        ("qwen2", {"rules": (Rule("lm_head", replace(W8, activation=STATIC)),)}, "outside the blocks"),
        ("mixtral", {"rules": (Rule(r".*experts\.2\.", W8),), "for_vllm": True}, "run as one layer"),
        ("mixtral", {"rules": (Rule(r"model\.layers\.0\.", W8),)}, "all integer experts in one format"),
        ("mixtral", {"rules": (Rule(r".*\.gate$", W8),)}, "routes tokens"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "saved as an OPT model"),
    ],
)
def test_what_cannot_be_stored_is_refused(tmp_path, family, options, message):
    with pytest.raises(InputError, match=message):
        surveyed(tmp_path, family, **options)


def test_vllm_takes_a_format_for_each_block_and_free_output_projections(tmp_path):
    rules = (Rule(r"model\.layers\.0\.", W8), Rule(".*o_proj", None))
    found = surveyed(tmp_path, "mixtral", rules=rules, for_vllm=True, gpus=2).assignment.precisions
    assert [found[f"model.layers.{block}.block_sparse_moe.experts.3.w2"] for block in (0, 1)] == [W8, W4]
    assert found["model.layers.0.mlp.gate"] is None


def test_a_vision_tower_stays_in_float(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    text = tiny_model("llama").config
    config = transformers.LlavaConfig(vision_config=transformers.CLIPVisionConfig(**vision), text_config=text)
    config.architectures = ["LlavaForConditionalGeneration"]
    config.save_pretrained(tmp_path)
    quantized = survey(tmp_path, LlmSettings(RtnParameters(), W4)).quantized
    assert len(quantized) == 14
    assert all("language_model" in name for name in quantized)


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the published models' configs in ../shared/data")
def test_nearly_all_of_a_real_mixture_of_experts_is_found():
    found = survey(CONFIGS / "Mixtral-8x7B-v0.1", LlmSettings(RtnParameters(), W4, for_vllm=True), 8)
    quantized = sum(layer.shape[0] * layer.shape[1] for layer, _ in found.quantized.values())
    assert 0.99 < quantized / 46.70e9 < 1


def test_only_the_layers_that_are_split_by_their_inputs_must_divide(tmp_path):
    rules = (Rule(".*(o_proj|down_proj)", Precision(WeightSpec(4, 16, MINMAX))),)
    assert surveyed(tmp_path, "llama", rules=rules, gpus=4).unservable is None
    with pytest.raises(InputError, match="o_proj"):
        surveyed(tmp_path, "llama", gpus=4)
