"""PEFT makes each adapter, and its unmerged model gives the right outputs."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from np_cli.data.descriptions import Task
from np_cli.errors import InputError
from np_cli.models.source import ModelSource, guess_task
from np_cli.models.view import model_view
from tests.tiny_language_models import random_tokens, save_tiny_model
from tests.tiny_models import write_bert, write_resnet

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
CAUSAL = transformers.AutoModelForCausalLM
ATTENTION = ["q_proj", "v_proj"]


def fine_tune(model, folder, **settings):
    torch.manual_seed(0)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=12, **settings)).eval()
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(folder)
    return tuned


def assert_merges_to(tuned, folder, auto, inputs, **options):
    with model_view(ModelSource(str(folder)), **options) as view, torch.no_grad():
        assert not list(view.glob("adapter*"))  # or transformers would apply it again
        merged, report = auto.from_pretrained(view, output_loading_info=True)
        assert not report["missing_keys"]
        expected = tuned(inputs).logits
        torch.testing.assert_close(merged(inputs).logits, expected, atol=2e-4, rtol=1e-3)
        with tuned.disable_adapter():
            assert not torch.allclose(tuned(inputs).logits, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("llama", {}, {"target_modules": "all-linear"}),
        ("llama", {}, {"target_modules": ATTENTION, "use_rslora": True, "rank_pattern": {"v_proj": 2}}),
        ("llama", {}, {"target_modules": ATTENTION, "alpha_pattern": {r"layers\.0\..*q_proj": 40, "v_proj": 1}}),
        ("llama", {}, {"target_modules": [*ATTENTION, "embed_tokens"], "use_dora": True}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ATTENTION, "modules_to_save": ["lm_head"]}),
        (
            "llama",
            {"tie_word_embeddings": True},
            {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        ),
        ("llama", {"attention_bias": True}, {"target_modules": ATTENTION, "bias": "all", "lora_bias": True}),
        ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    ],
)
def test_an_adapter_beside_its_base_gives_pefts_outputs(tmp_path, family, config, settings):
    save_tiny_model(tmp_path, family, shard_size="100KB", **config)
    tuned = fine_tune(CAUSAL.from_pretrained(tmp_path), tmp_path, **settings)
    assert_merges_to(tuned, tmp_path, CAUSAL, random_tokens(2, 8))


def test_an_adapters_folder_names_its_base_and_may_add_tokens(tmp_path):
    save_tiny_model(tmp_path / "base")
    model = CAUSAL.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
    tuned = fine_tune(model, tmp_path / "adapter", target_modules=ATTENTION)
    assert guess_task(ModelSource(str(tmp_path / "adapter"))) is Task.TEXT_GENERATION
    assert_merges_to(tuned, tmp_path / "adapter", CAUSAL, random_tokens(2, 8))


def test_an_adapter_brings_its_own_classifier_to_a_base_saved_without_a_prefix(tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    write_bert(tmp_path, head="Model")
    tuned = fine_tune(auto.from_pretrained(tmp_path, num_labels=5), tmp_path, task_type="SEQ_CLS")
    assert guess_task(ModelSource(str(tmp_path))) is Task.TEXT_CLASSIFICATION
    assert_merges_to(tuned, tmp_path, auto, torch.tensor([[2, 5, 6, 3]]))


def test_convolutions(tmp_path):
    auto = transformers.AutoModelForImageClassification
    write_resnet(tmp_path)
    tuned = fine_tune(auto.from_pretrained(tmp_path), tmp_path, target_modules=["convolution"], use_dora=True)
    assert_merges_to(tuned, tmp_path, auto, torch.randn(2, 3, 32, 32))


@pytest.fixture
def adapted(tmp_path):
    save_tiny_model(tmp_path)
    return tmp_path, fine_tune(CAUSAL.from_pretrained(tmp_path), tmp_path, target_modules=ATTENTION)


def test_a_pickled_adapter_of_tensors_needs_no_trust(adapted):
    folder, tuned = adapted
    torch.save(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    assert_merges_to(tuned, folder, CAUSAL, random_tokens(2, 8))


@pytest.mark.parametrize(
    ("key", "value"), [("peft_type", "IA3"), ("init_lora_weights", "pissa"), ("alora_invocation_tokens", [7])]
)
def test_what_cannot_be_merged_is_refused_by_name(adapted, key, value):
    path = adapted[0] / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    with pytest.raises(InputError, match=f"{path}: np cannot merge an adapter with `{key}"):
        assert_merges_to(adapted[1], adapted[0], CAUSAL, None)


def test_no_tensor_of_an_adapter_is_passed_over(adapted):
    path = adapted[0] / "adapter_model.safetensors"
    save_file({name.replace("layers.0", "layers.9"): each.clone() for name, each in load_file(path).items()}, path)
    with pytest.raises(InputError, match=r"changes model\.layers\.9\.self_attn\.q_proj\.weight"):
        assert_merges_to(adapted[1], adapted[0], CAUSAL, None)
