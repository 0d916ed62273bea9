"""Making projects, experiments, registrations and detail files. Nothing is written until it is known to be good."""

import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from np_cli.config.assignments import Files
from np_cli.config.detail_file import detail_blocks, fresh_detail, shared_blocks
from np_cli.config.detail_update import Update, update_detail
from np_cli.config.document import Document, Value, load_document, read_text
from np_cli.config.parsing import parse
from np_cli.config.problems import Problems, shown, suggest
from np_cli.config.project import DatasetRegistration, ModelRegistration, ProjectFile, ProjectOptions
from np_cli.config.recipe import resolve_recipe
from np_cli.config.run_files import DETAIL_FILE, PROJECT_FILE, RUN_FILE
from np_cli.config.scaffold import project_text, render_template, run_text, steps_named
from np_cli.config.sweep import apply_point, take_grid
from np_cli.config.yaml_text import styled_like
from np_cli.data.formats import has_labels
from np_cli.errors import InputError
from np_cli.models.source import component_names, guess_task
from np_cli.targets.table import find_target
from np_cli.workspace.arguments import described_by, drop_registration_keys, flag_name, set_in_entry, set_shapes
from np_cli.workspace.experiment import DATA_ROLES, ProjectSpec, load_project, resolve_project
from np_cli.workspace.jobs import Jobs
from np_cli.workspace.layout import WorkspaceDir, check_name, experiments_of, find_experiment
from np_cli.workspace.sources import local_path, move_paths, resolve_dataset, resolve_model
from np_cli.writing import refuse_existing, write_texts, write_whole

_RESULTS = "report.json\nreport.html\nlogs/\n[0-9][0-9]_*/\n"


def create_project(
    workspace: WorkspaceDir,
    folder: Path,
    flags: Mapping[str, Value],
    shapes: Sequence[str] = (),
    copy_config: str | None = None,
    *,
    columns: Sequence[str] = (),
    force: bool = False,
) -> None:
    """Writes project.yaml. `flags` holds its keys and `task`, whose paths start from the current folder."""
    text, _ = draft_project(workspace, folder, flags, shapes, copy_config, columns)
    workspace.ensure_state()
    write_texts(folder, {PROJECT_FILE: text}, force=force)


def draft_project(
    workspace: WorkspaceDir,
    folder: Path,
    flags: Mapping[str, Value],
    shapes: Sequence[str],
    copy_config: str | None,
    columns: Sequence[str],
) -> tuple[str, ProjectSpec]:
    """The text of that file, and what it means."""
    problems = Problems()
    original = workspace.project(copy_config) / PROJECT_FILE if copy_config else None
    document = load_document(original, problems) if original else Document("np projects create", {})
    if original:
        for key in ("model", *DATA_ROLES):
            move_paths(document.at(key), "model" if key == "model" else "dataset", original.parent, folder, workspace)
    elif not flags.get("model"):
        raise InputError("A project needs a model.", "Add `--model` with a hub id or a path.")
    for key, value in flags.items():
        if value is not None:
            _set_flag(document, key, value, folder, workspace)
    set_shapes(document.at("model"), shapes)
    _set_columns(document, columns, folder, workspace)
    project = problems.checked(resolve_project(document, folder, workspace, problems))
    assert isinstance(document.root, dict)
    unchanged = original and document.root == load_document(original, problems).root
    return read_text(original) if original and unchanged else project_text(document.root), project


def create_experiment(
    workspace: WorkspaceDir,
    project_folder: Path,
    name: str,
    steps: str | None,
    copy_config: str | None = None,
    *,
    force: bool = False,
) -> Path:
    check_name(name, "an experiment")
    folder = project_folder / name
    if not force:
        refuse_existing(folder / RUN_FILE, f"The experiment `{name}`")
    if copy_config and steps:
        raise InputError("`--copy-config` brings its own steps.", "Leave out `--steps`, and edit run.yaml afterwards.")
    if copy_config:
        original = _experiment_named(copy_config, project_folder, workspace)
        texts = {file: read_text(original / file) for file in (RUN_FILE, DETAIL_FILE) if (original / file).exists()}
    else:
        project = load_project(project_folder, workspace)
        usual = find_target(project.target).usual_steps
        kinds = steps_named(usual if steps is None else steps, project.target)
        data = project.evaluation or project.calibration
        task = guess_task(project.model.source)
        is_labelled = data is not None and has_labels(data.source, task)
        texts = {
            RUN_FILE: run_text(
                kinds, task, find_target(project.target), has_data=data is not None, has_labels=is_labelled
            )
        }
    return write_experiment(workspace, folder, texts, force=force)


def write_experiment(workspace: WorkspaceDir, folder: Path, texts: dict[str, str], *, force: bool = False) -> Path:
    for file in () if force else texts:
        refuse_existing(folder / file, f"The file {file}")
    workspace.ensure_state()
    if not folder.exists():
        Jobs(workspace).disown(folder)
    if not os.path.lexists(folder / ".gitignore"):
        texts[".gitignore"] = _RESULTS
    write_texts(folder, texts, force=force)
    return folder


def create_registration(
    workspace: WorkspaceDir, kind: str, file: str, name: str | None, *, force: bool = False
) -> Path:
    """Registers what a YAML file describes, or else the model or data set `file` itself."""
    problems, given = Problems(), Path(file)
    document, base = described_by(file, problems)
    parse(ModelRegistration if kind == "model" else DatasetRegistration, document.at(), problems)
    problems.raise_any()
    own_name = given.stem if given.is_file() else local_path(file, Path.cwd()).name
    name_where = "--name" if name else document.at("name").where
    name = name or str(document.at("name").value or own_name)
    check_name(name, f"a {kind}", name_where)
    path = workspace.root / f"{kind}s" / f"{name}.yaml"
    entries = drop_registration_keys(document)
    move_paths(document.at(), None, base, path.parent, workspace)
    resolve = resolve_model if kind == "model" else resolve_dataset
    resolve(document.at(), path.parent, None, problems)  # with no workspace: one registration cannot name another
    problems.raise_any()
    if path.exists() and path.resolve() == given.resolve():
        return path
    if not force:
        refuse_existing(path, f"The {kind} `{name}`", "Choose another `--name`, or replace it with `--force`.")
    text = render_template("registration.yaml", kind=kind, entries=entries)
    workspace.ensure_state()
    write_texts(path.parent, {path.name: text}, force=force)
    return path


def write_detail(given: Path, *, force: bool = False) -> tuple[Path, Update]:
    """Writes or updates run.detail.yaml, which needs neither the model nor the data."""
    workspace, folder = find_experiment(given)
    problems, path = Problems(), folder / DETAIL_FILE
    project, run = (load_document(file, problems) for file in (folder.parent / PROJECT_FILE, folder / RUN_FILE))
    files = Files(project, run, Document(""))
    grid, by_trial = take_grid(files, (), problems), []
    for point in grid.points():
        apply_point(grid, point, own := deepcopy(files), (), folder, problems)
        by_trial.append(_trial_blocks(own, folder, workspace, problems))
    blocks = shared_blocks(by_trial)
    if path.exists() and not force:
        update = update_detail(read_text(path), shown(path), blocks)
    else:
        update = Update(fresh_detail(blocks), list(blocks), [])
    workspace.ensure_state()
    original = path.read_bytes().decode(errors="replace") if path.is_file() else ""
    if (text := styled_like(update.text, original)) != original:
        write_whole(path, text)
    return path, update


def _trial_blocks(files: Files, folder: Path, workspace: WorkspaceDir, problems: Problems) -> dict[str, list[str]]:
    project = files.project.at()
    options = parse(ProjectOptions, project, problems, ("model", *DATA_ROLES), ProjectFile.model_fields)
    options = options or ProjectOptions()
    recipe = resolve_recipe(files.run, Document(""), options.target, problems)
    problems.raise_any()
    model = resolve_model(project.at("model"), folder.parent, workspace, Problems())
    task, components = (guess_task(model.source), component_names(model.source)) if model else (None, ())
    return detail_blocks(recipe, options.target, options.gpu_device, task, components)


def _set_flag(document: Document, key: str, value: Value, folder: Path, workspace: WorkspaceDir) -> None:
    flag = flag_name(key)
    if key == "task":
        set_in_entry(document.at("model"), (key,), value, flag)
        return
    document.at(key).override(value, flag)
    if key in ("model", *DATA_ROLES):
        path = value.get("path") if isinstance(value, dict) else value
        kind = None if os.path.exists(str(path)) else "model" if key == "model" else "dataset"  # noqa: PTH110
        move_paths(document.at(key), kind, Path.cwd(), folder, workspace)


def _set_columns(document: Document, columns: Sequence[str], folder: Path, workspace: WorkspaceDir) -> None:
    """Names columns in both data sets, but no label in a calibration set that lacks it."""
    places = {role: document.at(role) for role in DATA_ROLES if document.at(role).value}
    for column in columns:
        key, equals, name = column.partition("=")
        if not (equals and places):
            fix = "Write it like `text=query`, and give `--calibration` or `--evaluation`."
            raise InputError("This is not ROLE=COLUMN of a data set.", fix, f"--column {column}")
        for role, place in places.items():
            if key == "label" and role == "calibration" and len(places) > 1:
                data = resolve_dataset(place, folder, workspace, Problems())
                if not (data and has_labels(replace(data.source, columns=replace(data.source.columns, label=name)))):
                    continue
            set_in_entry(place, ("columns", key), name or None, f"--column {column}")


def _experiment_named(name: str, project_folder: Path, workspace: WorkspaceDir) -> Path:
    known = experiments_of(project_folder) | {
        f"{project}/{experiment}": path
        for project, folder in workspace.projects.items()
        for experiment, path in experiments_of(folder).items()
    }
    if name in known or (Path(name) / RUN_FILE).is_file():
        return known.get(name, Path(name))
    raise InputError(f"There is no experiment `{name}`.", suggest(name, known), "--copy-config")
