"""Building lm-eval's task objects, from its own files or the user's. The user's run no code unless trusted."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}

import datasets
import jinja2
from jinja2.sandbox import SandboxedEnvironment
from lm_eval import utils
from lm_eval.api.registry import metric_registry
from lm_eval.api.task import Task
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from np_cli.data.delimited import fold
from np_cli.data.tables import open_rows
from np_cli.engines.measure.harness.files import (
    LmTask,
    TaskFile,
    check_task,
    file_chain,
    local_data,
    split_files,
    stock_file,
    stock_folder,
)
from np_cli.engines.models.source import TRUST_CODE
from np_cli.errors import InputError, NpError

_OWN_DATA = "Save its questions in a file, and name that with LM_EVAL's `data`."
_PLAIN_CHOICES = {"query", "choices", "gold"}  # how MosaicML's copies lay out every multiple-choice task


def load_tasks(task: LmTask, *, trust_code: bool) -> list[Task]:
    """One, or a group's."""
    check_task(task)
    path = Path(task.task) if task.is_file else stock_file(task.task)
    chain = file_chain(path) if path else []
    if not trust_code:
        _refuse_code(chain)
    with explaining(task, trust_code=trust_code), TemporaryDirectory(prefix="np-") as scratch:
        settings = _merged(chain, scratch)
        if not chain or isinstance(settings.get("task"), list):
            tasks = _group(task, path)
        else:
            settings = {"task": task.name} | settings | (_with_own_data(task, settings) if task.data else {})
            tasks = list(TaskManager(include_defaults=False).load(settings)["tasks"].values())
    if not trust_code and any(getattr(each, "UNSAFE_CODE", False) for each in tasks):
        raise InputError(
            f"The task {task.name} runs code that the model writes.", "If you accept that, pass --trust-code."
        )
    if any(getattr(each, "MULTIMODAL", False) for each in tasks):
        raise InputError(f"The task {task.name} needs images or sound.", "Choose a task of text alone.")
    return tasks


@contextmanager
def explaining(task: LmTask, *, trust_code: bool) -> Iterator[None]:
    """Keeps a task file's templates in a sandbox, and turns lm-eval's many kinds of error into np's."""
    original, where = utils.env, task.task if task.is_file else task.data
    if task.is_file and not trust_code:
        utils.env = SandboxedEnvironment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
        utils.env.filters |= original.filters
    try:
        yield
    except NpError:
        raise
    except jinja2.exceptions.SecurityError as error:
        raise InputError(f"A template of the task would run code: {error}", TRUST_CODE, where) from error
    except jinja2.UndefinedError as error:
        fix = "Rename the columns, or write a task file with its own `doc_to_text` and `doc_to_target`."
        raise InputError(f"The questions lack a field that {task.name} reads: {error}.", fix, where) from error
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if not task.data and _is_about_the_hub(error):
            problem = f"The data set of {task.name} cannot be fetched from the hub: {cause}"
            raise InputError(problem, f"Check the network. Or: {_OWN_DATA}", where) from error
        fix = "Check the task's settings against its data."
        raise InputError(f"lm-eval cannot prepare {task.name}: {cause}", fix, where) from error
    finally:
        utils.env = original


def _is_about_the_hub(error: BaseException) -> bool:
    libraries = ("huggingface_hub", "httpx", "httpcore", "requests")
    hub_errors = (ConnectionError, TimeoutError, datasets.exceptions.DatasetNotFoundError)
    return isinstance(error, hub_errors) or type(error).__module__.startswith(libraries) or "Hub" in str(error)


def _refuse_code(chain: list[TaskFile]) -> None:
    own_results = any("process_results" in file.settings for file in chain)
    for file in chain:
        if file.is_stock:
            continue
        if file.functions:
            problem = f"The task file would run `!function {file.functions[0]}`."
            raise InputError(problem, TRUST_CODE, str(file.path))
        if isinstance(file.settings.get("task"), list):  # lm-eval would read its members unchecked
            fix = f"Give each task an LM_EVAL entry of its own. Or: {TRUST_CODE}"
            raise InputError("A group's file can name task files that run code.", fix, str(file.path))
        for entry in [] if own_results else file.settings.get("metric_list") or []:
            name = entry.get("metric") if isinstance(entry, dict) else None
            if name and (entry.get("hf_evaluate") or str(name) not in metric_registry):
                problem = f"lm-eval would download and run code for the metric `{name}`."
                raise InputError(problem, f"Check its spelling. {TRUST_CODE}", str(file.path))


def _merged(chain: list[TaskFile], scratch: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for file in chain:
        local = {} if file.is_stock else local_data(file)
        settings |= load_yaml(file.path, recursive=False) | local
        if local:  # the library's cache knows a file by its date, and would keep a copy
            options = {"cache_dir": scratch, "keep_in_memory": True}
            settings["dataset_kwargs"] = (settings.get("dataset_kwargs") or {}) | options
    return {key: value for key, value in settings.items() if key not in ("include", "tag")}


def _group(task: LmTask, path: Path | None) -> list[Task]:
    if task.data:
        raise InputError(f"{task.name} is a group of tasks, so one `data` cannot serve it.", "Name one of its tasks.")
    if path and not task.is_file:
        family = stock_folder() / path.relative_to(stock_folder()).parts[0]
        near = TaskManager(include_path=family, include_defaults=False)
        members = load_yaml(path, resolve_func=False)["task"]
        if all(isinstance(name, str) and name in near.task_index for name in members):
            return list(near.load(task.task)["tasks"].values())
    manager = TaskManager(include_path=path.parent if path and task.is_file else None)
    return list(manager.load(task.task)["tasks"].values())


def _with_own_data(task: LmTask, settings: dict[str, Any]) -> dict[str, Any]:
    assert task.data
    templates = " ".join(str(value) for key, value in settings.items() if key.startswith("doc_to_"))
    fields = [*re.findall(r"\w+", " ".join(re.findall(r"\{\{(.*?)\}\}", templates)) or templates), *_PLAIN_CHOICES]
    splits = {split: _questions(file, fields) for split, file in split_files(Path(task.data)).items()}
    examples = "train" if "train" in splits else "test"  # lm-eval then keeps a question out of its own examples
    fewshot = settings.get("fewshot_config") or {}
    changed = {
        "dataset_kwargs": None,
        "custom_dataset": partial(lambda loaded, **metadata: loaded, datasets.DatasetDict(splits)),
        "test_split": "test",
        "validation_split": None,
        "training_split": "train" if "train" in splits else None,
        "fewshot_split": None if fewshot.get("samples") else examples,
        "fewshot_config": {key: value for key, value in fewshot.items() if key != "split"},
    }
    if settings.get("output_type") == "multiple_choice" and set(splits["test"].features) >= _PLAIN_CHOICES:
        cue = "\nAnswer:" if str(settings.get("doc_to_text")).endswith("Answer:") else ""
        plain = {"doc_to_text": "{{query}}" + cue, "doc_to_choice": "choices", "doc_to_target": "gold"}
        changed |= plain | {"process_docs": None}
    return changed


def _questions(path: Path, fields: list[str]) -> datasets.Dataset:
    """A column that differs from a field of the task only in its letter case or spaces gets the field's name."""
    names, rows = open_rows(path, fields)
    by_folded = {fold(field): field for field in fields if field not in names}
    renamed = {name: by_folded.get(fold(name), name) for name in names}
    read = [values for _, values in rows()]
    if not read:
        raise InputError("The file holds no questions.", "Write one a row.", str(path))
    return datasets.Dataset.from_dict({renamed[name]: [values.get(name) for values in read] for name in names})
