import argparse

import pytest
import torch
import transformers
from safetensors.torch import load_file

from np_cli.errors import InputError
from np_cli.models.source import ModelSource
from np_cli.models.view import model_view


@pytest.fixture
def model(tmp_path):
    config = transformers.OPTConfig(
        vocab_size=32, hidden_size=8, ffn_dim=8, word_embed_proj_dim=8, num_hidden_layers=1, num_attention_heads=2
    )
    config.architectures = ["OPTForCausalLM"]
    config.save_pretrained(tmp_path)
    return transformers.OPTForCausalLM(config).eval()


def assert_is_the_model(model, folder, **options):
    with model_view(ModelSource(str(folder)), **options) as view:
        assert "lm_head.weight" not in load_file(view / "model.safetensors")  # it is tied
        loaded, tokens = transformers.AutoModelForCausalLM.from_pretrained(view), torch.arange(8)[None]
        assert torch.equal(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "before torch 1.6"])
def test_a_pickle_of_tensors_is_read_without_trust(tmp_path, model, is_zip):
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    assert_is_the_model(model, tmp_path)


def test_a_pickle_of_other_objects_needs_trust_and_loads_with_it(tmp_path, model):
    torch.save({**model.state_dict(), "arguments": argparse.Namespace()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="--trust-code"):
        assert_is_the_model(model, tmp_path)
    assert_is_the_model(model, tmp_path, trust_code=True)


def test_a_damaged_pickle_does_not_ask_for_trust(tmp_path, model):
    (tmp_path / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="Cannot read the weights") as raised:
        assert_is_the_model(model, tmp_path)
    assert "trust" not in str(raised.value) and "weights_only" not in str(raised.value)
