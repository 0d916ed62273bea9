"""Which data sets on the hub an lm-eval task reads, and at which commits. lm-eval itself is not imported."""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from np_cli.errors import InputError
from np_cli.measure.harness.files import DATA_BUILDERS, LmTask, file_chain, local_data, stock_file, tagged_files
from np_cli.models.hub import HubReference, local_commit, remember, resolve

UNKNOWN_DATA = "unknown"  # the key of the random commit


def data_commits(task: LmTask) -> dict[str, str]:
    """Each data set's commit, by `data_name`. Data with none, such as a URL, gets a random one, and is never cached."""
    if task.data:
        return {}
    found = _settings(Path(task.task)) if task.is_file else _members(task.task, {})
    commits = {}
    for reference in dict.fromkeys(reference for settings in found for reference in _references(settings)):
        if reference and (commit := _commit(reference)):
            commits[str(reference)] = commit
        else:
            commits[UNKNOWN_DATA] = uuid.uuid4().hex
    return commits


def data_name(repository: str, revision: str | None) -> str:
    return str(HubReference(repository, revision or "main"))


def _commit(reference: HubReference) -> str | None:
    try:
        commit = resolve(reference)
    except InputError:
        if local_commit(reference):  # the hub answered with an error, and the datasets library would hide that
            raise
        return None  # the task says why, unless the datasets library has a copy of its own
    remember(reference, commit)
    return commit


def _references(settings: dict[str, Any]) -> list[HubReference | None]:
    """The hub data sets that a task reads. None stands for data that comes from a URL or from code."""
    name, options = settings.get("dataset_path"), settings.get("dataset_kwargs")
    options = options if isinstance(options, dict) else {}
    locations = str([options.get("data_files"), options.get("data_dir")])
    if settings.keys() & {"custom_dataset", "class"} or "://" in locations:
        return [None]
    if not name or name in DATA_BUILDERS or Path(str(name)).is_absolute():
        return []
    return [HubReference(str(name), str(options.get("revision") or "main"), "dataset")]


def _settings(path: Path, overrides: dict[str, Any] | None = None) -> Iterator[dict[str, Any]]:
    """The settings of the task in a file, or of each task of the group in it."""
    settings: dict[str, Any] = {}
    for file in file_chain(path):
        settings |= file.settings | ({} if file.is_stock else local_data(file))
    if isinstance(settings.get("task"), list):
        yield from _members(settings["task"], {})
    else:
        yield settings | (overrides or {})


def _members(entry: object, overrides: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A group lists its tasks by name or tag, or as mappings that change a task's settings or are groups in turn."""
    if isinstance(entry, list):
        for each in entry:
            yield from _members(each, overrides)
    elif isinstance(entry, dict):
        own = {key: value for key, value in entry.items() if key not in ("task", "group")}
        yield from list(_members(entry.get("task") or entry.get("group"), own)) or [own]
    elif entry:
        for file in [named] if (named := stock_file(str(entry))) else tagged_files(str(entry)):
            yield from _settings(file, overrides)
