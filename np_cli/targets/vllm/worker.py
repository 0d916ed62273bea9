"""The part of the `vllm` engine that runs in each of vLLM's workers.

Weights go in through vLLM's own reloading, one layer at a time, into the memory that they had. So vLLM shards, fuses
and repacks them as it would an export's, the GPU never holds a second copy, and going back to native is exact.
"""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.linear import LinearBase

from np_cli.errors import StepError
from np_cli.search.emulation.experts import multiply, run_experts
from np_cli.search.emulation.taps import Taps, cache_taps
from np_cli.search.layout import Group
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode
from np_cli.search.source import SourceCheckpoint
from np_cli.targets.vllm.language_model import LogitsExtension

_CACHE_SCALES = (".q_scale", ".k_scale", ".v_scale", ".kv_scale", "output_scale")
_IN_LAYER = re.compile(r"(?:^|\.)(\d+)\.(.+)")


class EmulatingWorker(LogitsExtension):
    """vLLM mixes this into its worker's class, so every name has a prefix."""

    def np_attach(self, folder: str, trust_code: bool) -> None:
        source = self._np_source = SourceCheckpoint(Path(folder), trust_code)
        taps = self._np_taps = Taps(source)
        modules = _VllmModules(self.model_runner.get_model())
        for group in source.layout.groups:
            if group.is_routed:
                _take_over_experts(modules.experts(group), group, taps)
                continue
            for linear in modules.linears(group, source.stored_keys(group)):
                linear.register_forward_pre_hook(partial(_round, taps, {0: group.matrices[0].name}))
        for attention in source.layout.cached_attention:
            # Both kinds of attention take the query, and then the two things that they cache.
            places = dict(zip((1, 2), cache_taps(attention), strict=True))
            for module in modules.within(attention.layer, (Attention, MLAAttention)):
                module.register_forward_pre_hook(partial(_round, taps, places))

    def np_apply(self, mix: Mix) -> None:
        self._np_taps.follow(mix)
        worker: Any = self
        worker.reload_weights(weights_iterator=_weights(self._np_source, mix, str(worker.device)))

    def np_start_observing(self) -> None:
        self._np_taps.start_observing()

    def np_stop_observing(self) -> dict[str, float]:
        return self._np_taps.stop_observing()


def _weights(source: SourceCheckpoint, mix: Mix, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The whole checkpoint, a module's tensors together. They wait in host memory until their layer is complete."""
    changed = [group for group in source.layout.groups if mix.mode_of(group) is not Mode.NATIVE]
    owners, done = {key: group for group in changed for key in source.stored_keys(group)}, set()
    stored = {key: tensor for key, tensor in source.plain.items() if not key.endswith(_CACHE_SCALES)}
    floats = stored | {f"{name}.weight": layer for name, layer in source.encoded.items()}
    for key in sorted(floats):
        if (group := owners.get(key)) is None:
            yield key, floats[key].read()
        elif group.name not in done:
            done.add(group.name)
            yield from ((name, each.cpu()) for name, each in source.emulated(group, mix.mode_of(group), device))


def _round(taps: Taps, places: dict[int, str], module: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        taps(places[at], each) if at in places and each is not None else each for at, each in enumerate(arguments)
    )


class _VllmModules:
    """vLLM's modules by layer number and path within the layer, since its prefixes differ from transformers'."""

    def __init__(self, model: Any) -> None:
        self._mapper = getattr(model, "hf_to_vllm_mapper", None)
        self._fused = {
            part: name
            for module in model.modules()
            for name, parts in getattr(module, "packed_modules_mapping", {}).items()
            for part in parts
        }
        decoder = model.get_language_model() if hasattr(model, "get_language_model") else model
        self._layers: dict[int, dict[str, Any]] = {}
        for name, module in decoder.named_modules():
            if found := _IN_LAYER.search(name):
                self._layers.setdefault(int(found[1]), {})[found[2]] = module

    def within(self, layer: int, kinds: tuple[type, ...]) -> list[Any]:
        return [module for module in self._layers.get(layer, {}).values() if isinstance(module, kinds)]

    def linears(self, group: Group, keys: list[str]) -> set[Any]:
        found, layer = set(), self._layers.get(group.layer, {})
        for name in self._mapper.apply_list(keys) if self._mapper else keys:
            place = _IN_LAYER.search(name.removesuffix(".weight"))
            owner, dot, leaf = (place[2] if place else "").rpartition(".")
            found.add(layer.get(owner + dot + leaf) or layer.get(owner + dot + self._fused.get(leaf, leaf)))
        if not found or not all(isinstance(module, LinearBase) for module in found):
            raise StepError(f"np cannot find {group.name} among vLLM's layers.", "Use the torch engine.")
        return found

    def experts(self, group: Group) -> Any:
        found = [each for each in self._layers.get(group.layer, {}).values() if "w2_weight" in each._parameters]
        if len(found) != 1 or found[0].apply_router_weight_on_input or found[0].quant_method.is_monolithic:
            raise StepError(f"np cannot emulate {group.name} as vLLM runs it.", "Use the torch engine.")
        return found[0]


def _take_over_experts(layer: Any, group: Group, taps: Taps) -> None:
    """From the next reloading on, the weights stay as plain matrices, and np multiplies by them."""
    up, down = sorted((matrix.name for matrix in group.matrices), key=lambda name: name.endswith("down_proj"))
    activate = layer.quant_method.moe_kernel.fused_experts.activation

    def compute(rows: torch.Tensor, experts: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        def project(rows: torch.Tensor, name: str) -> torch.Tensor:
            outputs, bias = multiply(rows, getattr(layer, f"{name}_weight"), ends), getattr(layer, f"{name}_bias", None)
            return outputs if bias is None else outputs + bias[experts]

        middle = rows.new_empty(len(rows), layer.w2_weight.shape[-1])
        activate(layer.activation, middle, project(taps(up, rows), "w13"))
        return project(taps(down, middle), "w2")

    def forward(x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared: object) -> torch.Tensor:
        return run_experts(x, topk_ids, topk_weights, len(layer.w2_weight), compute)

    layer.forward_modular = forward
    layer.quant_method.process_weights_after_loading = lambda layer: None
