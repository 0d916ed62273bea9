"""Loading a checkpoint's weights into its empty model: all of them, or some for a while."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from np_cli.models.checkpoint.compressed import compressed_layers
from np_cli.models.checkpoint.interleaved_experts import restacked, tensors_by_expert
from np_cli.models.checkpoint.names import ModelWeights
from np_cli.models.checkpoint.quantized import EncodedLayer, plain_tensors
from np_cli.models.checkpoint.skeleton import empty_model

_LARGE_TABLE = 1 << 26  # elements; such an embedding or output head stays in its stored type
_HEAD_ROWS = 4096  # converted to float32 at a time


class Loader:
    def __init__(
        self, model: PreTrainedModel, weights: ModelWeights, device: str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        self.model, self.weights, self.device, self._dtype = model, weights, device, dtype
        self._empty = model.state_dict(keep_vars=True)
        weights.require(self._empty)
        for name, buffer in model.named_buffers(remove_duplicate=False):
            if not buffer.is_meta:
                place(model, name, buffer.to(device))

    def names_in(self, module: str) -> list[str]:
        return [name for name in self._empty if name.startswith(f"{module}.")]

    def names_outside(self, modules: Iterable[str]) -> list[str]:
        prefixes = tuple(f"{module}." for module in modules)
        return [name for name in self._empty if not name.startswith(prefixes)]

    def load(self, names: Iterable[str], *, share_tied: bool = True, unconverted: Collection[str] = ()) -> None:
        """Tied weights share their memory, unless the files hold each. The `unconverted` keep their stored types."""
        loaded: dict[object, torch.nn.Parameter] = {}
        for name in names:
            empty = self._empty[name]
            dtype = self._dtype if isinstance(empty, torch.nn.Parameter) else empty.dtype
            key = (id(empty), self.weights.stored_names(name)[0], name in unconverted) if share_tied else name
            if key not in loaded:
                tensor = self.weights.read(name, self.device).to(self.device, None if name in unconverted else dtype)
                loaded[key] = torch.nn.Parameter(tensor, requires_grad=False)
            place(self.model, name, loaded[key])

    def unload(self, names: Iterable[str]) -> None:
        for name in names:
            place(self.model, name, self._empty[name])

    @contextmanager
    def loaded(self, names: Collection[str], *, to_run: bool = False) -> Iterator[None]:
        """Loads weights into a float32 model for a while. A large embedding is converted as it is looked up.

        If they are only `to_run`, and not to change, tied weights are shared, and a large head is converted as it runs.
        """
        head: Any = self.model.get_output_embeddings() if to_run else None
        large = (name for name in names if self._empty[name].numel() > _LARGE_TABLE)
        owners = {name: self.model.get_submodule(name.rpartition(".")[0]) for name in large}
        tables = {name: each for name, each in owners.items() if each is head or isinstance(each, torch.nn.Embedding)}
        with ExitStack() as restore:
            restore.callback(self.unload, names)
            self.load(names, share_tied=to_run, unconverted=tables)
            for table in tables.values():
                if table is not head:
                    restore.enter_context(table.register_forward_hook(lambda module, args, rows: rows.float()))
                elif table.weight.dtype is not torch.float32:
                    restore.enter_context(replacing_forward(table, partial(_project, table)))
            yield


def open_checkpoint(
    folder: Path,
    layers: Mapping[str, EncodedLayer] | None = None,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
    *,
    trust_code: bool = False,
) -> Loader:
    """A loader with nothing loaded yet, which dequantizes these layers: by default, all that config.json describes."""
    model = empty_model(folder, trust_code=trust_code)
    layers = compressed_layers(folder) if layers is None else layers
    encoded = {f"{name}.weight": layer for name, layer in layers.items()}
    tensors = restacked(folder, {**plain_tensors(tensors_by_expert(folder), layers), **encoded})
    return Loader(model, ModelWeights(model, tensors, str(folder)), device, dtype)


def dequantized_model(
    folder: Path,
    layers: Mapping[str, EncodedLayer] | None = None,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
    *,
    trust_code: bool = False,
) -> torch.nn.Module:
    """The whole model with plain layers, whose weights are the levels times their scales. Activations stay float."""
    loader = open_checkpoint(folder, layers, device, dtype, trust_code=trust_code)
    loader.load(loader.model.state_dict())
    return loader.model


def place(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Puts a tensor where the parameter or buffer `name` is, whatever device that was on."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    if leaf in module._buffers:
        tensor = tensor.data
    elif not isinstance(tensor, torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, requires_grad=False)
    setattr(module, leaf, tensor)


@contextmanager
def replacing_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own:
            module.forward = own


def _project(head: torch.nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    def part(hidden: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return hidden @ rows.float().T

    # A backward pass converts the rows again, or all of them would be kept in float32.
    run = partial(checkpoint, part, use_reentrant=False) if hidden.requires_grad else part
    logits = torch.cat([run(hidden, rows) for rows in head.weight.split(_HEAD_ROWS)], dim=-1)
    return logits if head.bias is None else logits + head.bias
