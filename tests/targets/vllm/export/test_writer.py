import json
import re
import shutil

import numpy
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from np_cli.errors import InputError, StepError
from np_cli.models.checkpoint import loader, quantized
from np_cli.models.checkpoint.reading import stored_tensors
from np_cli.models.checkpoint.writing import ShardWriter
from np_cli.search.discovery import read_layout
from np_cli.search.export_formats import check_format, refusal
from np_cli.search.kernels import ExportFormat
from np_cli.search.mix import Mix, read_mix
from np_cli.search.modes import PRECISIONS, Mode, Partition
from np_cli.search.source import SourceCheckpoint
from tests.search.helpers import SOURCES_MODES, export
from tests.search.reference import decoded, expected_weight
from tests.search.saved import as_saved
from tests.targets.vllm.export.checkpoints import CONFIGS, WIDE, mix_for, save, store_as_block_fp8, tensors
from tests.tiny_language_models import save_tiny_model

QUARK, COMPRESSED = ExportFormat
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), "llama", shard_size="100kB")


def dequantized_model(folder):
    return loader.dequantized_model(folder, quantized.small_float_layers(stored_tensors(folder)))


def in_memory(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


@pytest.mark.parametrize(
    ("format", "mode", "expected"),
    [
        (QUARK, "fp8", {"weight": [64, 128], "weight_scale": [], "input_scale": []}),
        (QUARK, "ptpc_fp8", {"weight": [64, 128], "weight_scale": [64]}),
        (QUARK, "mxfp4", {"weight": [64, 64], "weight_scale": [64, 4]}),
        (QUARK, "mxfp4_fp8", {"weight": [64, 64], "weight_scale": [64, 4], "input_scale": []}),
        (QUARK, "mxfp6_e2m3", {"weight": [64, 96], "weight_scale": [64, 4]}),
        (COMPRESSED, "fp8", {"weight": [64, 128], "weight_scale": [1], "input_scale": [1]}),
        (COMPRESSED, "ptpc_fp8", {"weight": [64, 128], "weight_scale": [64, 1]}),
        (COMPRESSED, "mxfp4", {"weight_packed": [64, 64], "weight_scale": [64, 4]}),
    ],
)
def test_each_modes_tensors(llama, tmp_path, format, mode, expected):
    mix = mix_for(llama, mlp=mode)
    export(llama, mix, tmp_path, format)
    stored, source = tensors(tmp_path), tensors(llama)
    own = {name.removeprefix(f"{DOWN}."): tensor for name, tensor in stored.items() if name.startswith(DOWN)}
    assert {name: list(tensor.shape) for name, tensor in own.items()} == expected
    values = decoded(own[next(iter(expected))], own["weight_scale"], mode)
    assert numpy.array_equal(values, expected_weight(source[f"{DOWN}.weight"], mode))
    assert all(torch.equal(stored[name], tensor) for name, tensor in source.items() if ".mlp." not in name)
    assert read_mix(tmp_path) == mix and (tmp_path / "tokenizer.json").is_file()
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert {"lm_head", "model.layers.1.self_attn.k_proj"} < set(settings["exclude" if format is QUARK else "ignore"])


@pytest.mark.parametrize("mode", SOURCES_MODES[1:])
def test_streaming_by_rows_gives_the_bytes_of_quantizing_the_loaded_model(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(quantized, "_PIECE_VALUES", 1)
    folder = save(tmp_path / "source", "llama", **WIDE)
    export(folder, mix_for(folder, mode), tmp_path / "export", QUARK)
    model, stored = in_memory(folder), tensors(tmp_path / "export")
    for group in read_layout(folder).groups:
        weights = {matrix.name: model.get_parameter(matrix.parameter) for matrix in group.matrices}
        shared = PRECISIONS[mode].weights.shared_peak(weights.values())
        for name, weight in weights.items():
            codes, scale = as_saved(weight, mode, shared)
            assert torch.equal(stored[f"{name}.weight"].view(torch.uint8), codes.view(torch.uint8))
            assert torch.equal(stored[f"{name}.weight_scale"].flatten(), scale.flatten())


@pytest.mark.parametrize("family", ["phi3", "mixtral", "qwen2_moe", *CONFIGS])
@pytest.mark.parametrize(("format", "mode"), [(QUARK, Mode.MXFP6_E2M3), (COMPRESSED, Mode.FP8)])
def test_the_exported_numbers_are_the_evaluated_ones(tmp_path, family, format, mode):
    folder = save(tmp_path / "source", family)
    export(folder, mix_for(folder, mode), tmp_path / "export", format)
    original, exported, source = in_memory(folder), dequantized_model(tmp_path / "export"), SourceCheckpoint(folder)
    expected = {name: parameter.numpy() for name, parameter in original.named_parameters()}
    for matrices in (matrices for group in source.layout.groups for matrices in group.fused):
        parts = [original.get_parameter(matrix.parameter) for matrix in matrices]
        whole = torch.from_numpy(expected_weight(torch.cat(parts, -2), mode))
        split = whole.split([matrix.outputs for matrix in matrices], -2)
        expected |= {matrix.parameter: part for matrix, part in zip(matrices, split, strict=True)}
    assert all(numpy.array_equal(parameter, expected[name]) for name, parameter in exported.named_parameters())


def test_transformers_reads_a_compressed_tensors_export(llama, tmp_path):
    export(llama, mix_for(llama, self_attn="ptpc_fp8", mlp="mxfp4"), tmp_path, COMPRESSED)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        assert theirs(torch.tensor([[5, 6, 7]])).logits.isfinite().all()  # which unpacks the weights
    for name, ours in dequantized_model(tmp_path).named_parameters():
        torch.testing.assert_close(theirs.get_parameter(name).float(), ours, rtol=2**-7, atol=0)


@pytest.mark.parametrize("format", ExportFormat)
def test_a_source_in_fp8_is_requantized_from_its_values_or_kept(tmp_path, monkeypatch, format):
    monkeypatch.setattr(quantized, "_PIECE_VALUES", 1)
    folder = save(tmp_path / "source", "llama", **WIDE)
    values = store_as_block_fp8(folder)
    export(folder, mix_for(folder, mlp="mxfp4"), tmp_path / "export", format)
    for name, parameter in dequantized_model(tmp_path / "export").named_parameters():
        assert numpy.array_equal(parameter, expected_weight(values[name], "mxfp4" if ".mlp." in name else "native"))
    assert tensors(tmp_path / "export")["model.layers.0.self_attn.q_proj.weight"].dtype is torch.float8_e4m3fn


@pytest.mark.parametrize("format", ExportFormat)
@pytest.mark.parametrize("stored", [Mode.FP8, Mode.PTPC_FP8])
def test_an_fp8_model_in_one_format_is_a_source_for_the_other(llama, tmp_path, format, stored):
    other = QUARK if format is COMPRESSED else COMPRESSED
    export(llama, mix_for(llama, stored), tmp_path / "first", other)
    export(llama, mix_for(llama, stored), tmp_path / "direct", format)
    export(tmp_path / "first", Mix({}), tmp_path / "second", format)
    direct, second = tensors(tmp_path / "direct"), tensors(tmp_path / "second")
    assert direct.keys() == second.keys()
    assert all(torch.equal(direct[name].float(), second[name].float()) for name in direct)


def test_what_a_format_cannot_hold_is_refused_before_any_work(llama, tmp_path):
    with pytest.raises(InputError, match="cannot hold mxfp4_fp8 or mxfp6_e2m3"):
        check_format(COMPRESSED, Mode)
    with pytest.raises(InputError, match="cannot hold mxfp4_fp8"):
        export(llama, mix_for(llama, mlp="mxfp4_fp8"), tmp_path / "export", COMPRESSED)
    with pytest.raises(InputError, match="no calibrated scale"):
        export(llama, Mix({Partition.MLP: Mode.FP8}), tmp_path / "export", QUARK)
    assert not (tmp_path / "export").exists()
    two_modes = Mix({Partition.SELF_ATTN: Mode.PTPC_FP8, Partition.MLP: Mode.MXFP4})
    phi3, gpt2 = (read_layout(save(tmp_path / family, family)).groups for family in ("phi3", "gpt2"))
    assert "one mode" in refusal(QUARK, phi3, two_modes) and not refusal(COMPRESSED, phi3, two_modes)
    assert "Conv1D" in refusal(COMPRESSED, gpt2, two_modes)


@pytest.mark.parametrize(
    ("removed", "message"),
    [("config.json", "no config.json"), ("model-00002*", "model-00002"), ("model*", "model.safetensors")],
)
def test_a_missing_file_is_named(llama, tmp_path, removed, message):
    folder = shutil.copytree(llama, tmp_path / "source", ignore=shutil.ignore_patterns(removed))
    with pytest.raises(InputError, match=message):
        export(folder, Mix({Partition.MLP: Mode.MXFP4}), tmp_path / "export", QUARK)
    assert not (tmp_path / "export").exists()


def test_nothing_is_overwritten_and_damaged_weights_give_no_checkpoint(tmp_path):
    folder, mix = save(tmp_path / "source", "llama"), Mix({Partition.MLP: Mode.MXFP4})
    with pytest.raises(InputError, match="not empty"):
        export(folder, mix, folder, QUARK)
    damaged = tensors(folder)
    damaged[f"{DOWN}.weight"][3, 3] = torch.nan
    save_file(damaged, folder / "model.safetensors")
    with pytest.raises(InputError, match=f"{DOWN} holds NaN"):
        export(folder, mix, tmp_path / "export", QUARK)
    assert not (tmp_path / "export" / "config.json").exists()


@pytest.mark.parametrize("format", ExportFormat)
def test_tensors_that_transformers_does_not_load_are_kept_in_float(tmp_path, format):
    source = save_tiny_model(tmp_path / "source")
    extra = {"mtp.fc.weight": torch.eye(64), "mtp.layers.0.attn.q_scale": torch.ones(1)}
    save_file(load_file(source / "model.safetensors") | extra, source / "model.safetensors")
    export(source, Mix({Partition.MLP: Mode.PTPC_FP8}), tmp_path / "export", format)
    written = load_file(tmp_path / "export/model.safetensors")
    torch.testing.assert_close({key: written[key] for key in extra}, extra, rtol=0, atol=0)
    config = json.loads((tmp_path / "export/config.json").read_text())["quantization_config"]
    patterns = [each[3:] for each in config["exclude" if format is QUARK else "ignore"] if each.startswith("re:")]
    assert [any(re.match(each, name) for each in patterns) for name in ("mtp.fc", DOWN)] == [True, False]


def test_an_export_that_lacks_a_tensor_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(ShardWriter, "copy", lambda *args: None)
    with pytest.raises(StepError, match=r"embed_tokens\.weight is missing"):
        export(save_tiny_model(tmp_path / "source"), Mix({Partition.MLP: Mode.PTPC_FP8}), tmp_path / "out", QUARK)
