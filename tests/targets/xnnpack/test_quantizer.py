"""Preparing and rounding a program, run in PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn

pytest.importorskip("executorch")

from np_cli.quantize.graph.settings import Techniques
from tests.targets.xnnpack.programs import Model, normal, snr, subject


@pytest.mark.parametrize("token", [0, 2, -1])
def test_preparing_keeps_the_result_and_drops_unread_tokens(tmp_path, token):
    def compute(m, x):
        mixed = x.cumsum(1) + m.places.weight
        return m.norm(mixed + m.layer(mixed @ m.other.weight.T).relu())[:, token]

    torch.manual_seed(0)
    layers = {"places": nn.Embedding(5, 8), "other": nn.Linear(8, 8), "layer": nn.Linear(8, 8), "norm": nn.LayerNorm(8)}
    network = subject(tmp_path, Model(compute, **layers), normal(5, 8))
    quantizer = network.quantizer()
    assert network.snr(quantizer.source.session(quantizer.graph)) > 100
    products = [layer.key for layer in quantizer.layers if layer.weight]
    seen = quantizer.source.session(quantizer.graph, products).run({"x": network.unseen[:1]})
    assert [each.shape for each in seen.values()] == [(1, 1, 8)] * 2


def test_scores_survive_beside_boxes(tmp_path):
    torch.manual_seed(0)
    head = nn.Conv2d(8, 5, 1)
    head.weight.data[:4] *= 640
    network = subject(tmp_path, Model(lambda m, x: m.head(x), head=head), normal(8, 4, 4))
    expected = network.module(torch.from_numpy(network.unseen)).detach().numpy()
    assert snr(expected[:, 4], network.outputs(network.emulated())[:, 4]) > 25


@pytest.mark.parametrize("scheme", ["W8-A8", "W8-A8_dynamic"])
def test_smoothing_rescues_an_input_with_wide_channels(tmp_path, scheme):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(64, 16), normal(4, 64)
    layer.weight.data[:, :2] /= 100
    inputs[..., :2] *= 100
    network = subject(tmp_path, Model(lambda m, x: m.layer(x), layer=layer), inputs)
    plain = network.emulated(scheme, techniques=Techniques(smoothing=False))
    assert network.snr(network.emulated(scheme)) > network.snr(plain) + 10


def test_a_dead_channel_keeps_its_bias_and_a_mask_stays_in_float(tmp_path):
    torch.manual_seed(0)
    layer = nn.Linear(8, 8)
    layer.weight.data[0], layer.bias.data[0] = 0, 2
    mask = torch.tensor([0.0] * 6 + [-np.inf] * 2)
    network = subject(tmp_path, Model(lambda m, x: (m.layer(x) + mask).softmax(-1), layer=layer), normal(4, 8))
    assert network.snr(network.quantized()[1]) > 30


def test_ids_that_are_ranked_by_close_scores_may_change_places(tmp_path):
    torch.manual_seed(0)
    network = subject(tmp_path, Model(lambda m, x: m.layer(x).topk(400).indices, layer=nn.Linear(8, 512)), normal(8))
    result, session = network.quantized()
    expected = network.module(torch.from_numpy(network.unseen)).numpy()
    assert (network.outputs(session) == expected).mean() < 0.5
    assert session.ranked_outputs() == {"output"} and not result.ruined
