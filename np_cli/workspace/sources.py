"""Resolving what a file says of a model or a data set, through registrations and relative paths, to a source."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from np_cli.config.document import Place, try_document
from np_cli.config.parsing import parse
from np_cli.config.problems import Problems, shown
from np_cli.config.project import DatasetEntry, DatasetRegistration, ModelEntry, ModelRegistration
from np_cli.data.card import read_card
from np_cli.data.descriptions import DataSource, TextPreprocess
from np_cli.data.formats import data_format
from np_cli.data.hub_splits import HubSplit, fetched
from np_cli.data.side_files import CARD_FILE, ModelFolder
from np_cli.errors import InputError, nearest
from np_cli.models.source import FILE_SUFFIXES, ModelSource, graph_in, model_kind
from np_cli.targets.lookup import graph_file, in_any_form
from np_cli.workspace.layout import WorkspaceDir, is_name

Source = TypeVar("Source", ModelSource, DataSource)


@dataclass(frozen=True)
class Named(Generic[Source]):
    """A source with the user's words for it, and the place of those words."""

    source: Source
    name: str
    where: str


def resolve_model(
    place: Place, base: Path, workspace: WorkspaceDir | None, problems: Problems
) -> Named[ModelSource] | None:
    """`base` is the folder that relative paths start from. A registration's keys yield to the entry's own."""
    if (entry := parse(ModelEntry, place, problems)) is None:
        return None
    source = _model_source(entry, base)
    if file := workspace and workspace.registrations("model").get(entry.path):
        document = try_document(file, problems)
        if not document or (registered := parse(ModelRegistration, document.at(), problems)) is None:
            return None
        own = {key: getattr(source, key) for key in entry.model_fields_set - {"path"}}
        source = replace(_model_source(registered, file.parent), **own)
    with problems.collecting(), pointing_at(place.at("path").where):
        for path in (source.path, *source.components.values()):
            model_kind(path)
        return Named(source, entry.path or ", ".join(entry.components), place.where)
    return None


def resolve_dataset(
    place: Place, base: Path, workspace: WorkspaceDir | None, problems: Problems
) -> Named[DataSource] | None:
    if (entry := parse(DatasetEntry, place, problems)) is None:
        return None
    name, names = entry.path, workspace.registrations("dataset") if workspace else {}
    if file := names.get(name):
        document = try_document(file, problems)
        if not document or (registered := parse(DatasetRegistration, document.at(), problems)) is None:
            return None
        own = {key: getattr(entry, key) for key in entry.model_fields_set - {"path"}}
        entry, base = registered.model_copy(update=own), file.parent
    with problems.collecting(), pointing_at(place.at("path").where):
        source = _data_source(entry, base)
        if not file and not source.path.exists() and (close := nearest(name, names, count=1)):
            raise InputError(f"There is no data set `{name}`.", f"Did you mean the registered `{close[0]}`?")
        data_format(source.path)
        return Named(source, name, place.where)
    return None


def located(error: InputError, where: str, lead: str = "") -> InputError:
    """An engine's error, put at the line that names what it is about."""
    file = error.where and (shown(Path(error.where)) if Path(error.where).is_absolute() else error.where)
    return InputError(
        lead + (f"{file}: {error.problem}" if file and file != where else error.problem), error.fix, where
    )


@contextmanager
def pointing_at(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise located(error, where) from error


def local_path(text: str, base: Path) -> Path:
    return Path(os.path.abspath(base / os.path.expanduser(text)))  # noqa: PTH100, PTH111 (links are kept)


def is_local(text: str, base: Path) -> bool:
    """Whether text that may be a hub id names a file or a folder."""
    looks_local = text.startswith((".", "/", "~")) or text.count("/") > 1 or text.lower().endswith(FILE_SUFFIXES)
    return looks_local or os.path.exists(local_path(text, base))  # noqa: PTH110 (a name too long is no error)


def move_paths(entry: Place, registry: str | None, old_base: Path, new_base: Path, workspace: WorkspaceDir) -> None:
    """Rewrites an entry's paths for a file in another folder.

    What lies inside the workspace moves with it, so it is named relatively; anything else is named in full.
    """
    own = entry if isinstance(entry.value, str) else entry.at("path")
    components = (entry.at("components", name) for name in entry.at("components").names())
    for place in (own, entry.at("preprocess", "tokenizer"), *components):
        text = place.value
        if not isinstance(text, str) or not is_local(text, old_base):
            continue
        if place is own and registry and text in workspace.registrations(registry):
            continue
        path = local_path(text, old_base)
        moved = os.path.relpath(path, new_base) if path.is_relative_to(workspace.root) else str(path)
        place.replace(f"./{moved}" if is_name(moved) else moved)


def _model_source(entry: ModelEntry, base: Path) -> ModelSource:
    def placed(text: str) -> str:
        return str(local_path(text, base)) if is_local(text, base) else text

    preprocess = entry.preprocess.described()
    if isinstance(preprocess, TextPreprocess) and preprocess.tokenizer:
        preprocess = replace(preprocess, tokenizer=placed(preprocess.tokenizer))
    path = placed(entry.path)
    homes = (base, Path(path))  # a component may also lie in the folder that `path` names
    components = {
        name: str(local_path(file, next((home for home in homes if local_path(file, home).is_file()), base)))
        for name, file in entry.components.items()
    }
    if not components and Path(path).is_absolute() and os.path.isfile(Path(path, CARD_FILE)):  # noqa: PTH113
        # One of np's exports, whose config.json has no PyTorch weights beside it.
        components = {each.name: str(in_any_form(Path(path, each.file))) for each in read_card(Path(path)).components}
        path = str(graph_file(Path(path)) or path)
    elif not components and Path(path).is_absolute() and os.path.isdir(path):  # noqa: PTH112
        with suppress(InputError):  # a damaged config.json is reported where the model is located
            path = str(Path(path, graph_in(ModelFolder(Path(path))) or ""))
    path = next(iter(components.values()), path)
    return ModelSource(path, entry.task, entry.revision, entry.shapes, preprocess, components)


def _data_source(entry: DatasetEntry, base: Path) -> DataSource:
    source = DataSource(local_path(entry.path, base), entry.columns.described(), entry.label_map)
    if not (entry.split or entry.subset or entry.revision):
        return source
    if (is_here := is_local(entry.path, base)) and not source.path.is_dir():
        problem = "`split`, `subset` and `revision` apply to a hub id or a folder, and this is neither."
        raise InputError(problem, "Remove them, or check the path.", str(source.path))
    return fetched(
        HubSplit(str(source.path) if is_here else entry.path, entry.split, entry.subset, entry.revision), source
    )
