"""A decoder graph of any size, as its output check runs it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from np_cli.data.card import MODEL_FILE
from np_cli.machine.devices import CPU
from np_cli.models.decoder import LOGITS, MASK, PAST, PRESENT, TOKENS
from np_cli.models.onnx.blocks import BlockSession, fits_in_memory
from np_cli.models.onnx.files import input_specs, load_graph
from np_cli.targets.onnxruntime.decoder.session import GENAI_FILE, DecoderSession, cache_sizes, read_sizes


class DecoderInBlocks:
    """For a graph that does not fit in memory. It reads a given text, and would be far too slow to write one."""

    def __init__(self, folder: Path, device: str = CPU) -> None:
        self.context, self.vocabulary, head_size = read_sizes(folder / GENAI_FILE)
        self._cache = cache_sizes(input_specs(load_graph(folder / MODEL_FILE)), head_size)
        self._session = BlockSession(folder / MODEL_FILE, device)

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        return self._read([tokens])[0]

    def decode(self, pieces: Sequence[np.ndarray]) -> np.ndarray:
        """As DecoderSession's."""
        return np.stack([logits[:, -1] for logits in self._read(pieces)], axis=1)

    def _read(self, pieces: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows, ends = len(pieces[0]), np.cumsum([piece.shape[1] for piece in pieces])
        calls = [
            {TOKENS: piece.astype(np.int64), MASK: np.ones((rows, end), np.int64)}
            for piece, end in zip(pieces, ends, strict=True)
        ]
        calls[0] |= {name: np.zeros((rows, heads, 0, size), np.float32) for name, (heads, size) in self._cache.items()}
        state = {name: name.replace(PAST, PRESENT) for name in self._cache}
        return [outputs[LOGITS] for outputs in self._session.run_all(calls, state)]


Decoder = DecoderSession | DecoderInBlocks


def open_decoder(folder: Path, device: str = CPU) -> Decoder:
    return (DecoderSession if fits_in_memory(folder / MODEL_FILE) else DecoderInBlocks)(folder, device)
