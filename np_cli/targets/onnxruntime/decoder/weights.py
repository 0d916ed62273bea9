"""A checkpoint's model whose large weights stay in their files, and its integers by module name."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from np_cli.formats.integer_arrays import IntegerWeight
from np_cli.models.checkpoint.compressed import integer_layers
from np_cli.models.checkpoint.loader import open_checkpoint, place
from np_cli.models.checkpoint.names import stored_rows
from np_cli.models.checkpoint.quantized import EncodedLayer
from np_cli.targets.onnxruntime.integers import CheckpointLayer, IntegerLinear, store_integers


class LazyModel:
    """Each matrix of `model` is a stand-in that takes no memory. Under `Reading`, the model computes as usual."""

    def __init__(self, folder: Path, *, trust_code: bool = False) -> None:
        self.folder = folder
        loader = open_checkpoint(folder, trust_code=trust_code)
        self.model, self._weights = loader.model, loader.weights
        self._names: dict[int, str] = {}
        self.read = lru_cache(maxsize=2)(self._read)  # experts take turns at two stacked parameters
        empty = self.model.state_dict(keep_vars=True)
        placed: dict[int, torch.Tensor] = {}  # by the empty tensor's identity, so that tied ones stay one
        for name, tensor in empty.items():
            if id(tensor) not in placed and tensor.ndim > 1 and isinstance(tensor, torch.nn.Parameter):
                placed[id(tensor)] = _stand_in(tensor.shape)
                self._names[id(placed[id(tensor)])] = name
            elif id(tensor) not in placed:
                placed[id(tensor)] = self._weights.read(name).to(tensor.dtype)
            place(self.model, name, placed[id(tensor)])

    def name_of(self, tensor: object) -> str | None:
        """The parameter that a tensor stands in for, if it does."""
        return self._names.get(id(tensor))

    def integer_modules(self) -> dict[str, CheckpointLayer]:
        """By module name. A routed expert's projection has no module in memory, and goes by its name in the files."""
        stored = integer_layers(self.folder)
        found = dict(stored)
        for name in self._names.values():
            first, *others = (key.removesuffix(".weight") for key in self._weights.stored_names(name))
            if first in stored and not others and len(stored_rows(self.model, name)) == 1:
                found[name.removesuffix(".weight")] = found.pop(first, stored[first])
        return {name: CheckpointLayer(_kind(layer), partial(_quantized, layer)) for name, layer in found.items()}

    def _read(self, name: str) -> torch.Tensor:
        return self._weights.read(name).float()


class Reading(TorchDispatchMode):
    """Gives each operator the real weights in place of their stand-ins, so that only one is in memory at a time."""

    def __init__(self, source: LazyModel) -> None:
        super().__init__()
        self.source = source

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: object, args: tuple = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, self.real, (args, kwargs or {}))
        return func(*args, **kwargs or {})

    def real(self, tensor: torch.Tensor) -> torch.Tensor:
        name = self.source.name_of(tensor)
        return tensor if name is None else self.source.read(name)


def keep_integers(graph: ir.Model, folder: Path, *, trust_code: bool = False) -> list[str]:
    """Puts a checkpoint's integers into a labelled graph exported from it, and names the modules that got them."""
    layers = LazyModel(folder, trust_code=trust_code).integer_modules()
    return store_integers(graph, layers)


@torch.inference_mode()  # or autograd would take a slice of the real weight for a view of this
def _stand_in(shape: torch.Size) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.zeros(()).expand(shape), requires_grad=False)


def _kind(layer: EncodedLayer) -> tuple[object, ...]:
    scale = layer.input_scale()
    return layer.precision, None if scale is None else scale.item()


def _quantized(layer: EncodedLayer) -> IntegerLinear:
    weight, scale = IntegerWeight(layer.levels().numpy(), layer.scales().numpy(), layer.format), layer.input_scale()
    return IntegerLinear(weight, layer.precision.activation_mode, None if scale is None else np.float32(scale.item()))
