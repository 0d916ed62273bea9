"""Finds a model's layout by building it on the meta device, where it has shapes and no weights."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from np_cli.data.descriptions import Task
from np_cli.data.side_files import read_settings
from np_cli.errors import InputError
from np_cli.models.checkpoint.fusions import fusions_among
from np_cli.models.checkpoint.skeleton import empty_model
from np_cli.models.checkpoint.storage import SourcePrecision, read_storage
from np_cli.models.source import task_of
from np_cli.search.layout import AttentionKind, AttentionLayer, Group, ModelLayout, Split, WeightMatrix
from np_cli.search.modes import Partition

_MOST_LAYERS = 1000
# By the classes and names of the modules around a matrix; the first match wins.
_PARTITIONS = {
    Partition.SHARED_EXPERT: re.compile(r"shared_(expert|mlp)"),
    Partition.LINEAR_ATTN: re.compile(r"linear_attn|DeltaNet|LinearAttention|Lightning|Mamba|ShortConv"),
    Partition.SELF_ATTN: re.compile(r"Attention|Attn"),
    Partition.MLP: re.compile(r"(MLP|Mlp|Mo[eE](Block)?|FeedForward|FFN|Experts)\b|\b(mlp|feed_forward)\.|\bfc[12]$"),
}
# Small matrices that steer: routers, the shared expert's gate, linear attention's gates, sparse attention's indexer.
_STEERING = re.compile(r"(^|\.)(gate|router|shared_expert_gate|indexer|in_proj_(a|b|ba)|dt_proj|x_proj)(\.|$)")
_SPLITS = {
    Split.INPUTS: re.compile(r"o_proj|out_proj|down_proj|c_proj|dense|dense_4h_to_h|fc2|fc_out|w2|wo|output_linear"),
    Split.KV_HEADS: re.compile(r"[kv]_proj"),
    Split.NONE: re.compile(r"q_a_proj|kv_a_proj_with_mqa|gate|router|shared_expert_gate"),
}


def read_layout(folder: Path, trust_code: bool = False) -> ModelLayout:
    """The layout of a checkpoint's model, from its config.json alone."""
    storage = read_storage(folder)
    return layout_of(empty_model(folder, trust_code=trust_code), storage)


def check_model(folder: Path) -> None:
    path = folder / "config.json"
    if (task := task_of(folder)) not in (None, Task.TEXT_GENERATION):
        raise InputError(f"This model is for {task}.", "Give a language model that generates text.", str(path))
    layers = text_settings(read_settings(path)).get("num_hidden_layers")
    if isinstance(layers, int) and layers > _MOST_LAYERS:
        raise InputError(f"{layers:,} layers are over the limit of {_MOST_LAYERS:,}.", "Check the file.", str(path))


def text_settings(config: dict[str, Any]) -> dict[str, Any]:
    return config["text_config"] if isinstance(config.get("text_config"), dict) else config


def layout_of(model: torch.nn.Module, storage: SourcePrecision | None = None) -> ModelLayout:
    """The layout of a transformers model, which may be on any device."""
    config = model.config.get_text_config()
    stacks = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.ModuleList)}
    stack = max(stacks, key=lambda name: _count(stacks[name]), default=None)
    groups: list[Group] = []
    attention: list[AttentionLayer] = []
    native: list[WeightMatrix] = []
    unknown = None
    for index, layer in enumerate(stacks.get(stack, ())):
        prefix, members = f"{stack}.{index}", dict[tuple[str, Partition], list[WeightMatrix]]()
        for matrix, partition in _matrices(layer, prefix, config.hidden_size):
            if partition is None:
                native.append(matrix)
            else:
                members.setdefault((matrix.name.rpartition(".")[0], partition), []).append(matrix)
        for (owner, partition), matrices in members.items():
            groups += _groups(owner, index, partition, matrices, storage or SourcePrecision())
            if partition in (Partition.SELF_ATTN, Partition.LINEAR_ATTN):
                module = model.get_submodule(owner)
                if found := _attention(owner, index, partition, module, matrices, config):
                    attention.append(found)
                else:
                    unknown = type(module).__name__
        if not members:
            unknown = type(layer).__name__
    if not groups:
        problem = f"np finds no attention or MLP layers in a `{config.model_type}` model."
        raise InputError(problem, "Give a language model that vLLM serves.", model.config.name_or_path or None)
    head = _head(model)
    language_model = torch.nn.ModuleList([model.get_submodule(str(stack).rpartition(".")[0])])
    language_model += [model.get_submodule(head.name)] if head else []
    top_k = _setting(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "experts_per_token")
    if not top_k and any(group.is_routed for group in groups):
        unknown = "its routing of experts"
    return ModelLayout(
        model_type=model.config.model_type,
        parameters=_count(language_model),
        tower_parameters=_count(model) - _count(language_model),
        layers=len(stacks[stack]),
        hidden_size=config.hidden_size,
        groups=tuple(groups),
        attention=tuple(attention),
        native=(*native, head) if head else tuple(native),
        head=head,
        unread_parameters=_count(model) - _count(stacks[stack]) - (head.parameters if head else 0),
        experts_per_token=top_k,
        positions=_setting(config, "max_position_embeddings"),
        unknown=unknown,
    )


def _head(model: torch.nn.Module) -> WeightMatrix | None:
    head = model.get_output_embeddings()
    name = next((name for name, module in model.named_modules() if module is head), None)
    return WeightMatrix(name, head.weight.shape[0], head.weight.shape[1], Split.OUTPUTS) if name else None


def _matrices(layer: torch.nn.Module, prefix: str, hidden_size: int) -> Iterator[tuple[WeightMatrix, Partition | None]]:
    """Yields each of a layer's weight matrices with its partition, or with None if it stays native."""
    for name, parameter in layer.named_parameters():
        owner, _, leaf = name.rpartition(".")
        module = layer.get_submodule(owner)
        if parameter.ndim == 3 and "expert" in f"{owner} {type(module).__name__}".lower():
            experts, outputs, inputs = parameter.shape
            model_side = outputs if _split(leaf) is Split.INPUTS else inputs
            is_transposed = getattr(module, "is_transposed", model_side != hidden_size)
        elif parameter.ndim == 2 and leaf == "weight" and not isinstance(module, torch.nn.Embedding):
            name, experts, (outputs, inputs), is_transposed = owner, 0, parameter.shape, isinstance(module, Conv1D)
        else:
            continue
        if re.search(r"experts\.\d", name):
            problem = f"np cannot read experts that are separate modules, such as {prefix}.{name}."
            raise InputError(problem, "Use transformers' own code for this model, without --trust-code.")
        outputs, inputs = (inputs, outputs) if is_transposed else (outputs, inputs)
        layout = experts, is_transposed, bool(experts) and not getattr(module, "is_concatenated", True)
        matrix = WeightMatrix(f"{prefix}.{name}", outputs, inputs, _split(_leaf(name)), *layout)
        if matrix.split is Split.KV_HEADS and (
            size := _setting(layer.get_submodule(owner.rpartition(".")[0]), "head_dim")
        ):
            matrix = replace(matrix, heads=outputs // size)
        is_linear = experts or isinstance(module, torch.nn.Linear | Conv1D)
        yield matrix, _partition(layer, owner) if is_linear and not _STEERING.search(name) else None


def _partition(layer: torch.nn.Module, path: str) -> Partition | None:
    parts = path.split(".")
    classes = (type(layer.get_submodule(".".join(parts[:end]))).__name__ for end in range(1, len(parts) + 1))
    around = " ".join((*classes, path))
    return next((partition for partition, pattern in _PARTITIONS.items() if pattern.search(around)), None)


def _split(leaf: str) -> Split:
    return next((split for split, pattern in _SPLITS.items() if pattern.fullmatch(leaf)), Split.OUTPUTS)


def _groups(
    owner: str, layer: int, partition: Partition, matrices: list[WeightMatrix], storage: SourcePrecision
) -> list[Group]:
    leaves = {_leaf(matrix.name) for matrix in matrices}
    fused = {leaf: name for name, parts in fusions_among(leaves).items() for leaf in parts}
    members: dict[str, list[WeightMatrix]] = {}
    for matrix in matrices:
        leaf = _leaf(matrix.name)
        members.setdefault(owner if matrix.experts else f"{owner}.{fused.get(leaf, leaf)}", []).append(matrix)
    return [Group(name, layer, partition, (*own,), storage.precision_of(own[0].name)) for name, own in members.items()]


def _attention(
    name: str, layer: int, partition: Partition, module: torch.nn.Module, matrices: list[WeightMatrix], config: Any
) -> AttentionLayer | None:
    if partition is Partition.LINEAR_ATTN:
        sizes = [_setting(module, key) for key in ("num_v_heads", "num_k_heads", "head_k_dim", "head_v_dim")]
        heads, key_heads, key_size, value_size = sizes
        if not all(sizes):
            return None
        return AttentionLayer(name, layer, AttentionKind.LINEAR, heads, key_heads, key_size, value_size)
    by_leaf = {_leaf(matrix.name): matrix for matrix in matrices}
    heads, size = _setting(config, "num_attention_heads"), _setting(module, "qk_head_dim", "head_dim", "head_size")
    if not heads or not size:
        return None
    found = AttentionLayer(name, layer, AttentionKind.GROUPED, heads, heads, size, size, _window(config, layer))
    if latent := by_leaf.get("kv_a_proj_with_mqa"):
        value_size = _setting(module, "v_head_dim")
        return replace(found, kind=AttentionKind.LATENT, kv_heads=1, value_size=value_size, latent_size=latent.outputs)
    if keys := by_leaf.get("k_proj"):
        return replace(found, kv_heads=keys.outputs // size)
    widest = max(matrix.outputs for matrix in matrices) // size  # q, k and v in one matrix
    return replace(found, kv_heads=(widest - heads) // 2) if widest > heads + 1 else None


def _window(config: Any, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    kind = kinds[layer] if kinds else "sliding_attention"
    key = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}.get(kind)
    return (key and _setting(config, key)) or None


def _setting(holder: object, *names: str) -> int:
    """The first of these attributes that is a count; 0 if none is."""
    return next((value for name in names if isinstance(value := getattr(holder, name, None), int)), 0)


def _count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
