import pytest
import torch

from np_cli.models.checkpoint.loader import dequantized_model
from np_cli.quantize.llm.algorithms import smoothquant
from np_cli.quantize.llm.neurons import order_for_groups
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.settings import LlmSettings, SmoothQuantParameters
from tests.devices import DEVICES
from tests.tiny_language_models import random_tokens, save_tiny_model

TOKENS = random_tokens(2, 24)
NEURONS = {
    "llama": ["gate_proj up_proj down_proj"],
    "gpt2": ["c_fc c_proj"],
    "phi3": ["gate_up_proj down_proj"],
    "mixtral": ["w1 w2"] * 4,
    "qwen2_moe": [*["gate_proj down_proj"] * 4, "gate_proj up_proj down_proj"],  # the last is its shared expert
    "phi": ["fc1 fc2"],  # which runs beside its attention
}


def peaks(weight, size):
    return float(weight.unflatten(1, (-1, size)).square().amax(dim=2).sum())


def shuffled(tmp_path, monkeypatch, family, tokens):
    """Reorders all neurons at random, which must keep the float model. Gives the last block's."""
    found, generator = [], torch.Generator().manual_seed(1)

    def shuffle(block, parameters):
        found[:] = ([*each.sources, each.reader] for each in block.neurons)
        block.reorder(block.neurons, lambda reader: torch.randperm(reader.weight.shape[1], generator=generator))

    monkeypatch.setattr(smoothquant, "quantize", shuffle)
    source, settings = save_tiny_model(tmp_path / "in", family), LlmSettings(SmoothQuantParameters(), None)
    quantize_checkpoint(source, tmp_path / "out", settings, [{"input_ids": tokens}])
    before, after = (dequantized_model(folder) for folder in (source, tmp_path / "out"))
    torch.testing.assert_close(after(TOKENS).logits, before(TOKENS).logits, atol=1e-4, rtol=0)
    assert all(map(torch.equal, before.parameters(), after.parameters())) != bool(found)
    return [" ".join(linear.name.rpartition(".")[2] for linear in linears) for linears in found]


@pytest.mark.parametrize("family", NEURONS)
def test_only_an_mlps_neurons_are_found_and_any_order_keeps_the_float_model(tmp_path, monkeypatch, family):
    assert sorted(shuffled(tmp_path, monkeypatch, family, TOKENS)) == NEURONS[family]


def test_one_token_cannot_tell_attention_from_an_mlp_so_nothing_is_reordered(tmp_path, monkeypatch):
    assert not shuffled(tmp_path, monkeypatch, "gpt2", TOKENS[:, :1])


@pytest.mark.parametrize("seed", range(3))
def test_columns_that_are_large_in_the_same_row_come_together(seed):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randperm(24, generator=generator) // 2
    weight = torch.rand(12, 24, generator=generator) + 5 * torch.eye(12)[:, rows]
    assert not rows[order_for_groups(weight, 2)].view(12, 2).diff().any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("groups", "size"), [(1, 32), (50, 32), (6, 128)])
def test_the_order_holds_each_column_once_and_lowers_the_groups_peaks(device, groups, size):
    weight = torch.randn(48, groups * size, generator=torch.Generator().manual_seed(0)).to(device)
    order = order_for_groups(weight, size)
    assert sorted(order.tolist()) == list(range(groups * size))
    assert peaks(weight[:, order], size) <= peaks(weight, size) * (0.92 if groups > 1 else 1)
