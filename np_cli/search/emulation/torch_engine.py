"""The `torch` engine: the same numbers as in vLLM, computed by transformers on a CPU or one GPU."""

from pathlib import Path

import torch

from np_cli.data.tokens import TextTokenizer
from np_cli.machine.devices import CPU
from np_cli.models.checkpoint.language_model import TransformersModel
from np_cli.search.emulation.experts import multiply
from np_cli.search.emulation.intercept import intercept_cache, intercept_matmuls
from np_cli.search.emulation.taps import Taps
from np_cli.search.emulation.torch_weights import TorchWeights
from np_cli.search.export.source import SourceCheckpoint
from np_cli.search.layout import Group, Matrix
from np_cli.search.mix import Mix

_GPU_BATCH = 8


class TorchEmulator:
    """With `export`, the weights are that export's own, and `taps.follow` completes the model."""

    def __init__(
        self, source: SourceCheckpoint, device: str, trust_code: bool, *, taps_cache: bool, export: Path | None = None
    ) -> None:
        self._layout, self._mix = source.layout, Mix({})
        self._weights = TorchWeights(export or source.folder, device, trust_code)
        self._weights.load()
        self.module, self.taps = self._weights.model, Taps(source)
        intercept_matmuls(self.module, self._layout, self._matmul)
        if taps_cache:
            intercept_cache(self.module, self._layout, self.taps)
        tokenizer = TextTokenizer(source.folder, trust_code=trust_code)
        self.model = TransformersModel(self.module, tokenizer, 1 if device == CPU else _GPU_BATCH)

    def apply(self, mix: Mix) -> None:
        for group in self._layout.groups:
            if mix.mode_of(group) is not self._mix.mode_of(group):
                self._weights.round(group, mix.mode_of(group))
        self.taps.follow(mix)
        self._mix = mix

    def start_observing(self) -> None:
        self.taps.start_observing()

    def stop_observing(self) -> dict[str, float]:
        return self.taps.stop_observing()

    def _matmul(
        self, group: Group, matrix: Matrix, inputs: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor | None
    ) -> torch.Tensor:
        first = matrix if group.is_routed else group.matrices[0]
        return multiply(self.taps(first.name, inputs), weight, ends)
