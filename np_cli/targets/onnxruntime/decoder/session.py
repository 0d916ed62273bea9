"""A decoder graph in ONNX Runtime. Its inputs and outputs are those of onnxruntime-genai's own models."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from np_cli.data.card import MODEL_FILE
from np_cli.data.samples import TensorSpec
from np_cli.data.tokens import TextTokenizer
from np_cli.errors import InputError, StepError
from np_cli.machine.devices import CPU
from np_cli.models.decoder import LOGITS, MASK, PAST, PRESENT, TOKENS
from np_cli.models.language import LocalModel
from np_cli.models.onnx.placement import placement, time_operators
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.session import OperatorTime

GENAI_FILE = "genai_config.json"
LOGITS_TO_KEEP = "logits_to_keep"  # optional: only the last so many tokens get logits. Its default, 0, is all
# The name of a node that fails, which the runtime's error quotes. LongRoPE changes every angle past some length.
STALE_CACHE = "the text has outgrown the rotary angles of its cache, so read all of it again with an empty cache"


class DecoderSession(OnnxSession):
    """The graph of a folder with a genai_config.json. It needs no tokenizer."""

    def __init__(self, folder: Path, device: str = CPU, *, threads: int | None = None) -> None:
        super().__init__(folder / MODEL_FILE, device, threads=threads, shapes_repeat=False)
        self.context, self.vocabulary, head_size = read_sizes(folder / GENAI_FILE)
        self._cache = cache_sizes(self.inputs, head_size)
        if {spec.name for spec in self.inputs} != {TOKENS, MASK, *self._cache}:
            problem = f"np runs a decoder whose inputs are {TOKENS}, {MASK} and {PAST}.*, and this one has others."
            raise InputError(problem, "Give np the Hugging Face checkpoint, and it exports one.", str(folder))
        self._can_keep = any(each.name == LOGITS_TO_KEEP for each in self._session.get_overridable_initializers())

    def first_inputs(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        """For `run`: [rows, length] tokens that start a text."""
        return {TOKENS: tokens, MASK: np.ones_like(tokens), **self._buffers(len(tokens), 0)}

    def logits(self, tokens: np.ndarray, last: int | None = None) -> np.ndarray:
        return self.start(tokens.shape[1], len(tokens)).feed(tokens, last or tokens.shape[1])

    def decode(self, pieces: Sequence[np.ndarray]) -> np.ndarray:
        """[rows, pieces, vocabulary]: the logits that follow each piece of a text, in cached decoding."""
        cache = self.start(sum(piece.shape[1] for piece in pieces), len(pieces[0]))
        return np.concatenate([cache.feed(piece) for piece in pieces], axis=1)

    def start(self, capacity: int, rows: int = 1) -> "Cache":
        """An empty cache for that many tokens in each row."""
        if capacity > self.context:
            raise InputError(f"The model reads at most {self.context} tokens, and was asked for {capacity}.")
        return Cache(self, self._buffers(rows, capacity), rows, capacity)

    def greedy(self, tokens: Sequence[int], max_tokens: int) -> Iterator[int]:
        text, capacity = list(tokens), len(tokens) + max(max_tokens - 1, 0)
        cache, cached = self.start(capacity), 0
        for _ in range(max_tokens):
            try:
                logits = cache.feed(np.array([text[cached:]]))
            except StepError as error:
                if STALE_CACHE not in error.problem:
                    raise
                cache = self.start(capacity)
                logits = cache.feed(np.array([text]))
            cached = len(text)
            text.append(int(logits.argmax()))
            yield text[-1]

    def _buffers(self, rows: int, length: int) -> dict[str, np.ndarray]:
        return {name: np.zeros((rows, heads, length, size), np.float32) for name, (heads, size) in self._cache.items()}


class Cache:
    """A past and its present are one buffer, bound once, so a step adds its own keys and values and copies none."""

    def __init__(self, session: DecoderSession, buffers: dict[str, np.ndarray], rows: int, capacity: int) -> None:
        self._session, self.buffers, self._capacity = session, buffers, capacity
        self._binding = session._session.io_binding()
        self._rows, self._length = rows, 0
        self._ones, self._keep = np.ones(rows * capacity, np.int64), np.zeros(1, np.int64)
        for name, buffer in buffers.items():
            self._binding.bind_input(name, *_place(buffer))
            self._binding.bind_output(name.replace(PAST, PRESENT), *_place(buffer))
        if session._can_keep:
            self._binding.bind_input(LOGITS_TO_KEEP, *_place(self._keep))

    def feed(self, tokens: np.ndarray, last: int = 1) -> np.ndarray:
        """Adds [rows, length] tokens, and gives the logits that follow the last few."""
        session, binding, tokens = self._session, self._binding, np.ascontiguousarray(tokens, np.int64)
        self._length += tokens.shape[1]
        if self._length > self._capacity:
            raise ValueError(f"The cache holds {self._capacity} tokens")
        self._keep[0] = last = min(last, tokens.shape[1])
        logits = np.empty((self._rows, last if session._can_keep else tokens.shape[1], session.vocabulary), np.float32)
        binding.bind_input(TOKENS, *_place(tokens))
        binding.bind_input(MASK, *_place(self._ones[: self._rows * self._length].reshape(self._rows, -1)))
        binding.bind_output(LOGITS, *_place(logits))
        try:
            session._session.run_with_iobinding(binding)
        except Exception as error:  # the runtime's errors share no narrower base
            raise StepError(f"The model failed at token {self._length}: {error}") from error
        return logits[:, -last:]


class OnnxDecoder(LocalModel):
    def __init__(self, folder: Path, device: str = CPU, batch_size: int = 1) -> None:
        self._session = session = DecoderSession(folder, device)
        self._one_token = folder / MODEL_FILE, session.first_inputs(np.zeros((1, 1), np.int64)), device
        where = placement(*self._one_token)
        super().__init__(TextTokenizer(folder), where.device, batch_size)
        self.max_length, self.cpu_operators = session.context, where.cpu_operators

    def time_step(self) -> tuple[OperatorTime, ...]:
        """Where the time of decoding goes. It loads the graph a second time."""
        return time_operators(*self._one_token, part="one token, with an empty cache")

    def logits(self, tokens: np.ndarray, last: int | None = None) -> np.ndarray:
        return self._session.logits(tokens, last)

    def greedy(self, tokens: Sequence[int], max_tokens: int) -> Iterator[int]:
        return self._session.greedy(tokens, max_tokens)


def _place(array: np.ndarray) -> tuple[str, int, type, tuple[int, ...], int]:
    """In the host's memory on any device: the runtime has float32 attention only for the CPU."""
    return CPU, 0, array.dtype.type, array.shape, array.ctypes.data


def cache_sizes(inputs: Sequence[TensorSpec], head_size: int) -> dict[str, tuple[int, int]]:
    """For each input of the KV cache, its heads and their size."""
    shapes = {spec.name: spec.shape for spec in inputs if spec.name.startswith(PAST) and spec.shape}
    return {
        name: (int(each[1] or 0), each[3] if isinstance(each[3], int) else head_size) for name, each in shapes.items()
    }


def read_sizes(path: Path) -> tuple[int, int, int]:
    try:
        model = json.loads(path.read_bytes())["model"]
        return int(model["context_length"]), int(model["vocab_size"]), int(model["decoder"]["head_size"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        fix = "Copy the whole folder that `np export` wrote."
        raise InputError(f"Cannot read the decoder's sizes: {error}", fix, str(path)) from error
