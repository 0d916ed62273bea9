"""Which lm-eval task is meant, and which local files it is made of. lm-eval itself is not imported."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from np_cli.data.side_files import strings_in
from np_cli.data.tables import TABLE_SUFFIXES
from np_cli.errors import InputError, did_you_mean

TASK_SUFFIXES = (".yaml", ".yml")
MAX_TASK_FILE_BYTES = 2**20
MAX_INCLUDES = 32
DATA_BUILDERS = ("json", "csv", "parquet", "text", "arrow")  # as a `dataset_path`, these name no data set
_TEST_NAMES = ("test", "validation", "valid", "dev")


@dataclass(frozen=True)
class LmTask:
    task: str  # the name of one of lm-eval's tasks or groups, or the path of a task file
    data: str | None = None  # a file of questions, or a folder with `test.*` and `train.*`, in place of the task's own
    limit: int | None = None  # the first questions, of each task of a group
    num_fewshot: int | None = None  # by default the task's own, as for the next three
    metric: str | None = None
    filter: str | None = None
    max_tokens: int | None = None  # of a generated answer
    apply_chat_template: bool = False
    chat_template_kwargs: str | None = None  # the template's further variables, as a JSON object
    # The runner sets this for a task: the commit at which it found each data set on the hub.
    commits: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)

    @property
    def is_file(self) -> bool:
        return self.task.lower().endswith(TASK_SUFFIXES)

    @property
    def name(self) -> str:
        return Path(self.task).stem if self.is_file else self.task


@dataclass(frozen=True)
class TaskFile:
    path: Path
    settings: dict[str, Any]  # with None for each function
    functions: tuple[str, ...]  # as `module.function`

    @property
    def is_stock(self) -> bool:
        return self.path.resolve().is_relative_to(stock_folder())


def task_files(task: LmTask) -> dict[str, Path]:
    """Every file of the user's that shapes the task, by a name that holds no absolute path."""
    files = list(split_files(Path(task.data)).values()) if task.data else []
    for file in file_chain(Path(task.task)) if task.is_file else ():
        if not file.is_stock:
            if isinstance(file.settings.get("task"), list):  # its members would be neither checked nor keyed
                raise InputError("This file is a group.", "Give each task an LM_EVAL entry of its own.", str(file.path))
            code = sorted(file.path.parent.glob("*.py")) if file.functions else []  # they may import each other
            code += [file.path.parent / f"{name.rpartition('.')[0].replace('.', '/')}.py" for name in file.functions]
            files += [file.path, *filter(Path.is_file, code), *([] if task.data else _data_of(file))]
    return {f"{index}/{file.name}": file for index, file in enumerate(files)}


def split_files(path: Path) -> dict[str, Path]:
    """The questions, as `test`, and the examples beside them, as `train`, if there are any."""
    if not path.exists():
        raise InputError("There is no such file or folder of questions.", "Check the path.", str(path))
    beside = sorted((path if path.is_dir() else path.parent).iterdir())
    tables = [file for file in beside if file.suffix.lower() in TABLE_SUFFIXES]

    def named(name: str) -> list[Path]:
        return [file for file in tables if re.split(r"[-.]", file.name.lower())[0] == name]

    questions = next(filter(None, map(named, _TEST_NAMES)), tables) if path.is_dir() else [path]
    if len(questions) != 1 or questions[0] not in tables:
        fix = "Give a .jsonl, .parquet, .csv or .tsv file, or a folder with `test.jsonl` and perhaps `train.jsonl`."
        raise InputError("This is not one table of questions.", fix, str(path))
    examples = [file for file in named("train") if file != questions[0]]
    return {"test": questions[0]} | ({"train": examples[0]} if examples else {})


def file_chain(path: Path) -> list[TaskFile]:
    """A task file after those that it includes, so that later settings win. `include` may name a stock task."""
    chain: list[TaskFile] = []
    waiting = [path]
    while waiting:
        if len(chain) > MAX_INCLUDES:
            raise InputError("The task file includes itself, or too many others.", "Check `include`.", str(path))
        chain.append(file := _read(waiting.pop()))
        included = file.settings.get("include") or []
        for name in map(str, included if isinstance(included, list) else [included]):
            beside = file.path.parent / name
            waiting.append(beside if beside.exists() else stock_file(name.removesuffix(".yaml")) or beside)
    return chain[::-1]


def local_data(file: TaskFile) -> dict[str, Any]:
    """The file's settings that name local data, with each path made relative to the file."""

    def placed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: placed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [placed(item) for item in value]
        return value if "://" in str(value) else str(file.path.parent.absolute() / Path(str(value)).expanduser())

    found = {}
    options, name = file.settings.get("dataset_kwargs"), file.settings.get("dataset_path")
    is_builder = name in DATA_BUILDERS
    if isinstance(options, dict) and (is_builder or name is None):
        found["dataset_kwargs"] = options | {
            key: placed(options[key]) for key in ("data_files", "data_dir") if options.get(key)
        }
    elif name and not is_builder and Path(placed(name)).exists():
        found["dataset_path"] = placed(name)
    return found


@cache
def stock_folder() -> Path:
    spec = find_spec("lm_eval")
    if spec is None or spec.origin is None:
        raise InputError("lm-eval is not installed.", "Run `pip install lm-eval`.")
    return (Path(spec.origin).parent / "tasks").resolve()


def stock_file(name: str) -> Path | None:
    """The file that defines one of lm-eval's own tasks or groups. Its index would parse all 14,000 of them."""
    defining = rb"(?m)^\"?(?:task|group)\"?: *[\"']?%b(?![\w.+-])" % re.escape(name.encode())
    return next((file for file, text in _mentioning(name) if file.suffix and re.search(defining, text)), None)


def tagged_files(name: str) -> list[Path]:
    """The stock files that carry a tag, which stands for all their tasks."""
    tagging = rb"(?m)^\"?tag\"?:(?:\s*-\s*\S+)*?[\s\-\[\"']+%b(?![\w.+-])" % re.escape(name.encode())
    return [file for file, text in _mentioning(name) if re.search(tagging, text)]


def check_task(task: LmTask) -> None:
    """Raises InputError for a fault that can be found without importing lm-eval."""
    task_files(task)
    if not task.is_file and not stock_file(task.task) and not tagged_files(task.task):
        names = [file.rpartition(os.sep)[2].removesuffix(".yaml").strip("_") for file in _stock_files()]
        fix = f"{did_you_mean(task.task, names)}Name one of its tasks, or a .yaml file of your own."
        raise InputError(f"lm-eval has no task `{task.task}`.", fix)


@cache
def _stock_files() -> list[str]:
    """As text, since so many Paths take a while to make. Shared parts have names such as `_template_yaml`."""
    found = (f"{folder}{os.sep}{name}" for folder, _, names in os.walk(stock_folder()) for name in names)
    return sorted(file for file in found if file.endswith("yaml"))


def _mentioning(name: str) -> Iterator[tuple[Path, bytes]]:
    """The stock files that mention a name, those that are named after it first."""
    for file in sorted(_stock_files(), key=lambda file: not file.endswith(f"{name}.yaml")):
        with open(file, "rb") as stream:  # noqa: PTH123
            text = stream.read()
        if name.encode() in text:
            yield Path(file), text


def _read(path: Path) -> TaskFile:
    functions: list[str] = []

    class Loader(yaml.SafeLoader):
        pass

    Loader.add_constructor("!function", lambda loader, node: functions.append(str(node.value)))
    try:
        if path.stat().st_size > MAX_TASK_FILE_BYTES:
            raise InputError("A task file may have at most 1 MB.", "Keep the questions in a data file.", str(path))
        settings = yaml.load(path.read_bytes(), Loader)
    except OSError as error:
        raise InputError(f"Cannot read the task file: {error.strerror}.", "Check the path.", str(path)) from error
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = f"The task file is not valid YAML: {getattr(error, 'problem', error)}."
        raise InputError(problem, "Correct it.", f"{path}:{mark.line + 1}" if mark else str(path)) from error
    if not isinstance(settings, dict):
        raise InputError("The task file holds no settings.", "Write it as lm-eval's task guide shows.", str(path))
    return TaskFile(path, settings, tuple(functions))


def _data_of(file: TaskFile) -> Iterator[Path]:
    local = local_data(file)
    options = local.get("dataset_kwargs", {})
    stated = strings_in([local.get("dataset_path"), options.get("data_files"), options.get("data_dir")])
    for pattern in (each for each in stated if each and "://" not in each):
        found = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
        if not found:
            fix = "A relative path starts at the task file's folder."
            raise InputError(f"The task's data file {pattern} does not exist.", fix, str(file.path))
        for match in map(Path, found):
            yield from sorted(filter(Path.is_file, match.rglob("*"))) if match.is_dir() else [match]
