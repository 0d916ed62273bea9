"""Files with one text sample a row: CSV, TSV, JSONL, Parquet and plain text. Nothing heavy is imported."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from np_cli.data.delimited import Delimited, fold, open_delimited, open_text
from np_cli.data.descriptions import NO_COLUMN, Columns
from np_cli.errors import InputError, did_you_mean

TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".txt"}
_TEXT_NAMES = ("tokens", "words", "text", "sentence")
_PAIR_NAMES = {
    "text": "text_pair",
    "text1": "text2",
    "text_a": "text_b",
    "sentence1": "sentence2",
    "question1": "question2",
    "premise": "hypothesis",
    "question": "sentence",
}
_LABEL_NAMES = ("label", "labels", "ner_tags", "tags")
_ROW_NUMBER_NAMES = ("", "id", "idx", "index")
_ROWS_SEEN = 100

Row = tuple[str, dict[str, object]]
"""Where it is, and its values by column."""


@dataclass(frozen=True)
class Table:
    path: Path
    names: tuple[str, ...]
    rows: Callable[[], Iterator[Row]]
    text: str
    text_pair: str | None
    label: str | None


def open_table(path: Path, columns: Columns, text_names: Sequence[str] = _TEXT_NAMES) -> Table:
    """Finds the stated columns, and the others by their usual names."""
    stated = [name for name in (columns.text, columns.text_pair, columns.label) if name]
    names, rows = open_rows(path, (*stated, *text_names, *_PAIR_NAMES, *_LABEL_NAMES))

    def find(stated: str | None, usual: Sequence[str], taken: Sequence[str | None] = ()) -> str | None:
        if stated is not None:
            return None if stated == NO_COLUMN else _stated_column(path, names, stated)
        return next((name for each in usual if (name := _column(path, names, each)) and name not in taken), None)

    label = find(columns.label, _LABEL_NAMES, [columns.text, columns.text_pair])
    paired = [first for first, second in _PAIR_NAMES.items() if _column(path, names, second)]
    text = find(columns.text, (*paired, *text_names), [label, columns.text_pair])
    others = [name for name in names if name != label and fold(name) not in _ROW_NUMBER_NAMES]
    if text is None and label and len(others) == 1:
        text = others[0]
    if text is None:
        problem = f"np cannot tell which column holds the text. The first row has: {_listed(names)}."
        raise InputError(problem, columns_block(path, rows, None, label), str(path))
    partners = [second for first, second in _PAIR_NAMES.items() if fold(first) == fold(text)]
    return Table(path, names, rows, text, find(columns.text_pair, partners, [label]), label)


def open_rows(path: Path, known_columns: Sequence[str]) -> tuple[tuple[str, ...], Callable[[], Iterator[Row]]]:
    """The columns' names, and a way to walk the rows. `known_columns` tell a header from a title above it."""
    suffix = path.suffix.lower()
    rows: Callable[[], Iterator[Row]]
    if suffix in (".csv", ".tsv"):
        file = open_delimited(path, known_columns)
        rows, names = partial(_delimited_rows, file), file.header
    else:
        rows = partial({".parquet": _parquet_rows, ".txt": _plain_rows}.get(suffix, _json_rows), path)
        names = tuple(dict.fromkeys(name for _, values in islice(rows(), _ROWS_SEEN) for name in values))
    if not names:
        raise InputError("The file holds no samples.", "Write one sample a line.", str(path))
    return names, rows


def columns_block(path: Path, rows: Callable[[], Iterator[Row]], text: str | None, label: str | None) -> str:
    """A block to check and paste. It proposes the longest column as the text, and the least varied as the label."""
    cells: dict[str, list[str]] = {}
    for _, values in islice(rows(), _ROWS_SEEN):
        for name, value in values.items():
            if fold(name) not in _ROW_NUMBER_NAMES:
                cells.setdefault(name, []).append(str(value))
    longest = sorted(cells, key=lambda name: -sum(map(len, cells[name])))
    text = text or next((name for name in longest if name != label), "<column>")
    least_varied = sorted(cells, key=lambda name: len(set(cells[name])))
    label = label or next((name for name in least_varied if name != text), "<column>")
    columns = f"{{text: {json.dumps(text, ensure_ascii=False)}, label: {json.dumps(label, ensure_ascii=False)}}}"
    return (
        "The first row must name the columns. If it does, check this block, and describe the data set with it:\n"
        f"    path: {json.dumps(str(path), ensure_ascii=False)}\n    columns: {columns}"
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20])


def _column(path: Path, names: Sequence[str], wanted: str) -> str | None:
    found = [name for name in names if name == wanted] or [name for name in names if fold(name) == fold(wanted)]
    if len(found) > 1:
        raise InputError(f"Several columns are named '{wanted}'.", "Give each a name of its own.", str(path))
    return found[0] if found else None


def _stated_column(path: Path, names: Sequence[str], wanted: str) -> str:
    if name := _column(path, names, wanted):
        return name
    fix = f"{did_you_mean(wanted, names)}Name one of them under `columns`."
    raise InputError(f"There is no column '{wanted}'. The columns are {_listed(names)}.", fix, str(path))


def _delimited_rows(file: Delimited) -> Iterator[Row]:
    for line, cells in file.rows():
        yield f"{file.path}:{line}", dict(zip(file.header, cells, strict=True))


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    with open_text(path) as file:
        yield from ((f"{path}:{number}", line.strip()) for number, line in enumerate(file, 1) if line.strip())


def _plain_rows(path: Path) -> Iterator[Row]:
    return ((where, {"text": line}) for where, line in _lines(path))


def _json_rows(path: Path) -> Iterator[Row]:
    fix = 'Write one JSON object a line, such as {"text": "good", "label": 1}.'
    for where, line in _lines(path):
        try:
            values = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The line is not valid JSON: {getattr(error, 'msg', error)}.", fix, where) from error
        if not isinstance(values, dict):
            raise InputError("The line is not a JSON object.", fix, where)
        yield where, values


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read it as Parquet: {error}", "Copy or write the file again.", str(path)) from error
