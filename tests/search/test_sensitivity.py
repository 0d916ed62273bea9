import numpy as np
import pytest

from np_cli.measure.perplexity import divergence
from np_cli.progress import silent
from np_cli.search.emulation.taps import with_scales
from np_cli.search.emulation.torch_engine import TorchEmulator, open_weights
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode
from np_cli.search.sensitivity import measure_sensitivity
from tests.devices import DEVICES
from tests.search.emulation.models import observe
from tests.search.helpers import nearest
from tests.tiny_language_models import random_tokens, save_tiny_model

WINDOWS = random_tokens(16, 32).numpy()


def measure(loader, weights, windows):
    choices = dict.fromkeys(weights.source.layout.groups, (Mode.FP8, Mode.MXFP4))
    return measure_sensitivity(loader, weights, choices, windows, silent)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "config"), [("llama", {}), ("mixtral", {"num_experts_per_tok": 4})])
def test_one_pass_predicts_the_divergence_of_trying_each_group_alone(tmp_path, family, config, device):
    """Every expert is chosen, since no gradient foresees a change of routing."""
    weights = nearest(save_tiny_model(tmp_path, family, **config))
    errors = measure(open_weights(tmp_path, device, False), weights, WINDOWS)
    emulator = TorchEmulator(weights, device, False, taps_cache=False)
    native, largest, ratios = emulator.model.logits(WINDOWS), observe(emulator, WINDOWS), []
    for group, found in errors.items():
        assert found.keys() == {"fp8", "mxfp4"}
        for mode, error in found.items():
            emulator.apply(with_scales(Mix({}, {group: Mode(mode)}), weights.source.layout, largest))
            ratios.append(error / divergence(native, emulator.model.logits(WINDOWS)).value)
    assert 0.7 < np.median(ratios) < 1.4
    assert min(ratios) > 0.4 and max(ratios) < 2.5, ratios


def test_it_holds_one_block_at_a_time(tmp_path):
    save_tiny_model(tmp_path, num_hidden_layers=3)
    weights, held = open_weights(tmp_path, "cpu", False), []
    blocks = weights.model.model.layers
    for block in blocks:
        block.mlp.register_forward_pre_hook(
            lambda *_: held.append(sum(not each.mlp.up_proj.weight.is_meta for each in blocks))
        )
    measure(weights, nearest(tmp_path), WINDOWS[:2])
    assert held == [1] * 6
    assert all(parameter.is_meta for parameter in weights.model.parameters())
