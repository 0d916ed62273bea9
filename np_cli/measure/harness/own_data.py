"""The user's questions in place of a task's own data set."""

import ast
import re
from pathlib import Path
from typing import Any

import datasets

from np_cli.data.delimited import fold
from np_cli.data.tables import open_rows
from np_cli.errors import InputError
from np_cli.measure.harness.files import split_files

RENAME_COLUMNS = "Rename the columns, or write a task file with its own `doc_to_text` and `doc_to_target`."
_PLAIN_CHOICES = {"query", "choices", "gold"}  # how MosaicML's copies lay out every multiple-choice task


def with_own_data(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings to override, so that a task reads the user's own data."""
    templates = [value for key, value in settings.items() if key.startswith("doc_to_") and isinstance(value, str)]
    columns = [each for each in templates if each.isidentifier()]
    expressions = " ".join(re.findall(r"\{\{(.*?)\}\}", " ".join(templates)))
    fields = [*columns, *re.findall(r"\w+", expressions), *_PLAIN_CHOICES]
    has_choices = settings.get("output_type") == "multiple_choice"
    splits = {split: _read(file, fields, has_choices) for split, file in split_files(path).items()}
    examples = "train" if "train" in splits else "test"  # lm-eval then keeps a question out of its own examples
    fewshot = settings.get("fewshot_config") or {}
    changed = {
        "dataset_kwargs": None,
        "custom_dataset": lambda **metadata: datasets.DatasetDict(splits),
        "test_split": "test",
        "validation_split": None,
        "training_split": "train" if "train" in splits else None,
        "fewshot_split": None if fewshot.get("samples") else examples,
        "fewshot_config": {key: value for key, value in fewshot.items() if key != "split"},
    }
    present = set(splits["test"].features)
    if has_choices and present >= _PLAIN_CHOICES:
        cue = "\nAnswer:" if str(settings.get("doc_to_text")).endswith("Answer:") else ""
        plain = {"doc_to_text": "{{query}}" + cue, "doc_to_choice": "choices", "doc_to_target": "gold"}
        return changed | plain | {"process_docs": None}
    if not settings.get("process_docs") and (absent := [each for each in columns if each not in present]):
        # lm-eval would take the column's name for the text itself.
        raise InputError(f"The questions have no column '{absent[0]}'.", RENAME_COLUMNS, str(path))
    return changed


def _read(path: Path, fields: list[str], has_choices: bool) -> datasets.Dataset:
    """A column that differs from a field of the task only in its letter case or spaces gets the field's name."""
    names, rows = open_rows(path, fields)
    by_folded = {fold(field): field for field in fields if field not in names}
    renamed = {name: by_folded.get(fold(name), name) for name in names}
    columns: dict[str, list[Any]] = {name: [] for name in renamed.values()}
    for where, values in rows():
        for name, field in renamed.items():
            if name not in values and field in fields:
                raise InputError(f"The question has no '{name}'.", "Fill it in, or remove the row.", where)
            columns[field].append(values.get(name))
    if not any(columns.values()):
        raise InputError("The file holds no questions.", "Write one a row.", str(path))
    if path.suffix.lower() in (".csv", ".tsv"):
        columns = {name: _typed(cells, has_choices) for name, cells in columns.items()}
    return datasets.Dataset.from_dict(columns)


def _typed(cells: list[str], has_choices: bool) -> list[Any]:
    """Lists and mappings as pandas writes them into cells, and the numbers of the right choices."""
    if has_choices and all(cell.strip().isdecimal() for cell in cells):
        return list(map(int, cells))
    if all(cell.startswith(("['", '["', "{'", '{"')) for cell in cells):
        return list(map(ast.literal_eval, cells))
    return [cell.replace("\r\n", "\n") for cell in cells]
