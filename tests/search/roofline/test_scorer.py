import json
import statistics
from dataclasses import replace

import pytest
import transformers

from benchmarks.roofline import ALL_FP8, LAYERS, LLAMA_70B, MEASUREMENTS, layout
from np_cli.errors import InputError
from np_cli.search.discovery import read_layout
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode, Partition
from np_cli.search.roofline.analysis import analyze
from np_cli.search.roofline.scorer import COMPUTE_EFFICIENCY, Roofline
from tests.search.helpers import serving

NATIVE, ENDLESS = Mix({}), {"memory_gb": 1e9}


def estimate(found, mix=NATIVE, memory=ENDLESS, **workload):
    """The GPU has room for any batch, unless a test is about what fits."""
    settings = serving(**workload)
    return Roofline(found, replace(settings, hardware=replace(settings.hardware, **memory))).estimate(mix)


def family(folder, name, **config):
    transformers.AutoConfig.for_model(name, num_hidden_layers=4, **config).save_pretrained(folder)
    return read_layout(folder)


def test_the_published_measurements():
    errors = []
    for point in MEASUREMENTS:
        workload = {"tensor_parallel_size": point.gpus, "isl": point.isl, "osl": point.osl, "batch": point.batch}
        found = estimate(layout(LAYERS), ALL_FP8, {}, hardware=point.hardware, **workload)
        assert found.fits and found.ceiling_ms_per_step < found.decode_ms_per_step <= found.predicted_ms_per_token
        errors.append(abs(found.predicted_ms_per_token / point.ms_per_token - 1))
    assert statistics.median(errors) < 0.03 and max(errors) < 0.08


def test_the_ceiling_is_bandwidth_at_batch_1_and_arithmetic_at_a_huge_batch():
    llama, read = layout(LAYERS), 70.55e9 - 128256 * 8192  # all but the embedding table
    assert estimate(llama, batch=1, isl=1, osl=1).ceiling_ms_per_step == pytest.approx(2e3 * read / 4.8e12, 0.005)
    assert estimate(llama, batch=9999, isl=1, osl=1).ceiling_ms_per_step == pytest.approx(
        2e3 * read * 9999 / 989e12, 0.1
    )


def test_a_step_does_two_flops_and_reads_two_bytes_for_each_weight():
    found, read = estimate(layout(LAYERS), batch=1, isl=1, osl=1), 70.55e9 - 128256 * 8192
    assert (found.decode_flops, found.decode_bytes) == pytest.approx((2 * read, 2 * read), 0.005)


@pytest.mark.parametrize(
    ("mode", "bits"), [("native", 16), ("fp8", 8), ("mxfp4", 4.25), ("mxfp6_e2m3", 6.25), ("int4", 4.5), ("nvfp4", 4.5)]
)
def test_scales_count_in_the_size(mode, bits):
    mlp = 80 * 3 * 8192 * 28672
    found = estimate(layout(LAYERS), Mix({Partition.MLP: Mode(mode)}), hardware="mi355")
    assert found.weight_bytes == pytest.approx(2 * (70_553_706_496 - mlp) + mlp * bits / 8, abs=1000)


def test_a_mix_is_scored_at_the_batch_that_fits():
    llama = layout(LAYERS)
    assert estimate(llama, ALL_FP8, {}, hardware="h100", batch=1).batch == 0
    crowded = estimate(llama, ALL_FP8, {})
    assert crowded.batch == crowded.largest_batch == (0.9 * 141e9 - 72.66e9) // (9216 * 80 * 2 * 1024)
    full = estimate(llama, ALL_FP8, {}, batch=crowded.batch)
    assert full.fits and replace(full, fits=False) == crowded
    assert crowded.decode_tokens_per_second < 0.7 * estimate(llama, ALL_FP8).decode_tokens_per_second


def test_what_cannot_serve_one_request_ranks_last():
    ranked = Roofline(layout(LAYERS), serving()).rank([NATIVE, Mix({Partition.SELF_ATTN: Mode.FP8}), ALL_FP8])
    assert [bool(each.batch) for each in ranked] == [True, False, False]


@pytest.mark.parametrize(
    ("batch", "advice"), [(1, "whole batch fits with -tp 2."), (128, "and one request with -tp 2.")]
)
def test_when_nothing_fits_it_names_the_fewest_gpus_that_do(tmp_path, batch, advice):
    transformers.LlamaConfig(num_hidden_layers=LAYERS, **LLAMA_70B).save_pretrained(tmp_path)

    def warnings(gpus):
        asked = serving("h100", [Mode.FP8], kv_cache_quant=True, batch=batch, tensor_parallel_size=gpus)
        return analyze(tmp_path, asked).warnings

    [warning] = warnings(1)
    gpus = int(warning.partition("whole batch fits with -tp ")[2][0])
    assert advice in warning
    assert warnings(gpus // 2) and not warnings(gpus)


def test_the_first_token_waits_for_its_own_prompts_arithmetic():
    flops = 2 * (70.55e9 - 2 * 128256 * 8192) * 4096
    found = estimate(layout(LAYERS), isl=4096).time_to_first_token_ms
    assert found == pytest.approx(1e3 * flops / (989e12 * COMPUTE_EFFICIENCY), 0.15)


def test_a_mode_is_priced_as_vllm_runs_it(tmp_path):
    mixtral = family(tmp_path, "mixtral")

    def speed(mode, hardware="mi355", **others):
        found = estimate(mixtral, Mix({Partition.MLP: Mode(mode)}), hardware=hardware, **others)
        return found.decode_tokens_per_second, found.emulated

    assert speed("mxfp4")[0] > speed("ptpc_fp8")[0] > speed("native")[0] > speed("mxfp4_fp8")[0]
    assert (speed("mxfp4")[1], speed("mxfp6_e2m3")[1]) == (None, ["mxfp6_e2m3"])
    # An Ada GPU keeps the activations of dense block FP8 in 16 bits.
    block, channel = (
        estimate(layout(2), Mix({Partition.MLP: mode}), hardware="l40s").prefill_tokens_per_second
        for mode in (Mode.FP8_BLOCK, Mode.PTPC_FP8)
    )
    assert block == pytest.approx(estimate(layout(2), hardware="l40s").prefill_tokens_per_second) and channel > block


def test_kv_heads_are_copied_beyond_their_count():
    sizes = [estimate(layout(2), tensor_parallel_size=gpus).cache_bytes_per_gpu for gpus in (1, 4, 8, 16)]
    assert sizes == [128 * 9216 * 2 * heads * 256 * 2 for heads in (8, 2, 1, 1)]


def test_each_kind_of_attention_caches_what_it_really_does(tmp_path):
    latent, sliding = family(tmp_path, "deepseek_v3"), family(tmp_path, "mistral")
    assert estimate(latent, tensor_parallel_size=8).cache_bytes_per_gpu == 128 * 9216 * 4 * 576 * 2
    assert estimate(sliding).cache_bytes_per_gpu == 128 * 4096 * 4 * 8 * 256 * 2
    assert estimate(sliding, isl=99999).decode_ms_per_step == estimate(sliding).decode_ms_per_step
    hybrid = family(tmp_path, "qwen3_next")  # three linear layers, and one that grows
    assert estimate(hybrid).cache_bytes_per_gpu == 128 * (3 * 32 * 128 * 128 * 4 + 9216 * 2 * 512 * 2)


@pytest.mark.parametrize(("batch", "experts"), [(1, 2), (2, 3.5), (64, 8)])
def test_a_step_reads_only_the_experts_that_its_tokens_choose(tmp_path, batch, experts):
    mixtral = family(tmp_path, "mixtral")
    native, fp8 = (estimate(mixtral, Mix({Partition.MLP: mode}), batch=batch) for mode in (Mode.NATIVE, Mode.FP8))
    saved_bytes = (native.ceiling_ms_per_step - fp8.ceiling_ms_per_step) / 1000 * 4.8e12
    assert saved_bytes == pytest.approx(4 * experts * 3 * 4096 * 14336, 0.01)


def test_one_groups_gain_is_the_whole_mixes_gain():
    roofline, group = Roofline(layout(2), serving("mi355", tensor_parallel_size=2)), layout(2).groups[-1]
    before, after = (roofline.estimate(mix) for mix in (NATIVE, replace(NATIVE, overrides={group.name: Mode.MXFP4})))
    gain = roofline.group_seconds(group, Mode.NATIVE) - roofline.group_seconds(group, Mode.MXFP4)
    assert before.decode_ms_per_step - after.decode_ms_per_step == pytest.approx(1000 * gain) and gain > 0


def test_unknown_architectures_fall_back_to_aggregate_memory_and_say_so(tmp_path):
    family(tmp_path, "mamba")
    mamba = analyze(tmp_path, serving())
    assert mamba.summary().method == "aggregate_memory" and "MambaMixer" in mamba.warnings[0]
    known = family(tmp_path, "llama")
    config = json.loads((tmp_path / "config.json").read_text()) | {"model_type": "novel"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    novel = analyze(tmp_path, serving())
    assert "`novel`" in novel.warnings[0] and "aggregate memory" in novel.warnings[0]
    assert novel.baseline.weight_bytes == pytest.approx(2 * known.parameters, 1e-5)
    (tmp_path / "config.json").write_text('{"model_type": "novel"}')
    with pytest.raises(InputError, match="no `hidden_size`"):
        analyze(tmp_path, serving())
