"""The names of a decoder graph's tensors, and windows of tokens as its samples, each run with an empty KV cache."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from np_cli.data.card import read_card
from np_cli.data.samples import Batch, Samples, Tensors

TOKENS, MASK, LOGITS = "input_ids", "attention_mask", "logits"
PAST, PRESENT = "past_key_values", "present"
WINDOWS, LENGTH = 2, 128  # of an output check


@dataclass(frozen=True)
class TokenSamples:
    windows: np.ndarray  # [windows, length]
    empty_cache: Mapping[str, np.ndarray]
    is_random: bool

    @classmethod
    def of(cls, folder: Path, windows: np.ndarray | None) -> "TokenSamples":
        """Without windows, there are no samples, and they count as random."""
        pasts = {port.name: port.shape for port in read_card(folder).inputs if port.name.startswith(PAST)}
        sizes = {name: (1, int(str(shape[1])), 0, int(str(shape[3]))) for name, shape in pasts.items() if shape}
        cache = {name: np.zeros(shape, np.float32) for name, shape in sizes.items()}
        return cls(np.zeros((0, 0), np.int64) if windows is None else windows, cache, windows is None)

    def __len__(self) -> int:
        return len(self.windows)

    def batches(self) -> Iterator[Batch]:
        for window in self.windows[:, None]:
            inputs = {TOKENS: window, MASK: np.ones_like(window), **self.empty_cache}
            yield Batch(inputs, 1, token_mask=np.ones(window.shape, bool), judge=_logits)

    def take(self, count: int) -> "TokenSamples":
        return replace(self, windows=self.windows[np.sort(self._shuffled()[:count])])

    def deal(self, folds: int) -> list[Samples]:
        return [replace(self, windows=self.windows[np.sort(self._shuffled()[fold::folds])]) for fold in range(folds)]

    def one_token(self) -> Batch:
        """What a step of decoding costs is the time to read the weights, which a long window hides."""
        return next(replace(self, windows=self.windows[:, :1]).batches())

    def _shuffled(self) -> np.ndarray:
        return np.random.default_rng(0).permutation(len(self))


def _logits(outputs: Tensors) -> Tensors:
    return {LOGITS: outputs[LOGITS]}
