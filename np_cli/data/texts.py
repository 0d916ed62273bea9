"""A table of texts, tokenized as the model's own tokenizer would, without importing transformers."""

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from tokenizers import Encoding, Tokenizer

from np_cli.data.card import TOKENIZER_FILE, ModelCard, Port, Tokenizing
from np_cli.data.class_names import ClassList, ModelClasses, model_classes
from np_cli.data.descriptions import DataSource, Task
from np_cli.data.label_vectors import VectorLabeller, are_vectors
from np_cli.data.labels import Labeller
from np_cli.data.reader import Sample, describe, fixed_size
from np_cli.data.rows import class_label_names, rows_at
from np_cli.data.samples import IGNORED_LABEL
from np_cli.data.tables import check_second_text, columns_block, open_table
from np_cli.data.text_tasks import answer_texts, answers, masked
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
            fix = "Give images to an image model, and a .npz file keyed by input name to any other."
            raise InputError(problem, fix)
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

    def encode(self, text: str | list[str], pair: str | list[str] | None = None) -> Encoding:
        if self._settings.lower_case and isinstance(text, str):
            text, pair = text.lower(), pair.lower() if isinstance(pair, str) else pair
        return self._tokenizer.encode(text, pair, is_pretokenized=isinstance(text, list))

    def sample(
        self,
        encoding: Encoding,
        where: str,
        label: np.ndarray | None = None,
        by_token: bool = False,
        ids: np.ndarray | None = None,
    ) -> Sample:
        """`ids` stand in for the encoding's own."""
        count = len(encoding.ids)
        values = {"mask": [1] * count, "segments": encoding.type_ids, "positions": range(count)}
        values["ids"] = encoding.ids if ids is None else ids.tolist()
        inputs = {port.name: np.array(values[self._roles[port.name]], port.dtype) for port in self._inputs}
        sample = Sample(where, inputs, label, np.ones(count, bool), is_labelled_by_token=by_token)
        return self.padded(sample, self.fixed_length) if self.fixed_length else sample

    def padded(self, sample: Sample, length: int) -> Sample:
        assert sample.token_mask is not None
        missing = length - len(sample.token_mask)

        def pad(array: np.ndarray, value: int) -> np.ndarray:
            ends = (missing, 0) if self._settings.pad_left else (0, missing)
            return np.pad(array, [ends, *[(0, 0)] * (array.ndim - 1)], constant_values=value)

        inputs = {
            name: pad(array, self._settings.pad_id if self._roles[name] == "ids" else 0)
            for name, array in sample.inputs.items()
        }
        label = sample.label
        if label is not None and sample.is_labelled_by_token:
            label = pad(label, IGNORED_LABEL)
        return replace(sample, inputs=inputs, label=label, token_mask=pad(sample.token_mask, False))


class TextReader:
    def __init__(self, source: DataSource, card: ModelCard, folder: Path, encoder: Encoder, labelled: bool) -> None:
        self._table = table = open_table(source.path, source.columns, task=card.task)
        self._encoder = encoder
        # An embedding model reads a query and its passage one at a time, unless the user named them as a pair.
        self._texts_a_row = (
            2 if card.task is Task.EMBEDDINGS and table.text_pair and not source.columns.text_pair else 1
        )
        self._count = self._texts_a_row * sum(1 for _ in table.rows())
        self._mask_id = card.text.mask_id if card.text and card.task is Task.FILL_MASK else None
        self._is_labelled, self._has_answers = labelled, labelled and card.task is Task.QUESTION_ANSWERING
        by_token = card.text is not None and bool(card.text.token_outputs)
        self._by_word = card.task is Task.TOKEN_CLASSIFICATION or (card.task is None and by_token)
        self.warnings = [] if self._by_word else check_second_text(table, source.columns)
        labelled = labelled and self._mask_id is None  # a text's own tokens are its labels
        if self._has_answers and table.text_pair is None:
            fix = "Call the columns `question` and `context`, or name them as `text` and `text_pair` under `columns`."
            raise InputError("Each question needs its context.", fix, str(source.path))
        if labelled and table.label is None:
            problem = f"A metric needs labels, and np cannot tell which column holds them: {', '.join(table.names)}."
            known = replace(source.columns, text=table.text, text_pair=table.text_pair or source.columns.text_pair)
            fix = columns_block(table.rows, known, needs_label=True)
            raise InputError(problem, fix, str(source.path))
        cells = (values.get(table.label or "") for _, values in table.rows())
        self._may_be_unanswered = self._has_answers and not all(map(answer_texts, cells))
        has_classes = labelled and not self._has_answers
        self._labeller = self._open_labels(source, model_classes(card, folder)) if has_classes else None
        self.warnings += self._labeller.warnings if self._labeller else []

    def __len__(self) -> int:
        return self._count

    def read(self, indices: Sequence[int]) -> Iterator[Sample]:
        table, rows = self._table, [index // self._texts_a_row for index in indices]
        for index, (where, values) in zip(indices, rows_at(table.rows(), rows), strict=True):
            texts = [_text(values, column, where) for column in (table.text, table.text_pair) if column is not None]
            if self._texts_a_row > 1:
                texts = [texts[index % self._texts_a_row]]
            yield self._sample(where, values, *texts)

    def _sample(
        self, where: str, values: dict[str, object], text: str | list[str], pair: str | list[str] | None = None
    ) -> Sample:
        table = self._table
        if pair is not None and self._by_word:
            fix = "Put all the words that the model reads in one column, and set `text_pair: null`."
            raise InputError("Words with a label each cannot have a second text.", fix, where)
        if pair is not None and isinstance(text, list) != isinstance(pair, list):
            raise InputError("One text of the pair is a list, and the other is not.", "Write both as text.", where)
        if self._by_word and table.label and isinstance(text, str):
            text = [str(word) for word in _as_list(text)]
        encoding = self._encoder.encode(text, pair)
        if self._mask_id is not None:
            ids, tokens = masked(encoding, self._mask_id)
            return self._encoder.sample(encoding, where, tokens if self._is_labelled else None, True, ids)
        if self._has_answers:
            right = answers(values.get(table.label or ""), str(pair), encoding, self._may_be_unanswered)
            return replace(self._encoder.sample(encoding, where), reference=right)
        if self._labeller is None:
            return self._encoder.sample(encoding, where)
        cell = self._label_cell(values)
        if self._by_word and len(cell) != len(text):
            problem = f"The sample has {len(text)} words and {len(cell)} labels."
            raise InputError(problem, "Give one label for each word.", where)
        if isinstance(self._labeller, Labeller) and cell.ndim and not self._by_word:
            raise InputError(
                f"The label is a list of {len(cell)}, which is neither one class nor one value for each class.",
                "Give each sample its class, or a 0 or 1 for each of the model's classes. If the model gives a class "
                "for each word, set its `task: token-classification`.",
                where,
            )
        label, mapping = self._labeller.read(cell, where)
        if self._by_word:
            label = _by_token(label, encoding.word_ids)
        return replace(self._encoder.sample(encoding, where, label, self._by_word), label_mapping=mapping)

    def _open_labels(self, source: DataSource, model: ModelClasses) -> Labeller | VectorLabeller:
        def cells() -> Iterator[tuple[str, np.ndarray]]:
            return ((where, self._label_cell(values)) for where, values in self._table.rows())

        names = class_label_names(self._table.path, self._table.label)
        model = replace(model, score_axes=2 if self._by_word else 1)
        if not names and any(are_vectors(cell.shape, model) for _, cell in islice(cells(), 1)):
            return VectorLabeller(model, source.label_map, cells())
        own = ClassList("the file's class names", [(name,) for name in names]) if names else None
        values = (value for _, cell in cells() for value in cell.ravel().tolist())
        labeller = Labeller(model, source.label_map, values, own, numbered_by_list=own is not None)
        labeller.require_labels(str(source.path))
        return labeller

    def _label_cell(self, values: dict[str, object]) -> np.ndarray:
        label = values.get(self._table.label or "")
        if self._by_word:
            return np.array(_as_list(label), object)
        if isinstance(label, str) and re.fullmatch(r"\s*\[[-+\d.eE,\s]+\]\s*", label):  # as pandas writes a vector
            label = re.findall(r"[^][,\s]+", label)
        return np.array(label, object).squeeze()


def _by_token(labels: np.ndarray, words: Sequence[int | None]) -> np.ndarray:
    """Each word's label at its first token."""
    by_token = np.full((len(words), *labels.shape[1:]), IGNORED_LABEL)
    for token, (word, before) in enumerate(zip(words, [None, *words], strict=False)):
        if word is not None and word != before:
            by_token[token] = labels[word]
    return by_token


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
