"""A model's stacks of blocks and its linear layers, found without reading a weight."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from np_cli.errors import InputError
from np_cli.models.checkpoint.names import StoredRows, stored_rows

ENCODER, DECODER = "encoder", "decoder"
ROUTER = "it routes tokens to experts"
INDEXER = "it chooses the tokens that sparse attention reads"  # and vLLM builds most of it in float
TIED = "it shares its weight with the embedding"
LAYOUT = "its layout in the files has no quantized form"


@dataclass(frozen=True)
class Stack:
    component: str | None  # None in a decoder-only model
    blocks: tuple[str, ...]


@dataclass(frozen=True)
class LinearLayer:
    name: str  # its module's, or for a routed expert that in the files
    parameter: str
    stored: StoredRows
    shape: tuple[int, int]  # outputs and inputs
    block: str | None  # None for the output head, a vision tower and the like
    component: str | None
    obstacle: str | None = None  # why it can only stay in float
    is_conv1d: bool = False  # its weight is [inputs, outputs]

    @property
    def is_expert(self) -> bool:
        return self.stored.expert is not None


def block_lists(model: torch.nn.Module) -> dict[str, torch.nn.ModuleList]:
    """The outermost lists whose every entry holds linear layers."""
    found: dict[str, torch.nn.ModuleList] = {}
    for name, module in model.named_modules():
        if (
            isinstance(module, torch.nn.ModuleList)
            and len(module)
            and not any(name.startswith(f"{outer}.") for outer in found)
            and all(any(_matrices(child) for child in list(entry.modules())[1:]) for entry in module)
        ):
            found[name] = module
    return found


def stacks_of(model: PreTrainedModel, where: str) -> list[Stack]:
    """The text model's blocks, or an encoder's and then a decoder's. Each is the list nearest to that module."""
    lists = block_lists(model)
    if not lists:
        raise InputError("The model has no list of blocks.", "Quantize it with `graph_quantize`.", where)
    names = {module: name for name, module in model.named_modules()}
    anchors: dict[str | None, torch.nn.Module] = {None: model.get_input_embeddings()}
    if model.config.is_encoder_decoder:
        anchors = {ENCODER: model.get_encoder(), DECODER: model.get_decoder()}
    stacks = []
    for component, anchor in anchors.items():
        around = set(_ancestors(names[anchor]))
        nearest = max(lists, key=lambda name: (len(around.intersection(_ancestors(name))), len(lists[name])))
        stacks.append(Stack(component, tuple(f"{nearest}.{index}" for index in range(len(lists[nearest])))))
    return stacks


def layers_of(model: PreTrainedModel, stacks: list[Stack]) -> list[LinearLayer]:
    component_of = {block: stack.component for stack in stacks for block in stack.blocks}
    uses = Counter(id(tensor) for _, tensor in model.named_parameters(remove_duplicate=False))
    readers = _encoder_readers(model) if model.config.is_encoder_decoder else set()
    routers = set(_routers(model))
    layers = []
    for path, module in model.named_modules():
        block = next((name for name in _ancestors(path) if name in component_of), None)
        component = component_of[block] if block else stacks[-1].component
        if module in readers or (not block and component and module in model.get_encoder().modules()):
            component = ENCODER  # its graph computes cross-attention's keys and values, once
        for leaf, weight in ({"weight": module.weight} if module in routers else _matrices(module)).items():
            obstacles = {ROUTER: module in routers, TIED: uses[id(weight)] > 1, INDEXER: "indexer" in path.split(".")}
            obstacle = next((reason for reason, applies in obstacles.items() if applies), None)
            is_conv1d = isinstance(module, Conv1D)
            outputs, inputs = weight.shape[::-1] if is_conv1d else weight.shape[-2:]
            name = path if leaf == "weight" else f"{path}.{leaf}"
            whole = StoredRows(name, None, slice(0, outputs))
            layer = LinearLayer(name, f"{path}.{leaf}", whole, (outputs, inputs), block, component, obstacle, is_conv1d)
            pieces = stored_rows(model, layer.parameter)
            if weight.ndim == 3 and pieces:
                layers += [
                    replace(layer, name=each.name, stored=each, shape=(each.rows.stop - each.rows.start, inputs))
                    for each in pieces
                ]
            elif len(pieces) == 1 and (not is_conv1d or model.config.model_type == "gpt2"):
                layers.append(replace(layer, stored=pieces[0]))
            else:
                layers.append(replace(layer, obstacle=obstacle or LAYOUT))
    fused = Counter(layer.stored.name for layer in layers)
    return [layer if fused[layer.stored.name] == 1 else replace(layer, obstacle=LAYOUT) for layer in layers]


def with_embedding(model: PreTrainedModel, layers: list[LinearLayer]) -> list[LinearLayer]:
    """The layers after the embedding, which stands for a head that shares its weight."""
    table, name = model.get_input_embeddings(), embedding_name(model)
    (stored,) = stored_rows(model, f"{name}.weight")
    own = (layer for layer in layers if model.get_parameter(layer.parameter) is not table.weight)
    return [LinearLayer(name, f"{name}.weight", stored, tuple(table.weight.shape), None, None), *own]


def embedding_name(model: PreTrainedModel) -> str:
    table = model.get_input_embeddings()
    return next(name for name, module in model.named_modules() if module is table)


def table_names(model: PreTrainedModel) -> set[str]:
    """The names of the embedding and the output head."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    return {name for name, module in model.named_modules() if module in tables}


def _ancestors(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(".")[0]


def _matrices(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A linear layer's weight, or routed experts': 3-D parameters that are stacks of real matrices."""
    if isinstance(module, torch.nn.Linear | Conv1D):
        return {"weight": module.weight}
    own = module.named_parameters(recurse=False)
    return {name: each for name, each in own if name != "weight" and each.ndim == 3 and min(each.shape) > 1}


def _routers(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The routers: layers beside some experts, with no more outputs than there are experts."""
    for parent in model.modules():
        counts = [len(each) for child in parent.children() for each in _matrices(child).values() if each.ndim == 3]
        counts += [len(child) for child in parent.children() if isinstance(child, torch.nn.ModuleList)]
        for child in parent.children() if counts and not isinstance(parent, PreTrainedModel) else ():
            for module in child.modules():
                weight = module._parameters.get("weight")
                if weight is not None and weight.ndim == 2 and len(weight) <= max(counts):
                    yield module


def _encoder_readers(model: PreTrainedModel) -> set[torch.nn.Module]:
    """The decoder's layers that read the encoder's output, found by a run on weights that take no memory."""
    decoder, found = model.get_decoder(), set()
    states = torch.zeros(1, 7, model.config.hidden_size)

    def check(module: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        if args[0].shape[:2] == states.shape[:2]:
            found.add(module)

    zeros = {name: torch.zeros(()).expand(each.shape) for name, each in decoder.named_parameters()}
    inputs = {"input_ids": torch.zeros(1, 2, dtype=torch.long), "encoder_hidden_states": states, "use_cache": False}
    with ExitStack() as hooks:
        for module in decoder.modules():
            if isinstance(module, torch.nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(check))
        torch.func.functional_call(decoder, zeros, kwargs=inputs)
    return found
