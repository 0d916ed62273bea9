"""What is refused before any weight is read."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from np_cli.errors import InputError
from np_cli.formats.format import Format, Granularity
from np_cli.formats.integers import INT4, INT8, int8_activations
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import Scheme
from np_cli.quantize.llm.estimate import estimate_costs
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.plan import plan_layers
from np_cli.quantize.llm.precision import Choices, precision_of
from np_cli.quantize.llm.settings import GptqParameters, LlmSettings, NameRule, RtnParameters
from np_cli.targets.vllm.target import CHECKPOINTS, FOR_TRANSFORMERS
from tests.tiny_language_models import save_tiny_model, tiny_model

W4, W8 = Precision(Format(INT4, Granularity.GROUP, 32)), Precision(Format(INT8, Granularity.CHANNEL))
BY_TOKEN = int8_activations(Granularity.TOKEN, is_static=False)
STATIC = replace(W8, activations=int8_activations(Granularity.TENSOR, is_static=True), is_static=True)
CONFIGS = Path(__file__).parents[4] / "shared/data/configs"


def planned(folder, family, precision=W4, rules=(), *, for_vllm=False, gpus=1, **config):
    tiny_model(family, **config).config.save_pretrained(folder)
    return plan_layers(
        folder,
        LlmSettings(RtnParameters(), precision, rules, target=CHECKPOINTS if for_vllm else FOR_TRANSFORMERS),
        gpus,
    )


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"rules": (NameRule(".*0.self_attn.v_proj", W8),)}, "q_proj.*v_proj.*joins them"),
        ("llama", {"rules": (NameRule(".*up_proj", None),)}, "gate_proj.*up_proj.*joins them"),
        ("llama", {"gpus": 4}, "each holds 16 of the inputs"),
        ("llama", {"precision": replace(W8, activations=STATIC.activations)}, "for each token"),
        ("llama", {"precision": replace(STATIC, weights=Format(INT8, Granularity.GROUP, 32))}, "no kernel"),
        ("llama", {"precision": Precision(replace(W4.weights, signed_scales=True), BY_TOKEN)}, "unsigned"),
        ("mixtral", {"precision": STATIC}, "cannot run routed experts"),
    ],
)
def test_a_mix_that_only_vllm_would_misread(tmp_path, family, options, message):
    if "gpus" not in options:  # several GPUs mean vLLM, whatever the target
        planned(tmp_path, family, **options)
    with pytest.raises(InputError, match=message):
        planned(tmp_path, family, for_vllm=True, **options)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (
            "llama",
            {"precision": Precision(Format(INT4, Granularity.GROUP, 128))},
            "(?s)do not divide the 64.*group_size: 64",
        ),
        ("llama", {"rules": (NameRule("lm_head", W8),)}, "shares its weight"),
        ("llama", {"rules": (NameRule(".*", None),)}, "No layer is left"),
        ("qwen2", {"rules": (NameRule("lm_head", STATIC),)}, "outside the blocks"),
        ("mixtral", {"rules": (NameRule(r".*experts\.2\.", W8),), "for_vllm": True}, "run as one layer"),
        ("mixtral", {"rules": (NameRule(r"model\.layers\.0\.", W8),)}, "all integer experts in one format"),
        ("mixtral", {"rules": (NameRule(r".*\.gate$", W8),)}, "routes tokens"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "saved as an OPT model"),
    ],
)
def test_what_cannot_be_stored_is_refused(tmp_path, family, options, message):
    with pytest.raises(InputError, match=message):
        planned(tmp_path, family, **options)


def test_vllm_takes_a_format_for_each_block_and_free_output_projections(tmp_path):
    rules = (NameRule(r"model\.layers\.0\.", W8), NameRule(".*o_proj", None))
    found = planned(tmp_path, "mixtral", rules=rules, for_vllm=True, gpus=2).assignment.precisions
    assert [found[f"model.layers.{block}.block_sparse_moe.experts.3.w2"] for block in (0, 1)] == [W8, W4]
    assert found["model.layers.0.mlp.gate"] is None


def test_a_vision_tower_stays_in_float(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    text = tiny_model("llama").config
    config = transformers.LlavaConfig(vision_config=transformers.CLIPVisionConfig(**vision), text_config=text)
    config.architectures = ["LlavaForConditionalGeneration"]
    config.save_pretrained(tmp_path)
    quantized = plan_layers(tmp_path, LlmSettings(RtnParameters(), W4)).quantized
    assert len(quantized) == 14
    assert all("language_model" in name for name in quantized)


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the published models' configs in ../shared/data")
def test_nearly_all_of_a_real_mixture_of_experts_is_found():
    found = plan_layers(CONFIGS / "Mixtral-8x7B-v0.1", LlmSettings(RtnParameters(), W4, target=CHECKPOINTS), 8)
    quantized = sum(layer.shape[0] * layer.shape[1] for layer, _ in found.quantized.values())
    assert 0.99 < quantized / 46.70e9 < 1


def test_only_the_layers_that_are_split_by_their_inputs_must_divide(tmp_path):
    rules = (NameRule(".*(o_proj|down_proj)", Precision(Format(INT4, Granularity.GROUP, 16))),)
    assert planned(tmp_path, "llama", rules=rules, gpus=4).quantized
    with pytest.raises(InputError, match="o_proj"):
        planned(tmp_path, "llama", gpus=4)


def test_the_estimate_has_the_results_size_and_grows_with_the_work(tmp_path):
    source = save_tiny_model(tmp_path / "float", dtype=torch.bfloat16)
    settings = LlmSettings(RtnParameters(), precision_of(Choices(Scheme.W4_A16)))
    plan = plan_layers(source, settings)
    nearest = estimate_costs(plan, settings, 32, 512, ["cpu"])
    assert nearest.result_bytes == pytest.approx(
        quantize_checkpoint(source, tmp_path / "out", settings).summary.size_bytes, rel=0.01
    )
    few, many = (
        estimate_costs(plan, replace(settings, parameters=GptqParameters()), count, 512, ["cpu"])
        for count in (32, 3200)
    )
    assert nearest.disk_bytes < few.disk_bytes < many.disk_bytes
    assert nearest.seconds < few.seconds < many.seconds
    assert few.memory_bytes == many.memory_bytes
