"""Windows of tokens for a language model, cut from the start of a text. Only as much is read as they need."""

import io
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal, cast

import numpy as np

from np_cli.data.conversations import SPEAKERS
from np_cli.data.delimited import open_text
from np_cli.data.descriptions import Columns, DataSource
from np_cli.data.formats import DataFormat, data_format
from np_cli.data.rows import open_rows
from np_cli.data.tables import check_second_text, find_column, open_table
from np_cli.data.tokens import TextTokenizer
from np_cli.errors import InputError

Share = Literal["whole", "calibration", "evaluation"]
"""When one text serves both purposes, its first quarter calibrates, and the rest evaluates."""

MAX_CALIBRATION_CHARACTERS = 2**22  # of a text that is split
_READ_CHARACTERS = 2**16
_SPREAD_TOKENS = 2**20  # tokenizing them takes a few seconds
# Alpaca's columns, and Dolly's.
_INSTRUCTION, _INPUTS, _OUTPUTS = "instruction", ("input", "context"), ("output", "response")
_TEXT_NAMES = ("text", "content", "messages", "conversations", "conversation", "sentence", "prompt", "document")


def token_windows(
    source: DataSource, tokenizer: TextTokenizer, length: int, count: int, share: Share = "whole"
) -> np.ndarray:
    """The first `count` windows of `length` tokens, as int64 [windows, tokens]; a negative count takes them all.

    A short text gives fewer, and one shorter than a window gives one short window. No window is longer than the model
    reads, and each begins with the start token if the tokenizer adds one.
    """
    windows = cut_windows(_shared(source, tokenizer, share), tokenizer, length, count)
    if windows is None:
        problem = "The data set holds no text." if share == "whole" else "The text is too short to be split in two."
        raise InputError(problem, "Add some, or check the path.", str(source.path))
    return windows


def spread_windows(
    source: DataSource, tokenizer: TextTokenizer, length: int, count: int, spare: int, share: Share = "whole"
) -> tuple[np.ndarray, np.ndarray]:
    """`count` windows, and up to `spare` others. Neighbours share their subject, so both are spread over the text.

    They come from about its first million tokens.
    """
    read = count if count < 0 else max(count + spare, _SPREAD_TOKENS // min(length, tokenizer.max_length or length))
    windows = token_windows(source, tokenizer, length, read, share)
    chosen = _evenly(len(windows) if count < 0 else min(count, len(windows)), len(windows))
    # Those midway between two chosen ones have the least in common with them.
    midway = np.setdiff1d((chosen + np.append(chosen[1:], len(windows))) // 2, chosen)
    others = midway if len(midway) >= spare else np.setdiff1d(np.arange(len(windows)), chosen)
    return windows[chosen], windows[others[_evenly(min(spare, len(others)), len(others))]]


def _evenly(count: int, among: int) -> np.ndarray:
    return np.arange(count) * among // max(count, 1)


def cut_windows(pieces: Iterable[str], tokenizer: TextTokenizer, length: int, count: int) -> np.ndarray | None:
    """As `token_windows`, from the joined pieces. None if they hold too little to predict a token."""
    prefix = np.array(tokenizer.prefix, np.int64)
    body = max(min(length, tokenizer.max_length or length) - len(prefix), 1)
    runs, found = [], 0
    for run in tokenizer.encode_stream(pieces):
        runs.append(np.array(run, np.int64))
        found += len(run)
        if 0 <= count * body <= found:
            break
    if found < 2:
        return None
    body = min(body, found)
    rows = found // body if count < 0 else min(count, found // body)
    return np.hstack([np.tile(prefix, (rows, 1)), np.concatenate(runs)[: rows * body].reshape(rows, body)])


def _shared(source: DataSource, tokenizer: TextTokenizer, share: Share) -> Iterator[str]:
    if share == "whole":
        return _pieces(source, tokenizer)
    cut = sum(map(len, _between(_pieces(source, tokenizer), 0, 4 * MAX_CALIBRATION_CHARACTERS))) // 4
    return _between(_pieces(source, tokenizer), *((0, cut) if share == "calibration" else (cut, None)))


def _between(pieces: Iterable[str], start: int, stop: int | None) -> Iterator[str]:
    at = 0
    for piece in pieces:
        yield piece[max(start - at, 0) : None if stop is None else stop - at]
        at += len(piece)
        if stop is not None and at >= stop:
            return


def _pieces(source: DataSource, tokenizer: TextTokenizer) -> Iterator[str]:
    """Plain text as it is, or a table's rows with an empty line between them. Every line ends in a line feed."""
    path = source.path
    if (kind := data_format(path)) is not DataFormat.TABLE:
        fix = "Give a .txt file, or a .csv, .tsv, .jsonl or .parquet table of texts."
        raise InputError(f"A language model reads text, and this holds {kind}.", fix, str(path))
    if path.suffix.lower() == ".txt":
        if source.columns != Columns():
            raise InputError("`columns` applies to tables, and this is plain text.", "Remove it.", str(path))
        with open_text(path) as file:
            cast(io.TextIOWrapper, file).reconfigure(newline=None)
            yield from iter(partial(file.read, _READ_CHARACTERS), "")
        return
    gap = ""
    for where, cells in _instructions(source) or _text_cells(source):
        if (text := "\n".join(filter(None, (_text(cell, tokenizer, where) for cell in cells)))).strip():
            yield gap + re.sub("\r\n?", "\n", text)
            gap = "\n\n"


def _text_cells(source: DataSource) -> Iterator[tuple[str, list[object]]]:
    table = open_table(source.path, source.columns, _TEXT_NAMES)
    check_second_text(table, source.columns, by_name_only=True)  # a corpus has titles and other notes beside its text
    for where, values in table.rows():
        if table.text not in values:
            raise InputError(f"The row has no '{table.text}'.", "Fill it in, or remove the row.", where)
        yield where, [values.get(column) for column in (table.text, table.text_pair) if column]


def _instructions(source: DataSource) -> Iterator[tuple[str, list[object]]] | None:
    """Each row of a table in Alpaca's form as a conversation. None for any other table."""
    if source.columns != Columns():
        return None
    names, rows = open_rows(source.path, (*_TEXT_NAMES, _INSTRUCTION))
    find = partial(find_column, str(source.path), names, None)
    if not (find([_INSTRUCTION]) and find(_OUTPUTS)) or find(_TEXT_NAMES):
        return None
    columns = {part: name for part in (_INSTRUCTION, *_INPUTS, *_OUTPUTS) if (name := find([part]))}

    def message(role: str, values: dict[str, object], *parts: str) -> dict[str, str]:
        cells = (values.get(columns[part]) for part in parts if part in columns)
        return {"role": role, "content": "\n\n".join(str(cell) for cell in cells if cell not in (None, ""))}

    return (
        (where, [[message("user", values, _INSTRUCTION, *_INPUTS), message("assistant", values, *_OUTPUTS)]])
        for where, values in rows()
    )


def _text(cell: object, tokenizer: TextTokenizer, where: str) -> str:
    if isinstance(cell, list) and all(isinstance(each, dict) and {"from", "value"} <= each.keys() for each in cell):
        cell = [{"role": SPEAKERS.get(str(each["from"]), each["from"]), "content": each["value"]} for each in cell]
    if isinstance(cell, list) and all(isinstance(each, dict) and "content" in each for each in cell):
        if cell and tokenizer.has_chat_template:
            cell = tokenizer.chat(cell, add_generation_prompt=False)
        else:
            cell = "\n".join(str(message["content"]) for message in cell)
    if not isinstance(cell, str | int | float | None):
        fix = "Give text, or a list of messages that each have a `role` and a `content`."
        raise InputError("The row holds neither text nor a conversation.", fix, where)
    text = "" if cell is None else str(cell)
    if re.search("[\ud800-\udfff]", text):
        raise InputError("The text holds half of a character (a lone surrogate).", "Remove that \\u escape.", where)
    return text
