"""Translating between a parameter's name in memory and its tensors' names in the files.

They differ most for routed experts: one 3-D parameter in memory is a 2-D tensor for each expert and projection in the
files. transformers' own conversion tables do the translating in both directions.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Protocol

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.pytorch_utils import Conv1D

from np_cli.errors import InputError
from np_cli.models.checkpoint.reading import StoredTensor


class Readable(Protocol):
    def read(self) -> torch.Tensor: ...


@dataclass(frozen=True)
class StoredRows:
    """Some outputs of a weight in memory, which the files hold as the layer `name` (without `.weight`)."""

    name: str
    expert: int | None
    rows: slice


def to_stored(model: PreTrainedModel, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Tensors by their names in memory, as `save_pretrained` would name and split them. Meta tensors will do."""
    if getattr(model, "_weight_conversions", None) is None:  # or each call would walk the whole model for them
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        model._weight_conversions = [entry for entry in conversions if not isinstance(entry, PrefixChange)]
    return revert_weight_conversion(model, dict(tensors))


def stored_rows(model: PreTrainedModel, parameter: str) -> list[StoredRows]:
    """The layers that a weight of [outputs, inputs] or [experts, outputs, inputs] is saved as.

    Empty if it is saved in another way: transposed, fused with another weight, or still in three dimensions.
    A `Conv1D` counts as one layer, though it is [inputs, outputs] in memory and in the files.
    """
    shape = model.get_parameter(parameter).shape
    if isinstance(model.get_submodule(parameter.rpartition(".")[0]), Conv1D):
        shape = shape[::-1]
    row_numbers = torch.arange(torch.Size(shape[:-1]).numel()).reshape(*shape[:-1], 1)
    found = []
    for name, rows in to_stored(model, {parameter: row_numbers}).items():
        if not name.endswith(".weight") or rows.ndim != 2 or rows.shape[1] != 1 or (rows.diff(dim=0) != 1).any():
            return []
        expert, first = divmod(int(rows[0]), shape[-2])
        span = slice(first, first + len(rows))
        found.append(StoredRows(name.removesuffix(".weight"), expert if len(shape) == 3 else None, span))
    return sorted(found, key=lambda piece: (piece.expert or 0, piece.rows.start))


class ModelWeights:
    """A model's parameters by their names in memory, read from the files when asked for, in their stored types."""

    def __init__(
        self, model: PreTrainedModel, stored: Mapping[str, Readable], where: str, *, in_memory: bool = False
    ) -> None:
        """With `in_memory`, the stored tensors have the parameters' own names and shapes."""
        self._model, self._stored, self._where = model, stored, where
        self._expected = model.state_dict(keep_vars=True)
        conversions = [] if in_memory else get_model_conversion_mapping(model)
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        self._converters = {pattern: entry for entry in converters for pattern in entry.source_patterns}
        self._sources: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self._made_with: dict[str, str] = {}  # a tensor that is split on loading is filed under its first part
        prefix = model.base_model_prefix
        for key in sorted(stored, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, self._expected)
            if name not in self._expected and key in self._expected:
                name, pattern = key, None
            self._sources[name].append((key, pattern))
            targets = self._converters[pattern].target_patterns if pattern else [name]
            self._made_with |= {name.replace(targets[0], target): name for target in targets}
        self._tied: dict[int, list[str]] = defaultdict(list)
        for name, tensor in self._expected.items():
            self._tied[id(tensor)].append(name)

    def __contains__(self, name: str) -> bool:
        """Whether the files hold this parameter itself. They may leave out one that is tied to another."""
        return name in self._made_with

    def stored_names(self, name: str) -> list[str]:
        """The tensors in the files that a parameter is made from."""
        return [key for key, _ in self._sources[self._made_with[self._held_as(name)]]]

    def to_stored(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return to_stored(self._model, tensors)

    def unloaded(self) -> list[str]:
        """The tensors in the files that no parameter is made from."""
        used = {key for name in self._expected if name in self for key in self.stored_names(name)}
        return sorted(self._stored.keys() - used)

    def require(self, names: Iterable[str]) -> None:
        for name in names:
            self._held_as(name)

    def read(self, name: str, device: str = "cpu") -> torch.Tensor:
        """One that is stored as it is goes straight to `device`. Others are on the CPU, as making them takes room."""
        name = self._held_as(name)
        first = self._made_with[name]
        key, pattern = self._sources[first][0]
        if pattern is None:
            stored = self._stored[key]
            tensor = stored.read(device) if isinstance(stored, StoredTensor) else stored.read()
        else:
            converter = deepcopy(self._converters[pattern])
            for key, pattern in self._sources[first]:
                converter.add_tensor(first, key, pattern, self._stored[key].read)
            made = converter.convert(first, model=self._model, config=self._model.config)[name]
            tensor = made[0] if isinstance(made, list) else made
        if tensor.shape != self._expected[name].shape:
            problem = f"{name} is {list(tensor.shape)}, but config.json makes it {list(self._expected[name].shape)}."
            raise InputError(problem, "Use the config.json that was saved with these weights.", self._where)
        return tensor

    def _held_as(self, name: str) -> str:
        for candidate in (name, *self._tied[id(self._expected[name])]):
            if candidate in self:
                return candidate
        fix = "Check that the model's files are all there, and that config.json is theirs."
        raise InputError(f"The checkpoint has no weights for {name}.", fix, self._where)


def module_patterns(keys: Collection[str], others: Collection[str]) -> list[str]:
    """`re:` patterns for the outermost modules that hold some of these tensors and none of the `others`.

    They are for layers that only vLLM loads, such as multi-token prediction. Plain names are not enough: vLLM drops
    those under `mtp.` when it renames the main model's layers, and asks for stacked experts one by one.
    """
    shared = {module for key in others for module in _modules_around(key)}
    outermost = (next((module for module in _modules_around(key) if module not in shared), None) for key in keys)
    return [rf"re:{re.escape(module)}(\..*)?$" for module in sorted(set(filter(None, outermost)))]


def _modules_around(key: str) -> Iterator[str]:
    """The names of the modules that hold a tensor, from the outermost in."""
    return (key[: dot.start()] for dot in re.finditer(r"\.", key))
