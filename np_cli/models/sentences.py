"""What a sentence-transformers folder does after its transformer: pooling, dense layers and normalizing."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

from np_cli.data.card import SENTENCE_OUTPUT
from np_cli.data.side_files import CONFIG_FILE, MODULES_FILE, read_settings
from np_cli.errors import InputError
from np_cli.models.loading import loading
from np_cli.models.weight_files import SINGLE_FILE

Stage = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From the features so far and the attention mask to the next features."""

# sentence-transformers' older flags, in the order in which it joins their results
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")  # a file must not name any class to run
_EXPORT_IT = "Export the whole model to ONNX yourself, and give np the .onnx file."


def sentence_stages(folder: Path, model: torch.nn.Module) -> list[Stage]:
    """A dense layer becomes a module of `model`, so that its weights are exported."""
    listing = folder / MODULES_FILE
    stages: list[Stage] = []
    for entry in json.loads(listing.read_bytes()) if listing.exists() else []:
        kind = entry["type"].rpartition(".")[2]
        if kind == "Pooling":
            stages.append(_pooling(folder / entry["path"] / CONFIG_FILE))
        elif kind == "Dense":
            model.add_module(name := f"dense_{len(stages)}", _dense(folder / entry["path"]))
            stages.append(partial(_apply, model, name))
        elif kind == "Normalize":
            stages.append(lambda features, mask: torch.nn.functional.normalize(features, dim=-1))
        elif kind != "Transformer":
            raise InputError(f"np cannot export the sentence-transformers module {kind}.", _EXPORT_IT, str(listing))
    return stages


def _apply(model: torch.nn.Module, name: str, features: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return model.get_submodule(name)(features)


def _dense(folder: Path) -> torch.nn.Module:
    config = read_settings(folder / CONFIG_FILE)
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    ports = {config.get(key) or SENTENCE_OUTPUT for key in ("module_input_name", "module_output_name")}
    if activation not in _ACTIVATIONS or ports != {SENTENCE_OUTPUT} or config.get("use_residual"):
        raise InputError("np cannot export this kind of dense layer.", _EXPORT_IT, str(folder / CONFIG_FILE))
    with loading("the dense layer", folder):
        linear = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        if (folder / SINGLE_FILE).is_file():
            weights = safetensors.torch.load_file(folder / SINGLE_FILE)
        else:
            weights = torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True)
        linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in weights.items()})
    return torch.nn.Sequential(linear, getattr(torch.nn, activation)()).eval()


def _pooling(path: Path) -> Stage:
    if not path.exists():
        raise InputError("The model's pooling settings are missing.", "Copy the whole model folder.", str(path))
    config = json.loads(path.read_bytes())
    named = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    modes = [named] if isinstance(named, str) else named
    if not modes or not set(modes) <= set(_POOLING_FLAGS.values()):
        raise InputError(f"Unknown pooling {modes}.", f"Use one of {', '.join(_POOLING_FLAGS.values())}.", str(path))

    def pool(tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        parts = [_pool(mode, tokens, mask.unsqueeze(-1).to(tokens.dtype)) for mode in modes]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    return pool


def _pool(mode: str, tokens: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if mode == "cls":
        return tokens[:, 0]
    if mode == "max":
        return tokens.masked_fill(weights == 0, -1e9).amax(dim=1)
    if mode == "weightedmean":
        weights = weights * weights.cumsum(dim=1)
    elif mode == "lasttoken":
        weights = weights * (weights.cumsum(dim=1) == weights.sum(dim=1, keepdim=True))
    count = weights.sum(dim=1).clamp(min=1e-9)
    return (tokens * weights).sum(dim=1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)
