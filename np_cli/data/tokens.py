"""A language model's tokenizer and chat template, read from its folder without importing transformers."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from np_cli.data.card import TOKENIZER_FILE
from np_cli.data.chat import ChatTemplate
from np_cli.data.side_files import read_settings
from np_cli.errors import InputError

_PIECE_CHARACTERS = 2**16
_OVERLAP_CHARACTERS = 2**10  # farther than a cut can change the tokens around it
_NO_TOKENIZER = "Save it in the model's folder with `tokenizer.save_pretrained`."


class TextTokenizer:
    def __init__(self, folder: Path, *, trust_code: bool = False) -> None:
        self.folder = folder
        self._tokenizer = _load(folder, trust_code)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.size: int = self._tokenizer.get_vocab_size(with_added_tokens=False)
        self._settings = read_settings(folder / "special_tokens_map.json")
        self._settings |= read_settings(folder / "tokenizer_config.json")
        self._special = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in self._settings.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        config = read_settings(folder / "config.json")
        config |= config.get("text_config") or {}
        listed = read_settings(folder / "generation_config.json").get("eos_token_id", config.get("eos_token_id"))
        ends = [self._id("eos_token"), *(listed if isinstance(listed, list) else [listed])]
        self.end_ids = tuple(dict.fromkeys(each for each in ends if each is not None))  # each ends an answer
        self.start_id: int = next(each for each in (self._id("bos_token"), *self.end_ids, 0) if each is not None)
        positions = (config.get(key) for key in ("max_position_embeddings", "n_positions", "n_ctx"))
        self.max_length: int | None = next(filter(None, positions), None)  # of the model beside it

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=special_tokens).ids

    def decode(self, tokens: Sequence[int], *, special_tokens: bool = False) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=not special_tokens)

    @cached_property
    def prefix(self) -> list[int]:
        """What the tokenizer puts before every text: Llama's and Gemma's start token, and nothing for GPT-2."""
        encoding = self._tokenizer.encode("a")
        return encoding.ids[: next((at for at, text in enumerate(encoding.sequence_ids) if text is not None), 0)]

    def encode_stream(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """The tokens of the joined pieces, without special ones, in bounded memory. Neighbouring runs overlap."""
        text, done = "", 0  # the tokens that start before `done` have been given
        for piece in pieces:
            for at in range(0, len(piece), _PIECE_CHARACTERS):
                text += piece[at : at + _PIECE_CHARACTERS]
                if len(text) - done >= _PIECE_CHARACTERS:
                    tokens, until = self._starts(text), len(text) - _OVERLAP_CHARACTERS
                    yield [token for start, token in tokens if done <= start < until]
                    kept = max((start for start, _ in tokens if start <= until - _OVERLAP_CHARACTERS), default=0)
                    kept = max(kept, until - 2 * _OVERLAP_CHARACTERS)
                    text, done = text[kept:], until - kept
        yield [token for start, token in self._starts(text) if start >= done]

    @property
    def has_chat_template(self) -> bool:
        return self.template is not None

    def chat(
        self, messages: Sequence[Mapping[str, object]], *, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """The conversation as the model reads it, special tokens included."""
        if self.template is None:
            raise InputError("The model has no chat template.", "Give it plain text.", str(self.folder))
        return self.template.render(messages, add_generation_prompt=add_generation_prompt, **variables)

    def rules(self) -> dict[str, Any]:
        """The contents of tokenizer.json, which an older format is converted to."""
        return json.loads(self._tokenizer.to_str())

    @cached_property
    def template(self) -> ChatTemplate | None:
        file = self.folder / "chat_template.jinja"
        source = file.read_text(encoding="utf-8-sig") if file.is_file() else self._settings.get("chat_template")
        if isinstance(source, list):
            source = next((each["template"] for each in source if each["name"] == "default"), None)
        return ChatTemplate(source, self._special, str(self.folder)) if source else None

    def _id(self, name: str) -> int | None:
        return self._tokenizer.token_to_id(self._special[name]) if name in self._special else None

    def _starts(self, text: str) -> list[tuple[int, int]]:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return [(start, token) for (start, _), token in zip(encoding.offsets, encoding.ids, strict=True)]


def _load(folder: Path, trust_code: bool) -> Tokenizer:
    try:
        if (folder / TOKENIZER_FILE).is_file():
            return Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        if any(file for pattern in ("vocab.*", "*.model") for file in folder.glob(pattern)):
            from transformers import AutoTokenizer  # it converts the older formats

            return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_code).backend_tokenizer
    except Exception as error:  # the libraries raise nothing narrower
        raise InputError(f"Cannot read the tokenizer: {error}", _NO_TOKENIZER, str(folder)) from error
    raise InputError("The model has no tokenizer.", _NO_TOKENIZER, str(folder))
