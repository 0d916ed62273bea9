"""np evaluates every export by itself, as the search did."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from np_cli.errors import InputError
from np_cli.measure.loading import StoredModel
from np_cli.search.emulation.taps import with_scales
from np_cli.search.emulation.torch_engine import TorchEmulator
from np_cli.search.export_formats import held_modes
from np_cli.search.kernels import ExportFormat
from np_cli.search.mix import MIX_FILE, Mix
from np_cli.search.modes import Mode, Partition
from np_cli.steps.opening import with_opener
from np_cli.targets.vllm.export.writer import export_mix
from tests.search.emulation.models import TOKENS, distance, observe, uniform, varied
from tests.search.helpers import export, nearest
from tests.search.tiny_qwen import save_tiny_qwen
from tests.targets.vllm.export.checkpoints import save, store_as_mxfp4

QUARK, COMPRESSED = ExportFormat


def searched_and_evaluated(source, destination, format, mix_of):
    weights = nearest(source)
    layout = weights.source.layout
    emulator = TorchEmulator(weights, "cpu", False, taps_cache=mix_of(layout).kv_cache is Mode.FP8)
    native, mix = emulator.model.logits(TOKENS), with_scales(mix_of(layout), layout, observe(emulator))
    emulator.apply(mix)
    export_mix(weights, mix, destination, format)
    return native, emulator.model.logits(TOKENS), evaluated(destination)


def evaluated(folder):
    with torch.compiler.set_stance("force_eager"):
        return with_opener(StoredModel(folder)).open().logits(TOKENS)


@pytest.mark.parametrize("format", ExportFormat)
@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_5"])
def test_a_mix_of_every_mode(tmp_path, family, format):
    source = save_tiny_qwen(tmp_path / "in") if family == "qwen3_5" else save(tmp_path / "in", family)
    modes = [mode for mode in held_modes(format) if mode is not Mode.FP8_BLOCK]
    native, searched, found = searched_and_evaluated(source, tmp_path / "out", format, lambda each: varied(each, modes))
    assert distance(found, searched) <= (format is COMPRESSED) * 0.5 * distance(native, searched)
    (tmp_path / "out" / MIX_FILE).unlink()  # as in a checkpoint that Quark wrote
    assert np.array_equal(evaluated(tmp_path / "out"), found)


def test_queries_are_rounded_where_the_gpu_rounds_them(tmp_path):
    source, plain = save(tmp_path / "in", "llama"), Mix({Partition.KV_CACHE: Mode.FP8})
    _, without, _ = searched_and_evaluated(source, tmp_path / "plain", QUARK, lambda _: plain)
    rounding = replace(plain, rounds_queries=True)
    _, searched, found = searched_and_evaluated(source, tmp_path / "out", QUARK, lambda _: rounding)
    assert np.array_equal(found, searched) and distance(found, without) > 1e-3


@pytest.mark.parametrize(
    ("is_published", "format", "experts"),
    [
        (False, QUARK, Mode.MXFP4_FP8),
        (False, QUARK, Mode.PTPC_FP8),
        (True, QUARK, Mode.NATIVE),
        (False, COMPRESSED, Mode.NATIVE),
    ],
)
def test_gpt_oss(tmp_path, is_published, format, experts):
    source = save(tmp_path / "in", "gpt_oss")
    if is_published:
        values = store_as_mxfp4(source)
        held = TorchEmulator(nearest(source), "cpu", False, taps_cache=False).module.state_dict()
        assert all(torch.equal(held[name], each.float()) for name, each in values.items())
    mix = Mix({Partition.SELF_ATTN: Mode.PTPC_FP8, Partition.MLP: experts, Partition.KV_CACHE: Mode.FP8})
    native, searched, found = searched_and_evaluated(source, tmp_path / "out", format, lambda _: mix)
    assert distance(found, searched) <= (format is COMPRESSED) * 0.5 * distance(native, searched)


def test_gpt_oss_is_not_written_as_vllm_would_misread_it(tmp_path):
    source = save(tmp_path / "in", "gpt_oss")
    with pytest.raises(InputError, match="miscomputes native in gpt-oss's experts"):
        export(source, Mix({Partition.SELF_ATTN: Mode.PTPC_FP8}), tmp_path / "out", QUARK)
    with pytest.raises(InputError, match="cannot run ptpc_fp8 in gpt-oss's experts"):
        export(source, uniform(nearest(source).source.layout, Mode.PTPC_FP8), tmp_path / "out", COMPRESSED)
