"""A LoRA adapter as PEFT saves it (Hu et al., 2021), with rsLoRA's scaling and DoRA's magnitudes (Liu et al., 2024)."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from np_cli.errors import InputError
from np_cli.models.checkpoint.names import Readable

MERGE_WITH_PEFT = "Merge it with PEFT's `merge_and_unload`, save the result in a folder of its own, and give np that."
_UNSUPPORTED_SETTINGS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
# PiSSA, OLoRA, LoftQ and the like change the base weights too, and PEFT does not save that change.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica")
_PART = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")


@dataclass(frozen=True)
class LoraLayer:
    """What an adapter adds to one module."""

    alpha: float
    is_rank_stabilized: bool
    parts: dict[str, Readable] = field(default_factory=dict)  # by what follows `lora_` in their names

    def merged_weight(self, weight: torch.Tensor, *, is_transposed: bool) -> torch.Tensor:
        """`is_transposed` is for a weight of [inputs, outputs]: an embedding's, or GPT-2's `Conv1D`'s."""
        down, up = self._factor("A"), self._factor("B")
        merged = (weight.T if is_transposed else weight).to(torch.float32, copy=True).contiguous()
        merged.view(len(merged), -1).addmm_(up.flatten(1), down.flatten(1), alpha=self._scaling(len(down)))
        if "magnitude_vector" in self.parts:
            rows = merged.view(len(merged), -1)
            rows *= self.parts["magnitude_vector"].read().float().reshape(-1, 1) / rows.norm(dim=1, keepdim=True)
        return (merged.T if is_transposed else merged).to(weight.dtype)

    def merged_bias(self, bias: torch.Tensor) -> torch.Tensor:
        added = self._scaling(len(self._factor("A"))) * self.parts["B.bias"].read().float()
        return (bias.float() + added).to(bias.dtype)

    @property
    def is_whole(self) -> bool:
        return self.parts.keys() >= {"A.weight", "B.weight"} or self.parts.keys() >= {"embedding_A", "embedding_B"}

    def _factor(self, letter: str) -> torch.Tensor:
        return (self.parts.get(f"{letter}.weight") or self.parts[f"embedding_{letter}"]).read().float()

    def _scaling(self, rank: int) -> float:
        return self.alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)


@dataclass(frozen=True)
class Adapter:
    layers: Mapping[str, LoraLayer]  # by the names of their modules
    replacements: Mapping[str, Readable]  # whole parameters that were trained: `modules_to_save`, and biases


def read_adapter(settings: Mapping[str, Any], tensors: Mapping[str, Readable], where: Path) -> Adapter:
    _check_settings(settings, where)
    layers: dict[str, LoraLayer] = {}
    replacements = {}
    for key, tensor in tensors.items():
        name = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
        if match := _PART.fullmatch(name):
            module, part = match.groups()
            layer = layers.setdefault(module, LoraLayer(_alpha(settings, module), bool(settings.get("use_rslora"))))
            layer.parts[part] = tensor
        elif ".original_module." not in name:
            replacements[name.replace(".modules_to_save.", ".")] = tensor
    if partial := [module for module, layer in layers.items() if not layer.is_whole]:
        problem = f"The adapter has only one of the two matrices for {partial[0]}."
        raise InputError(problem, "Save or copy the adapter again.", str(where))
    return Adapter(layers, replacements)


def _alpha(settings: Mapping[str, Any], module: str) -> float:
    """A pattern is a regular expression for the end of a module's name. The rank is read from the tensors."""
    patterns = settings.get("alpha_pattern") or {}
    matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(next(matching, settings.get("lora_alpha", 8)))


def _check_settings(settings: Mapping[str, Any], where: Path) -> None:
    refused = [f"`{key}`" for key in _UNSUPPORTED_SETTINGS if settings.get(key)]
    if (initialization := settings.get("init_lora_weights", True)) not in _PLAIN_INITIALIZATIONS:
        refused.append(f"`init_lora_weights: {initialization}`")
    if (kind := settings.get("peft_type")) != "LORA":
        refused.insert(0, f"`peft_type: {kind}`")
    if refused:
        raise InputError(f"np cannot merge an adapter with {refused[0]}.", MERGE_WITH_PEFT, str(where))
