"""Images with text, as conversations for a vision-language model. Nothing heavy is imported.

They are a table with a column of images, or a folder of images. A folder's texts are in its `metadata` table, or else
in a .txt file beside each image.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from np_cli.data.delimited import open_text
from np_cli.data.descriptions import Columns
from np_cli.data.rows import open_rows
from np_cli.data.tables import find_column
from np_cli.errors import InputError

SPEAKERS = {"human": "user", "gpt": "assistant"}  # ShareGPT's
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_IMAGES = ("image", "images", "file_name", "file_names", "image_path", "img")
_TURNS = ("messages", "conversations", "conversation")
_QUESTIONS = ("question", "prompt", "instruction", "query")
_ANSWERS = ("answer", "caption", "captions", "text", "response", "output", "answers")
_USUAL_QUESTION = "Describe the image."


@dataclass(frozen=True)
class Conversation:
    where: str
    images: Sequence[Path | bytes]
    turns: Sequence[tuple[str, str]]  # who speaks, and the text; the images go before the user's first


def image_table(path: Path) -> Path | None:
    """The table that lists the images, if the data set is one or has one."""
    if path.is_dir():
        return next((path / name for name in _METADATA if (path / name).is_file()), None)
    with suppress(InputError):  # the reader of texts says what is wrong with it
        if path.suffix.lower() != ".txt" and find_column(
            str(path), open_rows(path, _IMAGES + _ANSWERS)[0], None, _IMAGES
        ):
            return path
    return None


def companion_files(path: Path, images: Sequence[Path]) -> list[Path]:
    """The files beside a folder's images that hold their texts, or the images that a table names."""
    table = image_table(path)
    if path.is_dir():
        return [table] if table else [text for image in images if (text := image.with_suffix(".txt")).is_file()]
    named: list[Path] = []
    with suppress(InputError):
        for row in _rows(table, Columns()) if table and table.suffix.lower() != ".parquet" else ():
            named += (image for image in row.images if isinstance(image, Path) and image.is_file())
    return named


def read_conversations(path: Path, images: Sequence[Path], columns: Columns) -> Iterator[Conversation]:
    """`images` are a folder's own."""
    if table := image_table(path):
        yield from _rows(table, columns)
        return
    if columns != Columns():
        raise InputError("`columns` applies to tables, and this folder has no metadata.jsonl.", "Remove it.", str(path))
    for image in images:
        caption = ""
        if (beside := image.with_suffix(".txt")).is_file():
            with open_text(beside) as file:
                caption = file.read()
        yield Conversation(str(image), [image], _exchange(None, caption))


def _rows(table: Path, columns: Columns) -> Iterator[Conversation]:
    names, rows = open_rows(table, _IMAGES + _TURNS + _QUESTIONS + _ANSWERS)
    if not (pictures := find_column(str(table), names, None, _IMAGES)):
        raise InputError("np cannot tell which column holds the images.", "Call it `file_name` or `image`.", str(table))
    first = find_column(str(table), names, columns.text, _TURNS + _QUESTIONS)
    second = find_column(str(table), names, columns.text_pair, _ANSWERS, [first])
    for where, values in rows():
        cell, text = values.get(pictures), values.get(first or "")
        listed = [each for each in (cell if isinstance(cell, list) else [cell]) if each]
        if isinstance(text, list) and all(isinstance(each, dict) for each in text):
            turns = list(map(_turn, text))
        else:
            turns = _exchange(text, values.get(second or ""))
        yield Conversation(where, [_image(each, table.parent, where) for each in listed], turns)


def _image(cell: object, folder: Path, where: str) -> Path | bytes:
    if isinstance(cell, dict):  # as the datasets library stores one
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str) or re.match(r"\w\w+://", cell):
        raise InputError("The row's image is not a file.", "Give its path, from the table's own folder.", where)
    return folder / cell.strip().replace("\\", "/")


def _exchange(question: object, answer: object) -> list[tuple[str, str]]:
    asked, answered = (_plain(each[0] if isinstance(each, list) and each else each) for each in (question, answer))
    return [("user", asked or _USUAL_QUESTION), *([("assistant", answered)] if answered else [])]


def _turn(message: Mapping[str, object]) -> tuple[str, str]:
    speaker, content = str(message.get("role", message.get("from"))), message.get("content", message.get("value"))
    if isinstance(content, list):
        content = "\n".join(str(part["text"]) for part in content if isinstance(part, dict) and part.get("text"))
    return SPEAKERS.get(speaker, speaker), _plain(content)


def _plain(text: object) -> str:
    """Without LLaVA's mark for an image, since each model's template has its own."""
    return "" if text in (None, []) else str(text).replace("<image>", "").strip()
