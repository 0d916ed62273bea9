"""On real vLLM. The torch engine, whose own oracle is transformers, says what each mix must compute."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

from np_cli.models.language import Continuation, Prompt
from np_cli.search.emulation.taps import with_scales
from np_cli.search.emulation.torch_engine import TorchEmulator
from np_cli.search.kernels import ExportFormat
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode, Partition
from np_cli.search.settings import EngineOptions
from np_cli.search.source import SourceCheckpoint
from np_cli.targets.vllm.engine import start_emulator
from tests.search.emulation.models import NATIVE, TOKENS, distance, logits_as, observe, uniform, varied
from tests.search.helpers import calibrated, export, nearest
from tests.targets.vllm.export import checkpoints
from tests.tiny_language_models import random_tokens, save_tiny_model

pytestmark = [pytest.mark.vllm, pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")]

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}  # kernels want heads of 32 or more
GPUS = torch.cuda.device_count()
# In 16 bits, a value near a rounding boundary often falls on its other side.
NEAR, SHARE = (0.05, 0.9) if GPUS else (1e-3, 0.35)


@pytest.fixture(autouse=True)
def float32_on_a_cpu(monkeypatch):
    from vllm.platforms import current_platform

    current_platform.import_kernels()  # first, since vLLM chooses its library by the same question
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


def engines(folder, ranks=1, weights=None):
    if 0 < GPUS < ranks:
        pytest.skip("too few GPUs")
    weights, devices = weights or nearest(folder), tuple(f"cuda:{rank}" if GPUS else "cpu" for rank in range(ranks))
    oracle = TorchEmulator(weights, "cpu", False, taps_cache=True)
    return start_emulator(weights, EngineOptions(devices, 400), folder), oracle, weights.source.layout


def compare(emulator, oracle, layout, mixes):
    # vLLM also reads the token that is scored, which transformers has no need of.
    native, largest = emulator.model.logits(TOKENS), observe(oracle, np.hstack([TOKENS, TOKENS[:, -1:]]))
    expected = oracle.model.logits(TOKENS)
    if any(
        group.stored and group.stored.activations for group in layout.groups
    ):  # FP8 rounds activations, and one on a boundary changes its token
        apart = list(map(distance, np.vstack(native), np.vstack(expected)))
        assert np.quantile(apart, 0.9) < NEAR and max(apart) < 0.1
    else:
        assert distance(native, expected) < NEAR
    assert observe(emulator) == pytest.approx(largest, rel=2 * NEAR)
    for mix in mixes:
        found, expected = (logits_as(each, mix, layout, largest) for each in (emulator, oracle))
        assert distance(found, expected) < SHARE * distance(native, expected), mix.label
    assert np.array_equal(logits_as(emulator, NATIVE, layout, largest), native)


@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "mixtral"])
def test_every_mode_is_emulated_in_place_and_reset_exactly(tmp_path, family):
    starting, oracle, layout = engines(save_tiny_model(tmp_path, family, **SIZES))
    mixes = [uniform(layout, mode) for mode in Mode if mode not in (Mode.NATIVE, Mode.FP8_BLOCK)]
    with starting as emulator:
        compare(emulator, oracle, layout, [*mixes, uniform(layout, Mode.NATIVE, Mode.FP8), varied(layout)])
        row = random_tokens(1, 300)[0].tolist()  # long enough to be cached as a prefix
        asked, prompts = [Continuation(row, 5)], [Prompt(row, 8)]
        oracle.apply(NATIVE)
        before, [found], [expected] = (
            emulator.model.complete(prompts),
            *(each.model.likelihoods(asked) for each in (emulator, oracle)),
        )
        assert found.log_probability == pytest.approx(expected.log_probability, rel=NEAR)
        emulator.apply(uniform(layout, Mode.MXFP4))
        assert emulator.model.complete(prompts) != before
        emulator.apply(NATIVE)
        assert emulator.model.complete(prompts) == before


def test_a_source_that_is_stored_as_fp8(tmp_path):
    source = SourceCheckpoint(save_tiny_model(tmp_path / "float", "qwen2_moe", **SIZES))
    largest = observe(TorchEmulator(nearest(source.folder), "cpu", False, taps_cache=False))
    stored = with_scales(uniform(source.layout, Mode.FP8), source.layout, largest)
    export(source.folder, stored, tmp_path / "fp8", ExportFormat.COMPRESSED_TENSORS)
    starting, oracle, layout = engines(tmp_path / "fp8")
    with starting as emulator:
        compare(emulator, oracle, layout, [uniform(layout, Mode.MXFP4)])


@pytest.mark.parametrize("is_published", [False, True])
def test_gpt_oss(tmp_path, monkeypatch, is_published):
    monkeypatch.setitem(globals(), "NEAR", 0.1)  # it runs in 16 bits on a CPU too
    monkeypatch.setitem(globals(), "SHARE", 0.9)
    folder = checkpoints.save(tmp_path, "gpt_oss")
    if is_published:
        checkpoints.store_as_mxfp4(folder)
    starting, oracle, layout = engines(folder)
    with starting as emulator:
        compare(emulator, oracle, layout, [uniform(layout, Mode.INT4), uniform(layout, Mode.MXFP4)])


@pytest.mark.parametrize("algorithm", ["RTN", "GPTQ"])
def test_two_ranks_each_load_half_of_what_changes_and_compute_what_one_does(tmp_path, algorithm):
    """But for modes with a scale for each token, which each rank finds for its own slice."""
    folder, modes = save_tiny_model(tmp_path, "qwen2_moe", **SIZES), (Mode.FP8, Mode.MXFP4, Mode.INT4, Mode.NVFP4)
    starting, oracle, layout = engines(folder, 2, calibrated(folder, modes) if algorithm == "GPTQ" else None)
    with starting as emulator:
        compare(emulator, oracle, layout, [uniform(layout, mode, Mode.FP8) for mode in modes])
        for partitions in ([Partition.MLP], [Partition.MLP, Partition.SELF_ATTN]):
            emulator.apply(Mix(dict.fromkeys(partitions, Mode.INT4)))
            changed = sum(group.parameters for group in layout.groups if group.partition is partitions[-1])
            assert emulator.loaded == [changed // 2] * 2
