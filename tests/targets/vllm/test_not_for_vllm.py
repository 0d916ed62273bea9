"""Under any target, vLLM either reads a checkpoint rightly or cannot start on it."""

import json

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from pydantic import ValidationError

from np_cli.formats.schemes import Scheme
from np_cli.measure.loading import load_checkpoint
from np_cli.models.checkpoint.fusions import fused_layers
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.precision import Choices, precision_of
from np_cli.quantize.llm.settings import LlmSettings, NameRule, RtnParameters
from np_cli.targets.vllm.target import FOR_TRANSFORMERS
from tests.tiny_language_models import random_tokens, save_tiny_model

TOKENS = random_tokens(2, 16)


def precision(scheme, **choices):
    return scheme and precision_of(Choices(Scheme(scheme), **choices))


def vllm_starts_on(folder):
    """Before it builds a layer, vLLM parses each group's `weights` with this class."""
    groups = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]
    try:
        return all(QuantizationArgs.model_validate(group["weights"]) for group in groups.values())
    except ValidationError:
        return False


@pytest.mark.parametrize(
    ("family", "step", "rules", "is_served"),
    [
        ("llama", precision("W4-A16"), {".*o_proj": "W8-A16", ".*(gate|up)_proj": None}, True),
        ("llama", precision("W4-A8_dynamic", signed_scales=False), {}, True),
        ("llama", precision("W4-A8_dynamic", signed_scales=True), {}, False),
        ("llama", precision("W4-A16"), {".*0.self_attn.v_proj": "W8-A16"}, False),
        ("llama", precision("W4-A16"), {".*up_proj": None}, False),
        ("mixtral", precision("W4-A16"), {}, True),
        ("mixtral", precision("W8-A8_dynamic"), {}, False),  # in words for transformers, where vLLM wants bytes
        ("mixtral", precision("W4-A16"), {".*experts": None}, False),  # stacked for transformers
    ],
)
@torch.no_grad()
def test_what_vllm_would_misread_stops_it_and_still_runs_in_transformers(tmp_path, family, step, rules, is_served):
    source, folder = save_tiny_model(tmp_path / "float", family), tmp_path / "integer"
    rules = tuple(NameRule(pattern, precision(scheme)) for pattern, scheme in rules.items())
    result = quantize_checkpoint(
        source, folder, LlmSettings(RtnParameters(), step, rules, target=FOR_TRANSFORMERS), [{"input_ids": TOKENS}]
    )
    assert vllm_starts_on(folder) == is_served
    assert any(line.startswith("Not for vLLM") for line in result.highlights) != is_served
    before, after = (load_checkpoint(each)(TOKENS).logits.log_softmax(-1) for each in (source, folder))
    kld = float((before.exp() * (before - after)).sum(-1).mean())
    assert kld == pytest.approx(result.summary.proof.kld, rel=0.1)


@pytest.mark.parametrize(
    ("leaves", "joined"),
    [
        ("q_proj k_proj v_proj g_proj o_proj", ["q_proj k_proj v_proj"]),
        ("q_proj k_proj v_proj g_proj b_proj o_proj", ["q_proj k_proj v_proj b_proj g_proj"]),
        ("k_proj v_proj", ["k_proj v_proj"]),
        ("c_fc_0 c_fc_1 c_proj", ["c_fc_0 c_fc_1"]),
        ("up_proj down_proj", []),
    ],
)
def test_the_layers_that_vllm_joins(leaves, joined):
    found = fused_layers([f"block.{leaf}" for leaf in leaves.split()])
    assert [" ".join(names).replace("block.", "") for names in found] == joined
