"""An experiment's three files, read and checked together. No model is opened."""

import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from np_cli.config.assignments import Files, apply_assignments
from np_cli.config.document import Document, load_document, try_document
from np_cli.config.parsing import parse
from np_cli.config.problems import Problems, shown
from np_cli.config.project import ProjectFile, ProjectOptions
from np_cli.config.recipe import Recipe, Step, resolve_recipe
from np_cli.config.run_files import DETAIL_FILE, PROJECT_FILE, RUN_FILE
from np_cli.config.suitability import check_measures, check_target
from np_cli.config.sweep import add_trial_errors, apply_point, take_grid
from np_cli.config.winner import Ladder, shared_ladder, winner_errors
from np_cli.data.descriptions import DataSource
from np_cli.errors import InputError
from np_cli.models.source import ModelSource, guess_task, is_hub_id
from np_cli.workspace.digests import file_digest
from np_cli.workspace.layout import WorkspaceDir, experiment_name, find_experiment
from np_cli.workspace.sources import Named, pointing_at, resolve_dataset, resolve_model

DATA_ROLES = ("calibration", "evaluation")


@dataclass(frozen=True)
class ProjectSpec:
    model: Named[ModelSource]
    calibration: Named[DataSource] | None
    evaluation: Named[DataSource] | None
    gpu_device: str
    target: str

    def inputs(self) -> dict[str, Named[Any]]:
        """The data sets and then the model, by role. The data is at hand, while the model may need a download."""
        roles = {"calibration": self.calibration, "evaluation": self.evaluation, "model": self.model}
        return {role: named for role, named in roles.items() if isinstance(named, Named)}


@dataclass(frozen=True)
class ExperimentSpec:
    workspace: WorkspaceDir
    folder: Path
    project: ProjectSpec
    recipe: Recipe
    device: str  # as asked for; it may be `auto`
    device_where: str
    batch_size_where: str
    assignments: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)  # hashes of the YAML files, as they were read
    settings: Mapping[str, object] = field(default_factory=dict)  # its point in the sweep, if it is a trial of one
    ladder: Ladder | None = None  # in a sweep that names a winner

    @property
    def name(self) -> str:
        return experiment_name(self.folder)

    def datasets_of(self, step: Step, problems: Problems) -> dict[str, DataSource]:
        """The data sets that a step's own keys name, by key."""
        places = {key: step.place_of((key,)) for key in step.resolved.datasets}
        found = {key: resolve_dataset(place, self.folder, self.workspace, problems) for key, place in places.items()}
        return {key: named.source for key, named in found.items() if named}


def resolve_project(
    document: Document, folder: Path, workspace: WorkspaceDir, problems: Problems
) -> ProjectSpec | None:
    options = parse(ProjectOptions, document.at(), problems, ("model", *DATA_ROLES), ProjectFile.model_fields)
    model = None
    if document.at("model").value is not None:
        model = resolve_model(document.at("model"), folder, workspace, problems)
    elif not isinstance(document.root, str | list):
        problems.add(document.at("model").error("`model` is missing.", "Add `model:` with a hub id or a path."))
    calibration, evaluation = (
        None if document.at(role).value is None else resolve_dataset(document.at(role), folder, workspace, problems)
        for role in DATA_ROLES
    )
    if options is None or model is None:
        return None
    with problems.collecting(), pointing_at(model.where):
        check_target(model.source, options.target, model.source.task)
    return ProjectSpec(model, calibration, evaluation, options.gpu_device, options.target)


def load_project(folder: Path, workspace: WorkspaceDir) -> ProjectSpec:
    problems = Problems()
    document = load_document(folder / PROJECT_FILE, problems)
    return problems.checked(resolve_project(document, folder, workspace, problems))


def load_experiment(given: Path, assignments: Sequence[str] = ()) -> ExperimentSpec:
    """The experiment, or the first trial of its sweep."""
    return load_trials(given, assignments)[0]


def load_trials(given: Path, assignments: Sequence[str] = ()) -> list[ExperimentSpec]:
    """A trial for each point of the sweep, or just the experiment. Raises every error in the files at once."""
    workspace, folder = find_experiment(given)
    problems, paths = Problems(), (folder.parent / PROJECT_FILE, folder / RUN_FILE, folder / DETAIL_FILE)
    digests = {path.name: file_digest(path) for path in paths if os.access(path, os.R_OK) and path.is_file()}
    project_file, run, detail = (try_document(path, problems) if path.exists() else None for path in paths)
    detail = detail or Document(shown(folder / DETAIL_FILE))
    if not (project_file and run):  # the errors of the files that can be read are reported too
        project = project_file and resolve_project(project_file, folder.parent, workspace, problems)
        if run:
            resolve_recipe(run, detail, (project or ProjectOptions()).target, problems)
        problems.raise_any()
    assert project_file and run
    files = Files(project_file, run, detail)
    assigned = apply_assignments(assignments, files, problems)
    grid = take_grid(files, assigned, problems)
    trials, errors = [], []
    for point in grid.points():
        own, own_problems = deepcopy(files), Problems()
        apply_point(grid, point, own, assigned, folder, own_problems)
        if trial := _resolve(workspace, folder, own, own_problems):
            for error in (
                ()
                if own_problems.errors()
                else winner_errors(trial.recipe, own.run.at("winner"), is_sweep=bool(grid.axes))
            ):
                own_problems.add(error)
            read = digests | _registration_digests(trial)
            trials.append(replace(trial, assignments=tuple(assignments), files=read, settings=grid.settings(point)))
        errors.append(own_problems)
    add_trial_errors(grid, errors, problems)
    problems.raise_any()
    if not trials[0].recipe.winner:
        return trials
    ladder = shared_ladder([trial.recipe for trial in trials], [trial.project.target for trial in trials])
    return [replace(trial, ladder=ladder) for trial in trials]


def _resolve(workspace: WorkspaceDir, folder: Path, files: Files, problems: Problems) -> ExperimentSpec | None:
    project_file, detail = files.project, files.detail
    project = resolve_project(project_file, folder.parent, workspace, problems)
    recipe = resolve_recipe(files.run, detail, (project or ProjectOptions()).target, problems)
    if all(project_file.at(role).value is None for role in DATA_ROLES):
        _refuse_what_needs_data(recipe, project_file.name, problems)
    if project is None:
        return None
    if project.model.source.task or not is_hub_id(project.model.source.path):  # else it may take a download to tell
        with problems.collecting():
            has_data = bool(project.evaluation or project.calibration)
            check_measures(recipe, guess_task(project.model.source), has_data=has_data)
    device = recipe.gpu_device or project.gpu_device
    device_place = detail.at("detail", "gpu_device") if recipe.gpu_device else project_file.at("gpu_device")
    batch_size_place = detail.at("detail", "batch_size")
    return ExperimentSpec(workspace, folder, project, recipe, device, device_place.where, batch_size_place.where)


def _registration_digests(trial: ExperimentSpec) -> dict[str, str]:
    names = [named.name for named in trial.project.inputs().values()]
    names += [str(step.place_of((key,)).value) for step in trial.recipe.steps for key in step.resolved.datasets]
    workspace = trial.workspace
    used = (
        file for kind in ("model", "dataset") for name, file in workspace.registrations(kind).items() if name in names
    )
    return {workspace.name_of(file): file_digest(file) for file in used}


def _refuse_what_needs_data(recipe: Recipe, project_file: str, problems: Problems) -> None:
    for step in recipe.steps:
        if need := step.resolved.needs_calibration:
            fix = f"Add `calibration:` to {project_file}, or {need.otherwise}."
            problems.add(step.place_of((need.key,)).error(f"{step.id} needs calibration data, and there is none.", fix))
    for use in recipe.label_uses():
        fix = f"Add a labelled `evaluation:` to {project_file}, or use a metric such as SNR or AGREEMENT."
        problems.add(InputError(f"{use.metric} needs labels, and the project has no data.", fix, use.where))
