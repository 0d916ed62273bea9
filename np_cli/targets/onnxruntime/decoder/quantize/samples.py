"""Windows of tokens as the quantizer's samples: each starts a text, and only its logits are judged."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from np_cli.data.samples import Batch, Samples, Tensors
from np_cli.targets.onnxruntime.decoder.session import LOGITS, MASK, PAST, TOKENS


@dataclass(frozen=True)
class TokenSamples:
    windows: np.ndarray  # [windows, length]
    empty_cache: Mapping[str, np.ndarray]
    is_random: bool

    @classmethod
    def of(cls, model: ir.Model, windows: np.ndarray, *, is_random: bool = False) -> "TokenSamples":
        pasts = {str(each.name): each.shape for each in model.graph.inputs if str(each.name).startswith(PAST)}
        sizes = {name: (1, int(str(shape[1])), 0, int(str(shape[3]))) for name, shape in pasts.items() if shape}
        return cls(windows, {name: np.zeros(shape, np.float32) for name, shape in sizes.items()}, is_random)

    def __len__(self) -> int:
        return len(self.windows)

    def batches(self) -> Iterator[Batch]:
        for window in self.windows[:, None]:
            inputs = {TOKENS: window, MASK: np.ones_like(window), **self.empty_cache}
            yield Batch(inputs, 1, token_mask=np.ones(window.shape, bool), judge=_logits)

    def take(self, count: int) -> "TokenSamples":
        return replace(self, windows=self.windows[np.sort(self._shuffled()[:count])])

    def deal(self, hands: int) -> list[Samples]:
        return [replace(self, windows=self.windows[np.sort(self._shuffled()[hand::hands])]) for hand in range(hands)]

    def one_token(self) -> Batch:
        """What a step of decoding costs is the time to read the weights, which a long window hides."""
        return next(replace(self, windows=self.windows[:, :1]).batches())

    def _shuffled(self) -> np.ndarray:
        return np.random.default_rng(0).permutation(len(self))


def _logits(outputs: Tensors) -> Tensors:
    return {LOGITS: outputs[LOGITS]}
