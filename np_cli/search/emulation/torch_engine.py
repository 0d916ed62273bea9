"""The `torch` engine: the same numbers as in vLLM, computed by transformers on a CPU or one GPU."""

from functools import cache
from pathlib import Path

import torch

from np_cli.data.tokens import TextTokenizer
from np_cli.errors import InputError
from np_cli.machine.devices import CHOOSE_CPU, CPU
from np_cli.models.checkpoint.compressed import METHOD
from np_cli.models.checkpoint.interleaved_experts import tensors_by_expert
from np_cli.models.checkpoint.language_model import TransformersModel
from np_cli.models.checkpoint.loader import Loader, open_checkpoint
from np_cli.models.checkpoint.quantized import small_float_layers
from np_cli.models.checkpoint.reading import float_type, read_config
from np_cli.search.emulation.experts import multiply
from np_cli.search.emulation.intercept import intercept_cache, intercept_matmuls
from np_cli.search.emulation.taps import Taps
from np_cli.search.layout import Group, WeightMatrix
from np_cli.search.mix import Mix, read_mix
from np_cli.search.modes import PRECISIONS, Mode
from np_cli.search.quantizers import emulate_weight
from np_cli.search.source import SourceCheckpoint
from np_cli.search.weights import MixWeights

_GPU_BATCH = 8


class TorchEmulator:
    """With `export`, it loads that export's weights, and needs only `taps.follow` in place of `apply`."""

    def __init__(
        self, weights: MixWeights, device: str, trust_code: bool, *, taps_cache: bool, export: Path | None = None
    ) -> None:
        source = weights.source
        self._weights, self._layout, self._mix = weights, source.layout, Mix({})
        self._loader = open_weights(export or source.folder, device, trust_code)
        self.module, self.taps = self._loader.model, Taps(source)
        self._loader.load(self.module.state_dict())
        intercept_matmuls(self.module, self._layout, self._matmul)
        if taps_cache:
            intercept_cache(self.module, self._layout, self.taps)
        tokenizer = TextTokenizer(source.folder, trust_code=trust_code)
        self.model = TransformersModel(self.module, tokenizer, 1 if device == CPU else _GPU_BATCH)

    def apply(self, mix: Mix) -> None:
        for group in self._layout.groups:
            if mix.mode_of(group) is not self._mix.mode_of(group):
                self._round(group, mix.mode_of(group))
        self.taps.follow(mix)
        self._mix = mix

    def start_observing(self) -> None:
        self.taps.start_observing()

    def stop_observing(self) -> dict[str, float]:
        return self.taps.stop_observing()

    @torch.no_grad()
    def _round(self, group: Group, mode: Mode) -> None:
        """Overwrites a group's weights with GPTQ's, or with those in the files, rounded."""
        for fused in group.fused:
            held = [self.module.get_parameter(matrix.parameter) for matrix in fused]
            stored = cache(lambda fused=fused: [self._loader.weights.read(matrix.parameter) for matrix in fused])
            for expert in range(fused[0].experts or 1):
                rounded = [self._weights.in_memory(group, matrix, expert, mode) for matrix in fused]
                if rounded[0] is None:
                    parts = [_one(each, fused[0], expert).to(self._loader.device).float() for each in stored()]
                    peak = None if mode is Mode.NATIVE else PRECISIONS[mode].weights.shared_peak(parts)
                    rounded = [emulate_weight(part, mode, peak) for part in parts]
                for weight, values in zip(held, rounded, strict=True):
                    _one(weight, fused[0], expert).copy_(values)

    def _matmul(
        self, group: Group, matrix: WeightMatrix, inputs: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor | None
    ) -> torch.Tensor:
        first = matrix if group.is_routed else group.matrices[0]
        return multiply(self.taps(first.name, inputs), weight, ends)


def _one(parameter: torch.Tensor, matrix: WeightMatrix, expert: int) -> torch.Tensor:
    """A view of one expert's weight, or of a dense layer's, as [outputs, inputs]."""
    weight = parameter[expert] if matrix.experts else parameter
    return weight.T if matrix.is_transposed else weight


def load_searched(checkpoint: Path, folder: Path, device: str = CPU, trust_code: bool = False) -> torch.nn.Module:
    """A model that computes what the search evaluated. `folder` holds a mix for `checkpoint`, or an export of it."""
    mix, export = read_mix(folder), folder if (folder / "config.json").exists() else None
    weights = MixWeights.of_mix(SourceCheckpoint(checkpoint, trust_code), mix, folder)
    emulator = TorchEmulator(weights, device, trust_code, taps_cache=mix.kv_cache is Mode.FP8, export=export)
    (emulator.taps.follow if export else emulator.apply)(mix)
    return emulator.module


def open_weights(folder: Path, device: str, trust_code: bool) -> Loader:
    """A loader that dequantizes: to float32 on a CPU, and to the model's own type on a GPU."""
    if device != CPU and not torch.cuda.is_available():
        raise InputError(f"The installed torch cannot use {device}.", CHOOSE_CPU)
    dtype = torch.float32 if device == CPU else float_type(folder)
    is_described = (read_config(folder).get("quantization_config") or {}).get("quant_method") == METHOD
    layers = None if is_described else small_float_layers(tensors_by_expert(folder))
    return open_checkpoint(folder, layers, device, dtype, trust_code=trust_code)
