"""Puts some of a checkpoint's weights into its empty model for a while."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from transformers import PreTrainedModel

from np_cli.models.checkpoint.names import ModelWeights, place
from np_cli.quantize.llm.streams import replacing_forward

_LARGE_TABLE = 1 << 26  # elements; such an embedding or output head stays in its stored type
_HEAD_ROWS = 4096  # converted to float32 at a time


class Loader:
    def __init__(self, model: PreTrainedModel, weights: ModelWeights, device: str) -> None:
        self.model, self.weights, self.device = model, weights, device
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

    @contextmanager
    def loaded(self, names: Iterable[str], *, to_run: bool = False) -> Iterator[None]:
        """In float32, on the device.

        If they are only `to_run`, and not to change, tied weights are one, and a large head is converted as it runs.
        """
        tied: dict[tuple[int, str], torch.Tensor] = {}
        with ExitStack() as restore:
            for name in names:
                restore.callback(place, self.model, name, self._empty[name])
                key = (id(self._empty[name]), self.weights.stored_names(name)[0])
                tensor = tied[key] if to_run and key in tied else self.weights.read(name).to(self.device)
                module = self.model.get_submodule(name.rpartition(".")[0])
                is_large = tensor.numel() > _LARGE_TABLE and tensor.dtype is not torch.float32
                if is_large and isinstance(module, torch.nn.Embedding):
                    restore.enter_context(module.register_forward_hook(lambda module, args, rows: rows.float()))
                elif is_large and to_run and module is self.model.get_output_embeddings():
                    restore.enter_context(replacing_forward(module, partial(_project, module)))
                elif tensor.is_floating_point():
                    tensor = tensor.float()
                place(self.model, name, tensor)
                tied[key] = tensor
            yield


def _project(head: torch.nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    logits = torch.cat([hidden @ rows.float().T for rows in head.weight.split(_HEAD_ROWS)], dim=-1)
    return logits if head.bias is None else logits + head.bias
