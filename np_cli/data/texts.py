"""A table of texts, tokenized as the model's own tokenizer would, without importing transformers."""

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
from tokenizers import Encoding, Tokenizer

from np_cli.data.card import TOKENIZER_FILE, ModelCard, Port, Tokenizing
from np_cli.data.descriptions import DataSource, Task
from np_cli.data.labels import Labeller, model_classes
from np_cli.data.reader import Sample, describe, fixed_size
from np_cli.data.samples import IGNORED_LABEL
from np_cli.data.tables import columns_block, open_table
from np_cli.errors import InputError

# What an input holds, by its name; the first match wins.
_ROLES = {"mask": "mask", "type|segment": "segments", "position": "positions", "": "ids"}


def text_roles(inputs: Sequence[Port]) -> dict[str, str] | None:
    """What each input holds, or None if these are not the inputs of a text model."""
    roles = {
        port.name: next(role for pattern, role in _ROLES.items() if re.search(pattern, port.name.lower()))
        for port in inputs
    }
    ids = [port for port in inputs if roles[port.name] == "ids"]
    flat = all(port.shape is None or len(port.shape) == 2 for port in inputs)
    return roles if flat and len(ids) == 1 and "int" in ids[0].dtype else None


class Encoder:
    """From texts to one model's inputs."""

    def __init__(self, inputs: Sequence[Port], settings: Tokenizing | None, folder: Path) -> None:
        roles = text_roles(inputs)
        if roles is None:
            problem = f"Text needs a model that reads token ids, and this takes {', '.join(map(describe, inputs))}."
            raise InputError(
                problem, "Give images to an image model, and a .npz file keyed by input name to any other."
            )
        if settings is None:
            raise InputError(
                "The model does not say how text becomes tokens, and np never guesses.",
                "Give `model` as a mapping with its `path` and this line, naming its own tokenizer:\n"
                "    preprocess: {tokenizer: <hub id or folder>, max_length: 128}",
            )
        self._inputs, self._roles, self._settings = inputs, roles, settings
        self.fixed_length = next((size for port in inputs if (size := fixed_size(port, 1))), None)
        try:
            self._tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"Cannot read the tokenizer: {error}", "Save or download it again.") from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        if limits := [limit for limit in (settings.max_length, self.fixed_length) if limit]:
            self._tokenizer.enable_truncation(min(limits), direction="left" if settings.truncate_left else "right")

    def encode(self, text: str | list[str], pair: str | None = None) -> Encoding:
        if self._settings.lower_case and isinstance(text, str):
            text, pair = text.lower(), pair and pair.lower()
        return self._tokenizer.encode(text, pair, is_pretokenized=isinstance(text, list))

    def sample(self, encoding: Encoding, where: str, label: np.ndarray | None = None) -> Sample:
        count = len(encoding.ids)
        values = {"ids": encoding.ids, "mask": [1] * count, "segments": encoding.type_ids, "positions": range(count)}
        inputs = {port.name: np.array(values[self._roles[port.name]], port.dtype) for port in self._inputs}
        sample = Sample(where, inputs, label, np.ones(count, bool))
        return self.padded(sample, self.fixed_length) if self.fixed_length else sample

    def padded(self, sample: Sample, length: int) -> Sample:
        assert sample.token_mask is not None
        missing = length - len(sample.token_mask)

        def pad(array: np.ndarray, value: int) -> np.ndarray:
            return np.pad(array, (missing, 0) if self._settings.pad_left else (0, missing), constant_values=value)

        inputs = {
            name: pad(array, self._settings.pad_id if self._roles[name] == "ids" else 0)
            for name, array in sample.inputs.items()
        }
        label = pad(sample.label, IGNORED_LABEL) if sample.label is not None and sample.label.ndim else sample.label
        return Sample(sample.where, inputs, label, pad(sample.token_mask, False))


class TextReader:
    def __init__(self, source: DataSource, card: ModelCard, encoder: Encoder, labelled: bool) -> None:
        self._table = table = open_table(source.path, source.columns)
        self._encoder = encoder
        self._count = sum(1 for _ in table.rows())
        self._labeller = Labeller(source.label_map, model_classes(card.labels), card.class_count) if labelled else None
        by_token = card.text is not None and bool(card.text.token_outputs)
        self._by_word = card.task is Task.TOKEN_CLASSIFICATION or (card.task is None and by_token)
        if labelled and table.label is None:
            problem = f"A metric needs labels, and np cannot tell which column holds them: {', '.join(table.names)}."
            raise InputError(problem, columns_block(source.path, table.rows, table.text, None), str(source.path))

    def __len__(self) -> int:
        return self._count

    def read(self, indices: Sequence[int]) -> Iterator[Sample]:
        rows, position = self._table.rows(), 0
        for index in indices:
            where, values = next(islice(rows, index - position, None))
            position = index + 1
            yield self._sample(where, values)

    def _sample(self, where: str, values: dict[str, object]) -> Sample:
        table = self._table
        text = _text(values, table.text, where)
        pair = None if table.text_pair is None else _text(values, table.text_pair, where)
        if pair is not None and (isinstance(text, list) or isinstance(pair, list) or self._by_word):
            raise InputError("Words with a label each cannot have a second text.", "Set `text_pair: null`.", where)
        if self._by_word and table.label and isinstance(text, str):
            text = [str(word) for word in _as_list(text)]
        encoding = self._encoder.encode(text, pair if isinstance(pair, str) else None)
        if self._labeller is None or table.label is None:
            return self._encoder.sample(encoding, where)
        label = values.get(table.label)
        if not self._by_word:
            return self._encoder.sample(encoding, where, np.array(self._number(label, where)))
        tags = _as_list(label)
        if len(tags) != len(text):
            problem = f"The sample has {len(text)} words and {len(tags)} labels."
            raise InputError(problem, "Give one label for each word.", where)
        numbers = [IGNORED_LABEL if str(tag) == str(IGNORED_LABEL) else self._number(tag, where) for tag in tags]
        words = encoding.word_ids
        starts = (word if word != before else None for word, before in zip(words, [None, *words], strict=False))
        token_labels = np.array([IGNORED_LABEL if word is None else numbers[word] for word in starts])
        return self._encoder.sample(encoding, where, token_labels)

    def _number(self, label: object, where: str) -> int:
        assert self._labeller and self._table.label
        if isinstance(label, list):
            fix = "Give one class a sample. For a label a word, set the model's `task: token-classification`."
            raise InputError("The label is a list.", fix, where)
        if label is not None and str(label).strip() and not self._labeller.knows(label):
            column = (values.get(self._table.label) for _, values in islice(self._table.rows(), 10_000))
            others = (each for cell in column if cell for each in (_as_list(cell) if self._by_word else [cell]))
            raise self._labeller.unknown([label, *others], where)
        return self._labeller.number(label, where)


def _text(values: dict[str, object], column: str, where: str) -> str | list[str]:
    value = values.get(column)
    if isinstance(value, list) and value and all(isinstance(word, str) for word in value):
        text: str | list[str] = value
    elif isinstance(value, str | int | float) and str(value).strip():
        text = str(value)
    else:
        raise InputError(f"The sample has no text under '{column}'.", "Fill it in, or remove the row.", where)
    if re.search("[\ud800-\udfff]", "".join(text)):
        raise InputError("The text holds half of a character (a lone surrogate).", "Remove that \\u escape.", where)
    return text


def _as_list(value: object) -> list[object]:
    """A list as it is, as pandas writes one into a CSV cell, or with spaces between its items."""
    if isinstance(value, list):
        return value
    text = "" if value is None else str(value).strip()
    if re.match(r"\[(['\"]|-?\d+(,|\]$))", text) and not re.match(r"\['[^']*' '", text):
        with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            return list(ast.literal_eval(text))
    return list(text.split())
