"""The rows of a CSV, TSV, JSON, Parquet or plain text file. Nothing heavy is imported."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from np_cli.data.delimited import Row, open_delimited, open_text
from np_cli.errors import InputError

ROWS_SEEN = 100  # to learn what the columns are
LARGEST_JSON_ARRAY = 10**8  # bytes; it is parsed whole


def open_rows(path: Path, known_columns: Sequence[str]) -> tuple[tuple[str, ...], Callable[[], Iterator[Row]]]:
    """The columns' names, and a function that yields the rows. `known_columns` tell a header from a title."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        names, rows = open_delimited(path, known_columns)
    else:
        rows = partial({".parquet": _parquet_rows, ".txt": _plain_rows}.get(suffix, _json_rows), path)
        names = tuple(dict.fromkeys(name for _, values in islice(rows(), ROWS_SEEN) for name in values))
    if not names:
        raise InputError("The file holds no samples.", "Write one sample a line.", str(path))
    return names, rows


def rows_at(rows: Iterator[Row], indices: Sequence[int]) -> Iterator[Row]:
    """The rows at these indices, which never fall."""
    position, row = 0, ("", dict[str, object]())
    for index in indices:
        if index >= position:
            row, position = next(islice(rows, index - position, None)), index + 1
        yield row


def class_label_names(path: Path, column: str | None) -> list[str]:
    """The names that the datasets library stores in a Parquet file for a ClassLabel column, or a list of them."""
    if path.suffix.lower() != ".parquet":
        return []
    import pyarrow.parquet

    metadata = pyarrow.parquet.read_schema(path).metadata or {}
    try:
        feature = json.loads(metadata[b"huggingface"])["info"]["features"][column]
        while isinstance(feature, list) or "feature" in feature:
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
        return [str(name) for name in feature["names"]]
    except (LookupError, TypeError, ValueError):  # another kind of column, or another writer
        return []


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    with open_text(path) as file:
        yield from ((f"{path}:{number}", line.strip()) for number, line in enumerate(file, 1) if line.strip())


def _plain_rows(path: Path) -> Iterator[Row]:
    return ((where, {"text": line}) for where, line in _lines(path))


def _json_rows(path: Path) -> Iterator[Row]:
    fix = 'Write one JSON object a line, such as {"text": "good", "label": 1}.'
    if path.suffix.lower() == ".json" and any(line.startswith("[") for _, line in islice(_lines(path), 1)):
        yield from _json_array_rows(path)
        return
    for where, line in _lines(path):
        try:
            values = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The line is not valid JSON: {getattr(error, 'msg', error)}.", fix, where) from error
        if not isinstance(values, dict):
            raise InputError("The line is not a JSON object.", fix, where)
        yield where, values


def _json_array_rows(path: Path) -> Iterator[Row]:
    fix = "Write one JSON object a line in a .jsonl file, as `jq -c '.[]'` does."
    if path.stat().st_size > LARGEST_JSON_ARRAY:
        raise InputError(f"np reads a JSON array of up to {LARGEST_JSON_ARRAY // 10**6} MB.", fix, str(path))
    try:
        with open_text(path) as file:
            rows = json.load(file)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The file is not valid JSON: {error}.", "Correct that place.", str(path)) from error
    for number, values in enumerate(rows, 1):
        if not isinstance(values, dict):
            raise InputError("The row is not a JSON object.", 'Write each as {"text": "..."}.', f"{path}, row {number}")
        yield f"{path}, row {number}", values


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read it as Parquet: {error}", "Copy or write the file again.", str(path)) from error
