"""CSV and TSV as people save them: any of four separators, a title above the header, empty rows, quoted or not."""

import csv
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TextIO
from unicodedata import normalize

from np_cli.errors import InputError

MAX_FIELD_CHARACTERS = 2**24
_SEPARATORS = "\t,;|"
_HEADER_WITHIN_LINES = 20

Row = tuple[str, dict[str, object]]
"""Where it is, and its values by column."""


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError("The file is not UTF-8 text.", "Save it as UTF-8.", str(path)) from error
    except OSError as error:
        raise InputError(f"Cannot read the file: {error.strerror}.", "Check the path.", str(path)) from error


def fold(name: str) -> str:
    """A column's or label's name normalized for comparison."""
    return normalize("NFC", " ".join(name.replace("_", " ").split()).casefold())


def open_delimited(path: Path, known_columns: Collection[str]) -> tuple[tuple[str, ...], Callable[[], Iterator[Row]]]:
    """The header, and a function that yields the rows below it.

    The header is the first line with the most known column names, or else the first that has several fields."""
    with open_text(path) as file:
        head = [(number, line) for number, line in enumerate(islice(file, _HEADER_WITHIN_LINES), 1) if line.strip()]
    own = "\t" if path.suffix.lower() == ".tsv" else ","
    known = {fold(name) for name in known_columns}
    csv.field_size_limit(MAX_FIELD_CHARACTERS)
    readings = [
        (number, separator, [cell.strip() for cell in next(csv.reader([line[:65536]], delimiter=separator))])
        for number, line in head
        for separator in (own, *_SEPARATORS.replace(own, ""))
        if line.strip(f"{_SEPARATORS} \r\n")
    ]
    if not readings:
        raise InputError("The file is empty.", "Write a header, then one sample a row.", str(path))

    def merit(reading: tuple[int, str, list[str]]) -> tuple[int, bool]:
        found = len(known.intersection(map(fold, reading[2])))
        return found, not found and sum(map(bool, reading[2])) > 1

    line, separator, header = max(readings, key=merit)
    while not header[-1]:
        header.pop()
    quoted = separator != "\t" or _is_quoted(path, line, len(header))
    return tuple(header), partial(_rows, path, separator, quoted, line, header)


def _rows(path: Path, separator: str, quoted: bool, header_line: int, header: list[str]) -> Iterator[Row]:
    width, folded_header = len(header), [fold(name) for name in header]
    for line, cells in _cells(path, separator, quoted, header_line):
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            problem = f"The row has {len(cells)} fields, and the header has {width}."
            fix = f"Give every column a value, and put text that holds {separator!r} in double quotes."
            raise InputError(problem, fix, f"{path}:{line}")
        if [fold(cell) for cell in cells[:width]] != folded_header:  # joined files repeat their header
            yield f"{path}:{line}", dict(zip(header, cells, strict=False))


def _is_quoted(path: Path, header_line: int, width: int) -> bool:
    """Whether a TSV file's quotation marks are syntax, as pandas and Excel write them, or text, as in GLUE."""
    unquoted_widths = Counter(len(cells) for _, cells in _cells(path, "\t", False, header_line))
    try:
        quoted_rows = sum(1 for _ in _cells(path, "\t", True, header_line))
    except InputError:
        return False
    return bool(unquoted_widths.keys() - {width}) or quoted_rows == unquoted_widths.total()


def _cells(path: Path, separator: str, quoted: bool, after_line: int) -> Iterator[tuple[int, list[str]]]:
    with open_text(path) as file:
        reader = csv.reader(
            islice(file, after_line, None),
            delimiter=separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=separator != "\t",
            strict=True,
        )
        line = after_line + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield line, cells
                line = after_line + reader.line_num + 1
        except csv.Error as error:
            fix = 'Put the whole field in double quotes, and write each quote inside it twice ("").'
            raise InputError(f"Cannot read the row: {error}.", fix, f"{path}:{line}") from error
