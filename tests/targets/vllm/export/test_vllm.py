"""vLLM's own config parsing, model classes and weight loaders read the exports. Only the kernels are replaced."""

import json
import re

import numpy
import pytest
import torch

from np_cli.models.checkpoint.reading import stored_tensors
from np_cli.search.export_formats import held_modes
from np_cli.search.kernels import ExportFormat
from np_cli.search.mix import read_mix
from np_cli.search.modes import Mode
from tests.cli.test_search import SOURCES_OWN
from tests.search.helpers import SOURCES_MODES, export
from tests.search.reference import decoded, expected_weight
from tests.search.test_on_vllm import search
from tests.search.tiny_qwen import ANSWER, save_tiny_qwen
from tests.targets.vllm.export import checkpoints

pytestmark = pytest.mark.vllm
vllm = pytest.importorskip("vllm")

EVERY_MODE = [(format, mode) for format in ExportFormat for mode in SOURCES_MODES[1:] if mode in held_modes(format)]
SHARDS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
}
ACTIVATIONS = {  # as vLLM's quark reader names them
    Mode.FP8: "kFp8StaticTensorSym",
    Mode.PTPC_FP8: "kFp8DynamicTokenSym",
    Mode.MXFP4: "kMxfp4Dynamic",
    Mode.MXFP4_FP8: "kFp8StaticTensorSym",
    Mode.MXFP6_E2M3: "kMxfp6E2M3Dynamic",
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    families = ("llama", "phi3", "mixtral", "qwen2_moe", *checkpoints.CONFIGS)
    widths = dict.fromkeys(families[:4], checkpoints.WIDE)  # vLLM's CPU attention has no heads under 32 wide
    return {each: checkpoints.save(tmp_path_factory.mktemp(each), each, **widths.get(each, {})) for each in families}


def products(model, source):
    """For each of vLLM's matrices: its group's name, its layer, its tensors, and the source's weight for it."""
    for name, layer in model.named_modules(remove_duplicate=False):
        name, own = name.removesuffix(".routed_experts"), dict(layer.named_parameters(recurse=False))
        name = name.replace("language_model.model.", "model.language_model.")
        parent, _, leaf = name.rpartition(".")
        for prefix, parts in (("w13_", SHARDS["gate_up_proj"]), ("w2_", ("down_proj",))):
            held = {key.removeprefix(prefix): value for key, value in own.items() if key.startswith(prefix)}
            for expert in range(len(next(iter(held.values()), ()))):
                one = {key: value[expert] for key, value in held.items()}
                yield name.replace("block_sparse_moe", "mlp"), layer, one, expert_weight(source, name, expert, parts)
        is_alias = ".experts." in name or ".mla_attn." in name
        if re.search(r"layers\.\d.*(_proj|_qkvz)$", name) and not is_alias:
            parts = [leaf] if f"{name}.weight" in source else SHARDS[leaf]
            yield name, layer, own, torch.cat([source[f"{parent}.{part}.weight"] for part in parts])


def expert_weight(source, container, expert, parts):
    if (stack := source.get(f"{container}.{'gate_up_proj' if parts[1:] else 'down_proj'}")) is not None:
        return stack[expert]
    names = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"} if "block_sparse_moe" in container else {}
    return torch.cat([source[f"{container}.{expert}.{names.get(part, part)}.weight"] for part in parts])


def check(model, folder, mix, format, source=None):
    from vllm.model_executor.layers.quantization.utils import quant_utils

    groups, seen = {group.name: group for group in checkpoints.read_layout(folder).groups}, set()
    for name, layer, held, weight in products(model, source or checkpoints.tensors(folder)):
        seen.add(name)
        mode, held = mix.mode_of(groups[name]), {key: value.detach() for key, value in held.items()}
        codes, scale = held.get("weight_packed", held.get("weight")), held.get("weight_scale")
        if mode is Mode.NATIVE:
            if groups[name].stored:
                codes = codes.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
            assert torch.equal(codes, weight), name
            continue
        if mode is Mode.FP8:
            (scale,) = scale.unique()[:, None]  # or vLLM would round the shards again
        assert numpy.array_equal(decoded(codes, scale, mode), expected_weight(weight, mode)), name
        assert ("input_scale" in held) == mode.calibrates
        if mode.calibrates:
            (matrix, *_) = (each for each in groups[name].matrices if not each.experts or each.outputs == len(weight))
            assert held["input_scale"].unique().tolist() == [mix.input_scales[matrix.name]]
        if format is ExportFormat.QUARK:
            reader = getattr(layer, "scheme", layer.quant_method)
            assert reader.activation_quant_key == getattr(quant_utils, ACTIVATIONS[mode])
    assert seen == groups.keys()


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize(("format", "mode"), EVERY_MODE)
def test_every_mode(load, sources, tmp_path, family, format, mode):
    mix = checkpoints.mix_for(sources[family], mode)
    export(sources[family], mix, tmp_path, format)
    check(load(tmp_path), sources[family], mix, format)


@pytest.mark.parametrize("format", ExportFormat)
@pytest.mark.parametrize(
    ("family", "modes", "overrides"),
    [
        ("llama", {"mlp": "mxfp4"}, {"self_attn.qkv_proj": Mode.FP8, "mlp.down_proj": Mode.NATIVE}),
        ("phi3", {"mlp": "mxfp4"}, {"self_attn.o_proj": Mode.PTPC_FP8, "mlp.down_proj": Mode.FP8}),
        ("mixtral", {"self_attn": "ptpc_fp8"}, {"mlp.experts": Mode.MXFP4}),
        ("qwen2_moe", {"mlp": "fp8", "shared_expert": "mxfp4"}, {"mlp.experts": Mode.NATIVE}),
        ("deepseek_v3", {"mlp": "mxfp4", "shared_expert": "mxfp4"}, {"self_attn.fused_qkv_a_proj": Mode.FP8}),
        ("qwen3_5_moe_text", {"mlp": "ptpc_fp8", "linear_attn": "fp8", "self_attn": "mxfp4"}, {}),
    ],
)
def test_a_mix_with_other_modes_in_one_layer(load, sources, tmp_path, format, family, modes, overrides):
    overrides = {f"model.layers.1.{name}": mode for name, mode in overrides.items()}
    mix = checkpoints.mix_for(sources[family], overrides=overrides, **modes)
    export(sources[family], mix, tmp_path, format)
    check(load(tmp_path), sources[family], mix, format)


@pytest.mark.parametrize("format", ExportFormat)
@pytest.mark.parametrize(("family", "mode"), [("llama", "native"), ("llama", "ptpc_fp8"), ("phi3", "ptpc_fp8")])
def test_the_caches_scales_reach_attention(load, sources, tmp_path, format, family, mode):
    mix = checkpoints.mix_for(sources[family], self_attn=mode, kv_cache="fp8")
    export(sources[family], mix, tmp_path, format)
    model = load(tmp_path)
    check(model, sources[family], mix, format)
    layers = {name: model.get_submodule(f"{name}.attn") for name in mix.kv_scales}
    assert {name: (each.k_scale.item(), each.v_scale.item()) for name, each in layers.items()} == mix.kv_scales


@pytest.mark.parametrize("format", ExportFormat)
@pytest.mark.parametrize("modes", [{"mlp": "mxfp4"}, {"self_attn": "ptpc_fp8"}])
def test_a_source_in_block_fp8_keeps_that_where_it_is_native(load, tmp_path, format, modes):
    folder = checkpoints.save(tmp_path / "source", "mixtral", **checkpoints.WIDE)
    values = checkpoints.store_as_block_fp8(folder)
    mix = checkpoints.mix_for(folder, **modes)
    export(folder, mix, tmp_path / "export", format)
    check(load(tmp_path / "export"), folder, mix, format, values)


@pytest.mark.parametrize("mode", ["fp8", "ptpc_fp8", "mxfp4", "mxfp4_fp8", "native"])
def test_gpt_oss(load, tmp_path, mode):
    """Its experts are native only where they are published in MXFP4."""
    folder = checkpoints.save(tmp_path / "source", "gpt_oss")
    source = checkpoints.store_as_mxfp4(folder) if mode == "native" else checkpoints.tensors(folder)
    export(folder, checkpoints.mix_for(folder, self_attn="ptpc_fp8", mlp=mode), tmp_path / "export", ExportFormat.QUARK)
    held, mode = dict(load(tmp_path / "export").named_parameters()), mode.replace("native", "mxfp4")
    assert held["model.layers.1.attn.qkv_proj.weight"].dtype is torch.float8_e4m3fn
    for own, theirs in (("gate_up_proj", "w13"), ("down_proj", "w2")):
        stack, loaded = f"model.layers.1.mlp.experts.{own}", f"model.layers.1.mlp.experts.routed_experts.{theirs}"
        for expert, weight in enumerate(source[stack].mT):
            codes, scale, bias = (
                held[f"{loaded}_{part}"][expert].detach() for part in ("weight", "weight_scale", "bias")
            )
            assert numpy.array_equal(decoded(codes, scale, mode), expected_weight(weight, mode))
            assert torch.equal(bias.float(), source[f"{stack}_bias"][expert].float())


@pytest.mark.parametrize("format", ExportFormat)
def test_qwens_real_layout(load, tmp_path, format):
    folder = save_tiny_qwen(tmp_path / "source")
    mix = checkpoints.mix_for(folder, Mode.PTPC_FP8, mlp="mxfp4", self_attn="native")
    export(folder, mix, tmp_path / "export", format)
    check(load(tmp_path / "export"), folder, mix, format)


@pytest.mark.slow
def test_the_sources_exact_command_on_a_model_with_qwens_layout(load, tmp_path, monkeypatch):
    """It takes eight processes, and 20 minutes on one core. `openai/gsm8k` is found in the working folder."""
    if 0 < torch.cuda.device_count() < 8:
        pytest.skip("too few GPUs")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (data := tmp_path / "openai" / "gsm8k").mkdir(parents=True)
    (data / "README.md").write_text("---\nconfigs: [{config_name: main}]\n---\n")
    for split in ("train", "test"):
        rows = ({"question": str(number), "answer": ANSWER if number % 8 else "#### 8"} for number in range(400))
        (data / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = save_tiny_qwen(tmp_path / "Qwen3.5-397B-A17B")
    found = search(tmp_path, model, SOURCES_OWN)
    assert found["baseline"]["value"] == found["best"]["value"] == 7 / 8
    assert set(found["best"]["modes"].values()) == {"ptpc_fp8"} and len(found["best"]["modes"]) == 4
    exported = tmp_path / "Qwen3.5-397B-A17B-mixed"
    assert found["serve"] == f"vllm serve {exported.name} --tensor-parallel-size 8 --gpu-memory-utilization 0.8"
    written, source = stored_tensors(exported), stored_tensors(model)
    assert all(written[name].dtype is torch.bfloat16 for name in source if name.startswith(("mtp.", "model.visual.")))
    check(load(exported), model, read_mix(exported), ExportFormat.QUARK)


@pytest.mark.parametrize(
    ("format", "experts"), [(ExportFormat.QUARK, "mxfp4"), (ExportFormat.COMPRESSED_TENSORS, "native")]
)
def test_the_caches_scales_reach_gpt_osss_attention(load, tmp_path, format, experts):
    folder = checkpoints.save(tmp_path / "source", "gpt_oss")
    mix = checkpoints.mix_for(folder, self_attn="ptpc_fp8", mlp=experts, kv_cache="fp8")
    export(folder, mix, tmp_path / "export", format)
    attention = load(tmp_path / "export").get_submodule("model.layers.1.attn.attn")
    assert (attention.k_scale.item(), attention.v_scale.item()) == mix.kv_scales["model.layers.1.self_attn"]
