"""The part of the `vllm` engine that runs in each of vLLM's workers.

Weights go in through vLLM's own loaders, into the memory that they had. So vLLM shards, fuses and repacks them as it
would an export's, the GPU never holds a second copy, and going back to native is exact.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.linear import LinearBase

from np_cli.errors import StepError
from np_cli.models.checkpoint.interleaved_experts import restacked
from np_cli.search.emulation.taps import Taps, cache_taps, query_tap
from np_cli.search.layout import Group
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode
from np_cli.search.source import FusedLayers
from np_cli.search.weights import MixWeights
from np_cli.targets.vllm.experts import tap_experts
from np_cli.targets.vllm.language_model import LogitsExtension
from np_cli.targets.vllm.lazy_weights import LazyWeight

_CACHE_SCALES = (".q_scale", ".k_scale", ".v_scale", ".kv_scale", "output_scale")
_IN_LAYER = re.compile(r"(?:^|\.)(\d+)\.(.+)")

NamedTensors = Iterator[tuple[str, torch.Tensor]]


class EmulatingWorker(LogitsExtension):
    """vLLM mixes this into its worker's class, so every name has a prefix."""

    device: torch.device
    reload_weights: Any

    def np_attach(self, weights: MixWeights, is_empty: bool) -> None:
        """`is_empty` says that vLLM has loaded no weights."""
        source, modules = weights.source, _VllmModules(self.model_runner.get_model())
        self._np_weights, self._np_taps = weights, Taps(source)
        self._np_modes = {} if is_empty else dict.fromkeys((group.name for group in source.layout.groups), Mode.NATIVE)
        for group in source.layout.groups:
            if group.is_routed:
                if tap_experts(modules.experts(group), group, self._np_taps):
                    self._np_modes.pop(group.name, None)
                continue
            for linear in modules.linears(group, source.stored_keys(group)):
                linear.register_forward_pre_hook(partial(_round, self._np_taps, {0: group.matrices[0].name}))
        for attention in source.layout.cached_attention:
            # Both kinds of attention take the query, and then the two things that they cache.
            places = dict(enumerate((query_tap(attention), *cache_taps(attention))))
            for module in modules.within(attention.layer, (Attention, MLAAttention)):
                module.register_forward_pre_hook(partial(_round, self._np_taps, places))
        if is_empty:
            self._np_load_the_rest()
        self.np_apply(Mix({}), [])

    def np_apply(self, mix: Mix, peaks: Sequence[Path]) -> int:
        """Loads this rank's share of the groups whose mode changes, and returns how many weights that was."""
        self._np_taps.follow(mix)
        self._np_weights.share_peaks(peaks)
        groups = self._np_weights.source.layout.groups
        changed = [group for group in groups if self._np_modes.get(group.name) is not mix.mode_of(group)]
        reading = _Reading(self._np_weights, mix, str(self.device))
        if dense := [group for group in changed if not group.is_routed]:
            self._np_reload(reading.tensors(dense))
        self._np_load(reading.tensors([group for group in changed if group.is_routed]))
        if unread := [group.name for group in changed if group.name not in reading.counts]:
            raise StepError(f"vLLM did not take the weights of {unread[0]}.", "Use the torch engine.")
        self._np_modes |= {group.name: mix.mode_of(group) for group in changed}
        return sum(reading.counts.values())

    def np_start_observing(self) -> None:
        self._np_taps.start_observing()

    def np_stop_observing(self) -> dict[str, float]:
        return self._np_taps.stop_observing()

    def _np_load_the_rest(self) -> None:
        source = self._np_weights.source
        grouped = {key for group in source.layout.groups for key in source.stored_keys(group)}
        tensors = source.plain | {f"{name}.weight": layer for name, layer in source.encoded.items()}
        rest = {key: each for key, each in tensors.items() if key not in grouped and not key.endswith(_CACHE_SCALES)}
        stored = dict(sorted(restacked(source.folder, rest).items()))
        self._np_reload((key, each.read()) for key, each in stored.items() if ".experts." not in key)
        # Some models write these past their loaders, which reloading does not see.
        self._np_load((key, each.read()) for key, each in stored.items() if ".experts." in key or key.endswith("sinks"))

    def _np_reload(self, tensors: NamedTensors) -> None:
        """For weights that vLLM repacks. It would warn of each layer that is left as it is."""
        logging.disable(logging.WARNING)
        try:
            self.reload_weights(weights_iterator=tensors)
        finally:
            logging.disable(logging.NOTSET)

    @torch.no_grad()
    def _np_load(self, tensors: NamedTensors) -> None:
        """For weights that vLLM holds as they are."""
        self.model_runner.get_model().load_weights(tensors)


class _Reading:
    def __init__(self, weights: MixWeights, mix: Mix, device: str) -> None:
        self._weights, self._mix, self._device = weights, mix, device
        self.counts: dict[str, int] = {}  # of the weights that were read, by group

    def tensors(self, groups: Sequence[Group]) -> NamedTensors:
        """The groups' weights as floats, by their names in the files."""
        source = self._weights.source
        for group in groups:
            every, first = source.fused_layers(group), group.matrices[0]
            for matrix in group.matrices if first.is_interleaved else ():
                read = partial(self._read_stack, group, [fused for fused in every if fused.matrices[0] is matrix])
                yield source.stack_name(matrix), LazyWeight.of((matrix.experts, matrix.inputs, matrix.outputs), read)
            for fused in () if first.is_interleaved else every:
                for index, layer in enumerate(fused.layers):
                    weight = LazyWeight.of(layer.shape, partial(self._read, group, fused, index))
                    yield f"{layer.name}.weight", weight.T if first.is_transposed and not group.is_routed else weight
                    if bias := source.plain.get(f"{layer.name}.bias"):  # or vLLM would hold the layer back for it
                        yield f"{layer.name}.bias", bias.read()

    def _read(self, group: Group, fused: FusedLayers, index: int, rows: slice, columns: slice) -> torch.Tensor:
        part = self._weights.read_part(fused, index, self._mix.mode_of(group), rows, columns, self._device)
        self.counts[group.name] = self.counts.get(group.name, 0) + part.numel()
        return part

    def _read_stack(
        self, group: Group, stack: list[FusedLayers], experts: slice, columns: slice, rows: slice
    ) -> torch.Tensor:
        return torch.stack([self._read(group, fused, 0, rows, columns).T for fused in stack[experts]])


def _round(taps: Taps, places: dict[int, str], module: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        taps(places[at], each) if at in places and isinstance(each, torch.Tensor) else each
        for at, each in enumerate(arguments)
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
        for name, module in decoder.named_modules(remove_duplicate=False):
            if found := _IN_LAYER.search(name):
                self._layers.setdefault(int(found[1]), {})[found[2]] = module

    def within(self, layer: int, kinds: tuple[type, ...]) -> list[Any]:
        return [module for module in set(self._layers.get(layer, {}).values()) if isinstance(module, kinds)]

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
        found = [each for each in self.within(group.layer, (torch.nn.Module,)) if "w2_weight" in each._parameters]
        if len(found) != 1 or found[0].apply_router_weight_on_input or found[0].quant_method.is_monolithic:
            raise StepError(f"np cannot emulate {group.name} as vLLM runs it.", "Use the torch engine.")
        return found[0]
