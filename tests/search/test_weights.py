"""Calibrated weights, and reading a rank's share. compressed-tensors' reader is the oracle for the exports."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from np_cli.errors import InputError
from np_cli.measure.perplexity import divergence
from np_cli.models.checkpoint.compressed import compressed_layers, library_reader
from np_cli.models.checkpoint.reading import StoredTensor
from np_cli.quantize.llm.settings import Algorithm
from np_cli.search.emulation.torch_engine import TorchEmulator
from np_cli.search.export_formats import held_modes
from np_cli.search.kernels import ExportFormat
from np_cli.search.mix import Mix, read_mix, write_mix
from np_cli.search.modes import PRECISIONS, Mode, Partition
from np_cli.search.source import FloatLayer
from np_cli.search.weights import MixWeights
from np_cli.targets.vllm.export.writer import export_mix
from tests.search.helpers import calibrated, nearest
from tests.search.tiny_qwen import save_tiny_qwen
from tests.targets.vllm.export.checkpoints import mix_for, save, store_as_mxfp4, tensors
from tests.tiny_language_models import random_tokens, save_tiny_model

COMPRESSED = ExportFormat.COMPRESSED_TENSORS
MODES = tuple(PRECISIONS)
BLOCKS = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.fixture(scope="module")
def rounded(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=1, dtype=torch.bfloat16, **BLOCKS)
    return {Algorithm.RTN: nearest(folder), Algorithm.GPTQ: calibrated(folder, MODES)}


def whole(weights, fused, index, mode):
    return weights.read_part(fused, index, mode, *(slice(0, size) for size in fused.layers[index].shape), "cpu")


def errors(weights, mixes):
    """Of the weights alone, on other tokens than they were calibrated on."""
    emulator, tokens = TorchEmulator(weights, "cpu", False, taps_cache=False), random_tokens(8, 64, seed=9).numpy()
    emulator.taps.follow, native = lambda mix: None, emulator.model.logits(tokens)
    return [emulator.apply(mix) or divergence(native, emulator.model.logits(tokens)).value for mix in mixes]


def test_gptq_loses_less_than_the_nearest_values_in_every_mode_and_partition(rounded):
    mixes = [Mix({partition: mode}) for mode in MODES for partition in (Partition.SELF_ATTN, Partition.MLP)]
    ratios = np.divide(*(errors(rounded[each], mixes) for each in (Algorithm.GPTQ, Algorithm.RTN)))
    assert ratios.max() < 1 and np.median(ratios) < 0.75, ratios


@pytest.mark.parametrize(
    "family", [pytest.param("qwen3_5", marks=pytest.mark.slow), "mixtral", "published gpt_oss", "gpt2"]
)
def test_gptq_reaches_every_layout(tmp_path, family):
    folder = save_tiny_qwen(tmp_path) if family == "qwen3_5" else save(tmp_path, family.split()[-1])
    if "published" in family:
        store_as_mxfp4(folder)
    weights, mix = calibrated(folder, [Mode.INT4]), mix_for(folder, Mode.INT4)
    assert all(weights.has_all(group, mix) for group in weights.source.layout.groups)
    assert errors(weights, [mix]) < errors(nearest(folder), [mix])


@pytest.mark.slow
def test_two_processes_round_every_expert(tmp_path):
    folder, mix = save_tiny_model(tmp_path, "mixtral", num_hidden_layers=1), Mix({Partition.MLP: Mode.INT4})
    shared, alone = calibrated(folder, [Mode.INT4], ("cpu", "cpu"), "shared"), calibrated(folder, [Mode.INT4])
    assert all(shared.has_all(group, mix) for group in shared.source.layout.groups if group.is_routed)
    assert errors(shared, [mix]) == pytest.approx(errors(alone, [mix]), rel=0.5)


def test_a_second_call_rounds_nothing_again(rounded, monkeypatch):
    monkeypatch.setattr("np_cli.quantize.llm.alternatives.solve_layers", None)
    first, mix = rounded[Algorithm.GPTQ], Mix({Partition.MLP: Mode.INT4})
    assert calibrated(first.source.folder, MODES).claimed_by(mix) == first.claimed_by(mix)


@pytest.mark.parametrize("algorithm", [Algorithm.RTN, Algorithm.GPTQ])
@pytest.mark.parametrize("mode", held_modes(COMPRESSED)[1:])
def test_an_export_holds_the_numbers_that_both_engines_load(rounded, tmp_path, mode, algorithm):
    weights, mix = rounded[algorithm], mix_for(rounded[algorithm].source.folder, mode)
    export_mix(weights, mix, tmp_path, COMPRESSED)
    emulator = TorchEmulator(weights, "cpu", False, taps_cache=False)
    emulator.apply(mix)
    layers, read = compressed_layers(tmp_path), library_reader(tmp_path)
    for fused, _ in weights.quantized(mix):
        for index, layer in enumerate(fused.layers):
            expected = read(layers[layer.name])
            assert torch.equal(whole(weights, fused, index, mode), expected)
            assert torch.equal(emulator.module.get_parameter(f"{layer.name}.weight"), expected)


@pytest.mark.parametrize("algorithm", [Algorithm.RTN, Algorithm.GPTQ])
@pytest.mark.parametrize("mode", Mode)
def test_any_share_is_that_part_of_the_whole(rounded, mode, algorithm):
    weights, draw = rounded[algorithm], random.Random(0)
    for fused in (fused for group in weights.source.layout.groups for fused in weights.source.fused_layers(group)):
        index = draw.randrange(len(fused.layers))
        rows, columns = (slice(*sorted(draw.sample(range(size + 1), 2))) for size in fused.layers[index].shape)
        part = weights.read_part(fused, index, mode, rows, columns, "cpu")
        assert torch.equal(part, whole(weights, fused, index, mode)[rows, columns])


@pytest.mark.parametrize("mode", [Mode.FP8, Mode.PTPC_FP8, Mode.NVFP4])
def test_with_the_peaks_shared_a_rank_reads_only_its_own_columns(rounded, tmp_path, monkeypatch, mode):
    weights = MixWeights(rounded[Algorithm.RTN].source)
    group = weights.source.layout.groups[-1]
    [fused] = weights.source.fused_layers(group)
    expected, spans, read = whole(weights, fused, 0, mode), [], StoredTensor.read_columns
    file, weights = weights.save_peaks(group, mode, tmp_path), MixWeights(weights.source)
    weights.share_peaks([file])
    monkeypatch.delattr(FloatLayer, "pieces")
    monkeypatch.setattr(StoredTensor, "read_columns", lambda self, span: spans.append(span) or read(self, span))
    assert torch.equal(weights.read_part(fused, 0, mode, slice(0, 128), slice(64, 128), "cpu"), expected[:, 64:128])
    assert spans == [slice(64, 128)]


def test_a_calibrated_mix_exports_alike_from_its_file_and_from_its_export(rounded, tmp_path):
    weights = rounded[Algorithm.GPTQ]
    write_mix(weights.claimed_by(Mix({Partition.MLP: Mode.MXFP4, Partition.SELF_ATTN: Mode.FP8_BLOCK})), tmp_path)
    weights.save(mix := read_mix(tmp_path), tmp_path)
    export_mix(weights, mix, tmp_path / "direct", COMPRESSED)
    export_mix(MixWeights.of_mix(weights.source, mix, tmp_path), mix, tmp_path / "quark", ExportFormat.QUARK)
    export_mix(MixWeights.of_mix(weights.source, mix, tmp_path / "quark"), mix, tmp_path / "again", COMPRESSED)
    torch.testing.assert_close(tensors(tmp_path / "again"), tensors(tmp_path / "direct"), rtol=0, atol=0)


def test_a_calibrated_mix_takes_no_other_weights_model_or_modes(rounded, tmp_path):
    weights = rounded[Algorithm.GPTQ]
    source, mix = weights.source, weights.claimed_by(Mix({Partition.MLP: Mode.PTPC_FP8}))
    with pytest.raises(InputError, match="not beside it"):
        MixWeights.of_mix(source, mix, tmp_path)
    export_mix(rounded[Algorithm.RTN], Mix(mix.modes), tmp_path, COMPRESSED)
    with pytest.raises(InputError, match="not beside it"):
        MixWeights.of_mix(source, mix, tmp_path)
    weights.save(mix, tmp_path)
    assert MixWeights.of_mix(source, mix, tmp_path).claimed_by(mix) == mix
    sibling = save_tiny_model(tmp_path / "sibling", seed=1, num_hidden_layers=1, **BLOCKS)
    for model, changed in ((nearest(sibling).source, mix), (source, replace(mix, modes={Partition.MLP: Mode.INT8}))):
        with pytest.raises(InputError, match="from another model's, or to other modes"):
            MixWeights.of_mix(model, changed, tmp_path)
