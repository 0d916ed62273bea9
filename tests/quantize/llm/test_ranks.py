"""Several devices, for which processes on the CPU stand in."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from np_cli.errors import InputError
from np_cli.formats.presets import FLOAT_PRESETS, KV_CACHE_FORMATS
from np_cli.measure.loading import load_checkpoint
from np_cli.quantize.llm import ranks
from np_cli.quantize.llm.pipeline import BlockWork, quantize_checkpoint
from np_cli.quantize.llm.processes import on_ranks
from np_cli.quantize.llm.sequential import read_record
from np_cli.quantize.llm.settings import (
    AutoRoundParameters,
    AwqParameters,
    GptqParameters,
    LlmSettings,
    RtnParameters,
    SmoothQuantParameters,
)
from np_cli.targets.table import checkpoint_support
from tests.devices import DEVICES
from tests.tiny_language_models import random_tokens, save_tiny_model

(NVFP4,) = (each for each in FLOAT_PRESETS if each.name == "NVFP4")
SAMPLES = [{"input_ids": batch} for batch in random_tokens(32, 24).split(4)]
UNSEEN = random_tokens(16, 32, seed=1)


def settings(parameters):
    return LlmSettings(parameters, NVFP4, target=checkpoint_support("vllm"), kv_cache=KV_CACHE_FORMATS["FP8"])


@torch.no_grad()
def error(folder, source):
    found, expected = (load_checkpoint(each)(UNSEEN).logits for each in (folder, source))
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_two_ranks_do_as_well_as_one(tmp_path, device):
    source, stages = save_tiny_model(tmp_path / "float", "qwen2_moe"), set()
    quantize_checkpoint(source, tmp_path / "one", settings(GptqParameters()), SAMPLES, device=device)
    options = {"device": device, "devices": (device, device), "progress": lambda stage, *_: stages.add(stage)}
    result = quantize_checkpoint(source, tmp_path / "two", settings(GptqParameters()), SAMPLES, **options)
    assert "Quantizing blocks" in stages
    assert result.summary.calibration_samples == 32
    assert error(tmp_path / "two", source) == pytest.approx(error(tmp_path / "one", source), rel=0.1)


def each_algorithm_and_then_an_error(source, scratch, device, progress):
    """In one pair of processes, as starting them is most of the time."""
    for parameters in (
        RtnParameters(),
        GptqParameters(),
        AwqParameters(grid_points=2),
        SmoothQuantParameters(),
        AutoRoundParameters(iterations=2),
    ):
        (folder := scratch / type(parameters).__name__).mkdir(exist_ok=True)
        blocks = BlockWork(source, settings(parameters), SAMPLES, folder, folder, None).run_alone(
            2, False, device, progress
        )
        first, second = ranks.gathered([read_record(block) for block in blocks])
        assert first == second
    if ranks.own():
        raise InputError("The second rank fails.")
    ranks.gathered("It waits for the second.")


def test_ranks_stay_alike_under_each_algorithm_and_one_that_fails_stops_all(tmp_path):
    source = save_tiny_model(tmp_path / "float", "mixtral", num_hidden_layers=1)
    with pytest.raises(InputError, match="The second rank fails"):
        on_ranks(partial(each_algorithm_and_then_an_error, source, tmp_path), ("cpu", "cpu"), tmp_path, lambda *_: None)
    quantize_checkpoint(source, tmp_path / "one", settings(RtnParameters()), SAMPLES)
    alone, shared = (
        load_file(each / "model.safetensors")
        for each in (tmp_path / "one", tmp_path / "RtnParameters" / "model.layers.0")
    )
    assert all(tensor.float().equal(alone[name].float()) for name, tensor in shared.items())
