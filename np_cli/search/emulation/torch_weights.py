"""A transformers model whose weights are read from the files on demand, and rounded as a mode rounds them."""

from collections.abc import Collection
from pathlib import Path

import torch

from np_cli.data.side_files import read_settings
from np_cli.errors import InputError
from np_cli.machine.devices import CHOOSE_CPU, CPU
from np_cli.models.checkpoint.names import place
from np_cli.models.checkpoint.quantized import dequantizing_weights, small_float_layers
from np_cli.models.checkpoint.reading import stored_tensors
from np_cli.models.checkpoint.skeleton import empty_model
from np_cli.search.layout import Group
from np_cli.search.modes import Mode
from np_cli.search.quantizers import emulate_weight, shared_scale


class TorchWeights:
    """The model computes in float32 on a CPU, and in its own type on a GPU."""

    def __init__(self, folder: Path, device: str, trust_code: bool) -> None:
        if device != CPU and not torch.cuda.is_available():
            raise InputError(f"The installed torch cannot use {device}.", CHOOSE_CPU)
        self.model = empty_model(folder, trust_code=trust_code)
        self._files = dequantizing_weights(self.model, folder, small_float_layers(stored_tensors(folder)))
        self.device = device
        self._dtype = torch.float32 if device == CPU else _own_type(folder)
        self._empty = self.model.state_dict(keep_vars=True)
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            if name not in self._empty:
                place(self.model, name, buffer.to(device))

    def load(self, module: str = "", without: Collection[str] = ()) -> None:
        loaded: dict[int, torch.nn.Parameter] = {}  # tied weights stay one
        skipped = tuple(f"{name}." for name in without)
        for name, empty in self._within(module).items():
            if name.startswith(skipped):
                continue
            if id(empty) not in loaded:
                dtype = self._dtype if isinstance(empty, torch.nn.Parameter) else empty.dtype
                loaded[id(empty)] = torch.nn.Parameter(self._files.read(name).to(self.device, dtype), False)
            place(self.model, name, loaded[id(empty)])

    def unload(self, module: str = "") -> None:
        for name, empty in self._within(module).items():
            place(self.model, name, empty)

    @torch.no_grad()
    def round(self, group: Group, mode: Mode) -> None:
        """Overwrites a loaded group's weights."""
        for fused in group.fused:
            stored = [self._files.read(matrix.parameter) for matrix in fused]
            held = [self.model.get_parameter(matrix.parameter) for matrix in fused]
            if fused[0].is_transposed:
                stored, held = [each.mT for each in stored], [each.mT for each in held]
            for index in range(fused[0].experts) if group.is_routed else [...]:
                parts = [each[index].to(self.device).float() for each in stored]
                scale = shared_scale(parts, mode)
                for weight, part in zip(held, parts, strict=True):
                    weight[index] = emulate_weight(part, mode, scale)

    def _within(self, module: str) -> dict[str, torch.Tensor]:
        return {name: empty for name, empty in self._empty.items() if not module or name.startswith(f"{module}.")}


def _own_type(folder: Path) -> torch.dtype:
    config = read_settings(folder / "config.json")
    config = (config.get("text_config") or {}) | config
    named = config.get("dtype") or config.get("torch_dtype")
    return {"float32": torch.float32, "float16": torch.float16}.get(str(named), torch.bfloat16)
