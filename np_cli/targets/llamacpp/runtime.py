"""Any GGUF file in llama.cpp itself, through the C functions that `llama-cpp-python` exposes."""

import ctypes
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from np_cli.data.chat import ChatTemplate
from np_cli.data.tokens import TextTokenizer
from np_cli.errors import InputError, StepError
from np_cli.machine.devices import CPU, cpu_threads
from np_cli.measure.loading import StoredModel
from np_cli.models.language import LocalModel
from np_cli.targets.llamacpp.target import INSTALL

_BATCH = 512  # tokens
_RUN_CHARACTERS = 2**17  # of a long text, tokenized at once
_LOG: deque[str] = deque(maxlen=200)


@cache
def _library() -> Any:
    try:
        import llama_cpp
    except ImportError as error:
        raise InputError("A GGUF file runs in llama.cpp, which is not installed.", INSTALL) from error
    # llama.cpp prints hundreds of lines as it loads a model. They are kept, to say why it could not.
    llama_cpp.np_logger = llama_cpp.llama_log_callback(
        lambda level, text, _: _LOG.append(text.decode(errors="replace"))
    )
    llama_cpp.llama_log_set(llama_cpp.np_logger, None)
    llama_cpp.llama_backend_init()
    return llama_cpp


def _load(owner: object, path: Path, **settings: object) -> Any:
    """The model, which is freed with its owner."""
    llama = _library()
    parameters = llama.llama_model_default_params()
    for name, value in settings.items():
        setattr(parameters, name, value)
    _LOG.clear()
    if not (model := llama.llama_model_load_from_file(bytes(path), parameters)):
        reason = next((line for line in _LOG if re.search("error|invalid|failed", line)), "").partition(": ")[2].strip()
        fix = "Download the file again. If its architecture is new, upgrade llama-cpp-python."
        raise InputError(f"llama.cpp cannot load the file: {reason}", fix, str(path))
    weakref.finalize(owner, llama.llama_model_free, model)
    return model


def _text_of(function: Any, *before: object, after: Sequence[object] = ()) -> bytes | None:
    """Calls a function that fills a buffer, and that returns the size it needs, or minus that, or -1 for nothing."""
    size = 256
    while True:
        buffer = ctypes.create_string_buffer(size)
        if (length := function(*before, buffer, size, *after)) == -1:
            return None
        if 0 <= length < size:
            return buffer.raw[:length]
        size = abs(length) + 1


class GgufTokenizer(TextTokenizer):
    def __init__(self, path: Path) -> None:
        self.folder, self._llama = path, _library()
        llama, self._model = self._llama, _load(self, path, vocab_only=True)
        self._vocabulary = vocabulary = llama.llama_model_get_vocab(self._model)
        self.size = llama.llama_vocab_n_tokens(vocabulary)
        first, start = llama.llama_vocab_eos(vocabulary), llama.llama_vocab_bos(vocabulary)
        ends = (token for token in range(self.size) if llama.llama_vocab_is_eog(vocabulary, token))
        self.end_ids = tuple(sorted(ends, key=lambda token: token != first))
        self.start_id = max(start if start >= 0 else first, 0)
        length = self._setting(f"{self._setting('general.architecture')}.context_length")
        self.max_length = int(length) if length else None

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        data = text.encode()
        tokens = (self._llama.llama_token * (len(data) + 8))()
        count = self._llama.llama_tokenize(self._vocabulary, data, len(data), tokens, len(tokens), special_tokens, True)
        if count < 0:  # each space may become a token of its own
            tokens = (self._llama.llama_token * -count)()
            count = self._llama.llama_tokenize(self._vocabulary, data, len(data), tokens, -count, special_tokens, True)
        return tokens[:count]

    def decode(self, tokens: Sequence[int], *, special_tokens: bool = False) -> str:
        piece, known = self._llama.llama_token_to_piece, (int(each) for each in tokens if each < self.size)
        pieces = (_text_of(piece, self._vocabulary, each, after=(0, special_tokens)) or b"" for each in known)
        return b"".join(pieces).decode(errors="replace")

    @cached_property
    def prefix(self) -> list[int]:
        return [self.start_id] if self._llama.llama_vocab_get_add_bos(self._vocabulary) else []

    def encode_stream(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """A long text is cut before a word, where no token crosses."""
        text = ""
        for piece in pieces:
            text += piece
            while len(text) > _RUN_CHARACTERS:
                cut = text.rfind(" ", 1, _RUN_CHARACTERS) % (_RUN_CHARACTERS + 1)
                yield self.encode(text[:cut], special_tokens=False)
                text = text[cut:]
        yield self.encode(text, special_tokens=False)

    @cached_property
    def template(self) -> ChatTemplate | None:
        source, end = self._setting("tokenizer.chat_template"), self.end_ids[:1]
        named = {"bos_token": [self.start_id], "eos_token": end}
        special = {name: self.decode(tokens, special_tokens=True) for name, tokens in named.items()}
        return ChatTemplate(source, special, str(self.folder)) if source else None

    def _setting(self, key: str) -> str | None:
        value = _text_of(self._llama.llama_model_meta_val_str, self._model, key.encode())
        return None if value is None else value.decode(errors="replace")


class LlamaCppModel(LocalModel):
    def __init__(self, path: Path, device: str = CPU) -> None:
        self._llama = llama = _library()
        on_gpu = device != CPU and llama.llama_supports_gpu_offload()
        super().__init__(GgufTokenizer(path), device if on_gpu else CPU)
        placement = (
            {"n_gpu_layers": 2**16, "main_gpu": int(device.partition(":")[2]), "split_mode": 0} if on_gpu else {}
        )
        self._model = _load(self, path, **placement or {"n_gpu_layers": 0})
        self._batch = llama.llama_batch_init(_BATCH, 0, 1)
        weakref.finalize(self, llama.llama_batch_free, self._batch)
        self._context: Any = None
        self._free_context: Callable[[], object] = lambda: None
        self._room = self._position = 0

    def logits(self, tokens: np.ndarray, last: int | None = None) -> np.ndarray:
        rows = []
        for row in tokens.tolist():
            self._restart(len(row))
            rows.append(self._read(row, last or len(row)))
        return np.stack(rows)

    def greedy(self, tokens: Sequence[int], max_tokens: int) -> Iterator[int]:
        self._restart(len(tokens) + max_tokens)
        for _ in range(max_tokens):
            tokens = [int(self._read(tokens, 1)[0].argmax())]
            yield tokens[0]

    def _restart(self, length: int) -> None:
        """Empties the cache. It is only as large as needed, since a model's whole context may not fit in memory."""
        llama, self._position = self._llama, 0
        if length <= self._room:
            llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
            return
        self._free_context()
        parameters, self._room = llama.llama_context_default_params(), max(_BATCH, 1 << (length - 1).bit_length())
        parameters.n_ctx, parameters.n_batch, parameters.n_ubatch = self._room, _BATCH, _BATCH
        parameters.n_threads = parameters.n_threads_batch = cpu_threads()
        if not (context := llama.llama_init_from_model(self._model, parameters)):
            raise StepError(f"llama.cpp cannot make a context of {self._room} tokens.", "Use shorter windows.")
        self._context, self._free_context = context, weakref.finalize(self, llama.llama_free, context)

    def _read(self, tokens: Sequence[int], last: int) -> np.ndarray:
        """Runs further tokens, and returns the logits of the last ones."""
        batch, found = self._batch, []
        for start in range(0, len(tokens), _BATCH):
            part = tokens[start : start + _BATCH]
            wanted = min(max(start + len(part) - (len(tokens) - last), 0), len(part))
            batch.n_tokens = len(part)
            for at, token in enumerate(part):
                batch.token[at], batch.pos[at], batch.logits[at] = token, self._position + at, at >= len(part) - wanted
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
            if status := self._llama.llama_decode(self._context, batch):
                raise StepError(f"llama.cpp could not run the model (status {status}): {''.join(_LOG)[-200:].strip()}")
            self._position += len(part)
            if wanted:
                logits = self._llama.llama_get_logits(self._context)
                found.append(np.ctypeslib.as_array(logits, (wanted, self.tokenizer.size)).copy())
        return np.concatenate(found) if found[1:] else found[0]


def open_model(model: StoredModel) -> LocalModel:
    assert model.file is not None
    return LlamaCppModel(model.file, model.device)
