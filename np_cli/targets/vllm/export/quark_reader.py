"""Running a checkpoint in the quark format, which transformers cannot load, by emulation."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch

from np_cli.errors import InputError
from np_cli.formats.floats import FP8_BLOCKS, FP8_TENSOR, FP8_TOKEN
from np_cli.formats.mx import MXFP4, MXFP6
from np_cli.formats.precision import Precision
from np_cli.models.checkpoint.quantized import EncodedLayer
from np_cli.models.checkpoint.reading import read_config
from np_cli.search.emulation.torch_engine import TorchEmulator
from np_cli.search.layout import AttentionKind, AttentionLayer
from np_cli.search.mix import MIX_FILE, Mix, read_mix
from np_cli.search.modes import Mode, Partition
from np_cli.search.source import SourceCheckpoint
from np_cli.search.weights import MixWeights
from np_cli.targets.vllm.export.contents import container_of
from np_cli.targets.vllm.export.quark import CACHE_SCALES

_INPUTS = {
    ("fp8_e4m3", "per_tensor"): FP8_TENSOR,
    ("fp8_e4m3", "per_channel"): FP8_TOKEN,
    ("fp8_e4m3", "per_group"): FP8_BLOCKS,
    ("fp4", "per_group"): MXFP4,
    ("fp6_e2m3", "per_group"): MXFP6,
}


def load_quark(folder: Path, device: str, trust_code: bool) -> torch.nn.Module:
    config = read_config(folder)["quantization_config"]
    source = SourceCheckpoint(folder, trust_code, partial(_precision, config, str(folder / "config.json")))
    grouped = [each for each in source.layout.attention if each.kind is AttentionKind.GROUPED]
    scales = {each.name: found for each in grouped if (found := _cache_scales(source, each))}
    mix = Mix({Partition.KV_CACHE: Mode.FP8}, kv_scales=scales) if len(scales) == len(grouped) > 0 else Mix({})
    if (folder / MIX_FILE).exists():  # only it tells of a cache without scales, and of the GPU's queries
        searched = read_mix(folder)
        mix = Mix({Partition.KV_CACHE: searched.kv_cache}, kv_scales=scales, rounds_queries=searched.rounds_queries)
    emulator = TorchEmulator(MixWeights(source), device, trust_code, taps_cache=mix.kv_cache is Mode.FP8)
    emulator.taps.follow(mix)
    return emulator.module


def _precision(config: Mapping[str, Any], where: str, layer: EncodedLayer) -> Precision:
    """The weights' format is told by the tensors, and the inputs' by config.json."""
    try:
        entries, name = config.get("layer_quant_config") or {}, container_of(layer.name)
        matching = (entry for key, entry in entries.items() if fnmatchcase(name, key) or fnmatchcase(layer.name, key))
        entry = entries.get(name) or next(matching, None) or config["global_quant_config"]
        if not (inputs := entry["input_tensors"]):
            return layer.precision
        format = _INPUTS[inputs["dtype"], inputs["qscheme"]]
        if format.group_size and inputs["group_size"] != format.group_size:
            raise KeyError(inputs["group_size"])
        return Precision(layer.format, format, is_static=not inputs["is_dynamic"])
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"np cannot emulate the inputs of {layer.name}.", "Measure it in vLLM.", where) from error


def _cache_scales(source: SourceCheckpoint, attention: AttentionLayer) -> tuple[float, float] | None:
    groups = (each for each in source.layout.groups if (each.layer, each.partition) == (attention.layer, "self_attn"))
    parent = source.stored_keys(next(groups))[0].rsplit(".", 2)[0]
    for names in (CACHE_SCALES, ("k_scale", "v_scale")):
        keys, values = (source.stored.get(f"{parent}.{name}") for name in names)
        if keys and values:
            return keys.read().item(), values.read().item()
    return None
