"""Which columns of a table hold the text, a second text and the label. Nothing heavy is imported."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from np_cli.data.delimited import Row, fold
from np_cli.data.descriptions import NO_COLUMN, Columns, Task
from np_cli.data.rows import ROWS_SEEN, open_rows
from np_cli.errors import InputError, did_you_mean

TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".txt"}
_TEXT_NAMES = ("tokens", "words", "text", "sentence")
_PAIR_NAMES = {
    "text": ("text_pair",),
    "text1": ("text2",),
    "text_a": ("text_b",),
    "sentence1": ("sentence2",),
    "question1": ("question2",),
    "premise": ("hypothesis",),
    "question": ("sentence", "context", "passage"),
    "query": ("passage", "document"),
    "sentence_a": ("sentence_b",),
    "sentence_1": ("sentence_2",),
    "prompt": ("completion",),
}
LABEL_NAMES = ("label", "labels", "ner_tags", "tags")
_ANSWER_NAMES = ("answers", "answer")
_ROW_NUMBER_NAMES = ("", "id", "idx", "index")
# Columns that are usually one side of a pair, though not of which pair.
_FIRST_ROLES = {"query", "search", "question", "premise", "prompt", "instruction", "anchor"}
_PAIR_ROLES = _FIRST_ROLES | {
    *("passage", "document", "context", "hypothesis", "answer", "response", "completion", "aspect"),
}
_WORDS_OF_NOTES = {"id", "type", "kind", "category", "class", "source", "lang", "language", "url", "date", "label"}
_WORD = re.compile(r"[^\W\d_]{2}")
_PHRASE = re.compile(r"[^\W\d_]{2,}(?:[ ',-]+\w+)*[.?!]?")  # and no id, date or address
# Three words with only spaces and commas between them, or a run of a script that has no spaces.
_SENTENCE = re.compile(r"[^\W\d_][ ,]+[^\W\d_]+[ ,]+[^\W\d_]|[\u0e00-\u0e7f\u3040-\u9fff]{6}")
_UNDECIDED = "<column>"


@dataclass(frozen=True)
class TextTable:
    path: Path
    names: tuple[str, ...]
    rows: Callable[[], Iterator[Row]]
    text: str
    text_pair: str | None
    label: str | None


def open_table(
    path: Path, columns: Columns, text_names: Sequence[str] = _TEXT_NAMES, task: Task | None = None
) -> TextTable:
    """Finds the stated columns, and the others by their usual names."""
    stated = [name for name in (columns.text, columns.text_pair, columns.label) if name]
    firsts = _PAIR_NAMES.keys() - {"query"}  # it is a common label too, so it does not mark a row as the header
    names, rows = open_rows(path, (*stated, *text_names, *firsts, *LABEL_NAMES))

    find = partial(find_column, str(path), names)
    label = find(
        columns.label,
        _ANSWER_NAMES if task is Task.QUESTION_ANSWERING else LABEL_NAMES,
        [columns.text, columns.text_pair],
    )
    paired = [first for first, seconds in _PAIR_NAMES.items() if find(None, seconds)]
    text = find(columns.text, (*paired, *text_names), [label, columns.text_pair])
    others = [name for name in names if name != label and fold(name) not in _ROW_NUMBER_NAMES]
    if text is None and label and len(others) == 1:
        text = others[0]
    if text is None:
        problem = f"np cannot tell which column holds the text. The first row has: {_listed(names)}."
        raise InputError(problem, columns_block(rows, replace(columns, label=label or columns.label)), str(path))
    partners = next((seconds for first, seconds in _PAIR_NAMES.items() if fold(first) == fold(text)), ())
    return TextTable(path, names, rows, text, find(columns.text_pair, partners, [label]), label)


def find_column(
    where: str, names: Sequence[str], stated: str | None, usual: Sequence[str], taken: Sequence[str | None] = ()
) -> str | None:
    """The stated column, or else the first of the usual ones that is there and not taken, in any letter case."""
    if stated is None:
        return next((name for each in usual if (name := _column(where, names, each)) and name not in taken), None)
    if stated == NO_COLUMN:
        return None
    if name := _column(where, names, stated):
        return name
    fix = f"{did_you_mean(stated, names)}Name one of them under `columns`."
    raise InputError(f"There is no column '{stated}'. The columns are {_listed(names)}.", fix, where)


def check_second_text(table: TextTable, columns: Columns, *, by_name_only: bool = False) -> list[str]:
    """Refuses to choose between two columns of text. If the user chose, it returns a warning that names the other."""
    if table.text_pair or columns.text_pair is not None:
        return []
    cells = _first_cells(table.rows)
    if not any(cells.get(table.text, ())):  # a conversation or a list of words, which other columns repeat
        return []
    others = [
        name
        for name in _text_columns(cells)
        if name not in (table.text, table.label)
        and (_role(name) or not by_name_only)
        and not all(cell.strip() in text for cell, text in zip(cells[name], cells[table.text], strict=True))
    ]
    if not others:
        return []
    if columns.text:
        advice = "Name it as `text_pair` under `columns` if the model takes a pair, or else set `text_pair: null`."
        return [f"{table.path}: The column '{others[0]}' holds text too, and the model is not given it. {advice}"]
    problem = f"Besides '{table.text}', there is text under {_listed(others)}. np cannot tell if the model reads it."
    raise InputError(problem, columns_block(table.rows, replace(columns, label=table.label)), str(table.path))


def columns_block(rows: Callable[[], Iterator[Row]], known: Columns, needs_label: bool = False) -> str:
    """A fix with a `columns:` line for the user to paste. Where several columns would fit, it names none."""
    free = {name: column for name, column in _first_cells(rows).items() if name != known.label}
    block = _proposed_texts(free, known)
    candidates = [name for name in free if name not in block.values()]
    if known.label:
        block["label"] = known.label
    elif needs_label:
        block["label"] = candidates[0] if len(candidates) == 1 else _UNDECIDED
    elif known.label is None and len(candidates) == 1 and _repeats(free[candidates[0]]):
        block["label"] = candidates[0]
    spelt = {key: name if name == _UNDECIDED else json.dumps(name, ensure_ascii=False) for key, name in block.items()}
    single = " For a model that reads one text, set `text_pair: null`." if block.get("text_pair") else ""
    return (
        f"The first row must name the columns.{single} Check this line, and put it beside the data set's `path`:\n"
        f"    columns: {{{', '.join(f'{key}: {name}' for key, name in spelt.items())}}}"
    )


def _proposed_texts(cells: dict[str, list[str]], known: Columns) -> dict[str, str | None]:
    """`text`, and `text_pair` if there is more than one column of text. A query goes before its passage."""
    found = _text_columns(cells)
    texts = [name for name in cells if name in found or name == known.text or fold(name) in _TEXT_NAMES]
    texts = texts or sorted(cells, key=lambda name: -sum(map(len, cells[name])))[:1]
    texts = sorted(
        (name for name in texts if name != known.text_pair), key=lambda name: _role(name) not in _FIRST_ROLES
    )
    if known.text_pair is not None:
        return {
            "text": known.text or (texts[0] if len(texts) == 1 else _UNDECIDED),
            "text_pair": known.text_pair or None,
        }
    phrases = [name for name in cells if name not in texts and _holds_phrases(name, cells[name])]
    # Short queries look like categories. Unless one of these columns must be the label, the user has to choose.
    if len(texts) > 2 or (len(texts) == 1 and not known.text and len(phrases) > (1 if known.label is None else 0)):
        return {"text": known.text or _UNDECIDED, "text_pair": _UNDECIDED}
    return dict(zip(("text", "text_pair"), texts or [_UNDECIDED], strict=False))


def _first_cells(rows: Callable[[], Iterator[Row]]) -> dict[str, list[str]]:
    """The first rows by column, as text, without the columns that number the rows."""
    first = [values for _, values in islice(rows(), ROWS_SEEN)]
    names = dict.fromkeys(name for values in first for name in values if fold(name) not in _ROW_NUMBER_NAMES)
    return {name: [_cell_text(values.get(name)) for values in first] for name in names}


def _cell_text(value: object) -> str:
    return str(value) if isinstance(value, str | int | float) else ""


def _text_columns(cells: dict[str, list[str]]) -> list[str]:
    """The columns that are named as one side of a pair, and those that mostly hold sentences or distinct phrases."""

    def is_text(name: str, column: list[str]) -> bool:
        filled = [cell.strip() for cell in column if cell.strip()]
        if role := _role(name):  # an answer of one word, such as "yes", is a label
            is_label = role in ("answer", "response") and not any(" " in cell for cell in filled)
            if not is_label and any(map(_WORD.search, filled)):
                return True
        several_words = {cell for cell in filled if " " in cell and _PHRASE.fullmatch(cell)}
        if 2 * len(several_words) > len(filled) > 2 and _holds_phrases(name, column):
            return True
        return 2 * sum(bool(_SENTENCE.search(cell)) for cell in filled) > len(filled)

    return [name for name, column in cells.items() if not fold(name).startswith("label") and is_text(name, column)]


def _name_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _role(name: str) -> str | None:
    """The role in a text pair that a column's name suggests: "query" for `query_text`, but none for `query_id`."""
    words = _name_words(name)
    return next((word for word in words if word in _PAIR_ROLES), None) if _WORDS_OF_NOTES.isdisjoint(words) else None


def _holds_phrases(name: str, column: list[str]) -> bool:
    is_note = not _WORDS_OF_NOTES.isdisjoint(_name_words(name))
    return not is_note and 2 * sum(bool(_PHRASE.fullmatch(cell.strip())) for cell in column) > len(column)


def _repeats(column: list[str]) -> bool:
    return len(set(column)) < len(column)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20])


def _column(where: str, names: Sequence[str], wanted: str) -> str | None:
    found = [name for name in names if name == wanted] or [name for name in names if fold(name) == fold(wanted)]
    if len(found) > 1:
        raise InputError(f"Several columns are named '{wanted}'.", "Give each a name of its own.", where)
    return found[0] if found else None
