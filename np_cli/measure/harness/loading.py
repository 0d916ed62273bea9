"""Building lm-eval's task objects, from its own files or the user's. The user's run no code unless trusted."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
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

from np_cli.errors import InputError, NpError, first_line
from np_cli.measure.harness.files import (
    LmTask,
    TaskFile,
    check_task,
    file_chain,
    local_data,
    stock_file,
    stock_folder,
    tagged_files,
)
from np_cli.measure.harness.hub_data import data_name
from np_cli.measure.harness.own_data import RENAME_COLUMNS, with_own_data
from np_cli.models.source import TRUST_CODE

_OWN_DATA = "Save its questions in a file, and name that with LM_EVAL's `data`, or a search's `eval_data`."


def load_tasks(task: LmTask, *, trust_code: bool) -> list[Task]:
    """The one task that is named, or each task of a group."""
    check_task(task)
    path = Path(task.task) if task.is_file else stock_file(task.task)
    chain = file_chain(path) if path else []
    if not trust_code:
        _refuse_code(chain)
    with explaining(task, trust_code=trust_code), _at_commits(task), TemporaryDirectory(prefix="np-") as scratch:
        settings = _merged(chain, scratch)
        if not chain or isinstance(settings.get("task"), list):
            tasks = _group(task, path)
        else:
            settings |= with_own_data(Path(task.data), settings) if task.data else {}
            settings["task"] = settings.get("task") or task.name
            tasks = list(TaskManager(include_defaults=False).load(settings)["tasks"].values())
    if not trust_code and any(getattr(each, "UNSAFE_CODE", False) for each in tasks):
        fix = "If you accept that, pass --trust-code."
        raise InputError(f"The task {task.name} runs code that the model writes.", fix)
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
    except (jinja2.UndefinedError, KeyError) as error:
        problem = f"The questions lack a field that {task.name} reads: {error}."
        raise InputError(problem, RENAME_COLUMNS, where) from error
    except Exception as error:
        cause = first_line(error) or type(error).__name__
        if not task.data and _is_about_the_hub(error):
            problem = f"The data set of {task.name} cannot be fetched from the hub: {cause}"
            raise InputError(problem, f"Check the network. Or: {_OWN_DATA}", where) from error
        fix = "Check the task's settings against its data."
        raise InputError(f"lm-eval cannot prepare {task.name}: {cause}", fix, where) from error
    finally:
        utils.env = original


@contextmanager
def _at_commits(task: LmTask) -> Iterator[None]:
    """Makes lm-eval read each data set at the commit in the cache key. A group's tasks accept no such setting."""
    original = datasets.load_dataset

    def load_dataset(path: str, *arguments: Any, **options: Any) -> Any:
        if commit := task.commits.get(data_name(path, options.get("revision"))):
            options["revision"] = commit
        return original(path, *arguments, **options)

    datasets.load_dataset = load_dataset
    try:
        yield
    finally:
        datasets.load_dataset = original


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
    settings |= {key: int(settings[key]) for key in ("num_fewshot", "repeats") if settings.get(key)}  # if quoted
    return {key: value for key, value in settings.items() if key not in ("include", "tag")}


def _group(task: LmTask, path: Path | None) -> list[Task]:
    if task.data:
        raise InputError(f"{task.name} is a group of tasks, so one `data` cannot serve it.", "Name one of its tasks.")
    if path:  # most groups' members lie beside them, which spares the whole index
        near = TaskManager(include_path=[_family(path)], include_defaults=False)
        members = load_yaml(path, resolve_func=False)["task"]
        is_whole = all(isinstance(name, str) and name in near.task_index for name in members)
        manager = near if is_whole else TaskManager()
    else:
        families = sorted(set(map(_family, tagged_files(task.task))))
        manager = TaskManager(include_path=families, include_defaults=False)
    return list(manager.load(task.task)["tasks"].values())


def _family(file: Path) -> Path:
    return stock_folder() / file.relative_to(stock_folder()).parts[0]
