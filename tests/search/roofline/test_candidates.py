from dataclasses import replace

import pytest

from np_cli.errors import InputError
from np_cli.search.hardware import HARDWARE
from np_cli.search.kernels import ExportFormat
from np_cli.search.modes import Mode
from np_cli.search.roofline.candidates import allowed_modes, list_candidates, with_format
from tests.search.helpers import serving
from tests.search.test_discovery import layout

QUARK, COMPRESSED = ExportFormat


def modes_of(found, settings):
    mixes, warnings = list_candidates(found, with_format(found, settings))
    return {str(part): {str(mix.modes[part]) for mix in mixes} for part in mixes[0].modes}, " ".join(warnings)


def test_candidates_follow_the_hardware_the_request_and_the_shapes(tmp_path):
    found = layout(tmp_path, "llama", intermediate_size=32 * 43)
    assert len(list_candidates(found, serving("mi300", kv_cache_quant=True))[0]) == 3 * 3 * 2
    assert len(list_candidates(found, serving("mi355", [Mode.MXFP4]))[0]) == 4
    mixes, warnings = list_candidates(found, serving("mi355", [Mode.MXFP4], tensor_parallel_size=2))
    assert [mix.label for mix in mixes] == ["self_attn=native mlp=native", "self_attn=mxfp4 mlp=native"]
    assert "688 inputs on each of 2 GPUs" in warnings[0]
    with pytest.raises(InputError, match="h100 has no `mxfp4`"):
        allowed_modes(HARDWARE["h100"], [Mode.MXFP4])
    with pytest.raises(InputError, match="from 1, 2, 4, 8, 16"):
        list_candidates(found, serving(tensor_parallel_size=3))


def test_amds_default_modes_are_the_sources_and_the_others_are_on_request():
    assert allowed_modes(HARDWARE["mi300"], None) == ("native", "fp8", "ptpc_fp8")
    assert allowed_modes(HARDWARE["mi355"], None) == ("native", "fp8", "ptpc_fp8", "mxfp4", "mxfp4_fp8", "mxfp6_e2m3")
    assert allowed_modes(HARDWARE["mi300"], [Mode.INT4]) == ("native", "int4")
    assert allowed_modes(HARDWARE["a100"], None) == ("native", "int8", "int4")


def test_no_block_spans_two_fused_layers(tmp_path):
    found = layout(tmp_path, "llama", hidden_size=512, num_attention_heads=8, num_key_value_heads=3)
    modes, warnings = modes_of(found, serving("h100", [Mode.FP8_BLOCK]))
    assert modes == {"self_attn": {"native"}, "mlp": {"native", "fp8_block"}} and "k_proj has 192 outputs" in warnings
    found = layout(tmp_path, "llama", hidden_size=2048, num_key_value_heads=8)
    assert "k_proj has 64 outputs on each" in modes_of(found, serving("h100", tensor_parallel_size=8))[1]


def test_what_vllm_cannot_run_is_left_out_for_that_partition_version_and_format(tmp_path):
    found = layout(tmp_path, "deepseek_v3")
    asked = serving("b200", [Mode.INT8, Mode.MXFP4], separate_mlps=True)
    modes, warnings = modes_of(found, asked)
    assert (modes["dense_mlp"], modes["routed_moe"]) == ({"native", "mxfp4"}, {"native", "mxfp4", "int8"})
    assert "on b200, vLLM 0.36 cannot run int8 in dense layers" in warnings
    for version, routed in (("0.33", {"native"}), ("0.34", {"native", "mxfp4"})):
        assert modes_of(found, replace(asked, export_format=QUARK, vllm_version=version))[0]["routed_moe"] == routed


@pytest.mark.parametrize(
    ("family", "hardware", "modes", "format"),
    [
        ("llama", "mi355", None, QUARK),
        ("llama", "mi300", [Mode.INT4], COMPRESSED),
        ("llama", "h100", None, COMPRESSED),
        ("llama", "h100", [Mode.PTPC_FP8], QUARK),
        ("gpt_oss", "h100", None, QUARK),
    ],
)
def test_the_default_format_is_the_one_that_serves_the_most(tmp_path, family, hardware, modes, format):
    assert with_format(layout(tmp_path, family), serving(hardware, modes)).export_format is format


@pytest.mark.parametrize(
    ("patterns", "native"),
    [
        (["*q_proj"], ["0.self_attn.qkv_proj", "1.self_attn.qkv_proj"]),
        (["model.layers.1.mlp.*"], ["1.mlp.experts"]),
        ([r"re:.*\.0\.self_attn\.o_proj", "*.1.*experts.*.down_proj"], ["0.self_attn.o_proj", "1.mlp.experts"]),
        (["lm_head", "model.visual.*", "mtp.*", "*mlp.gate"], []),
    ],
)
def test_excluded_layers_keep_their_groups_native(tmp_path, patterns, native):
    found = layout(tmp_path, "mixtral")
    mixes, warnings = list_candidates(found, serving("mi300", [Mode.FP8], exclude=patterns))
    kept = [group.name.removeprefix("model.layers.") for group in found.groups if mixes[-1].mode_of(group) == "native"]
    assert (kept, warnings) == (native, [])


def test_a_partition_that_is_excluded_is_not_searched_and_a_typo_is_named(tmp_path):
    modes, warnings = modes_of(layout(tmp_path, "llama"), serving("mi300", exclude=("self_attn", "*dwon_proj")))
    assert list(modes) == ["mlp"] and warnings == "`*dwon_proj` in `exclude` matches no layer."


@pytest.mark.parametrize(
    ("description", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", None),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100-SXM4-40GB", None),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA GH200 480GB", None),
        ("AMD Instinct MI300X OAM", "mi300"),
    ],
)
def test_a_gpu_is_known_by_its_drivers_name(description, name):
    assert [gpu.name for gpu in HARDWARE.values() if gpu.is_device(description)] == ([name] if name else [])
