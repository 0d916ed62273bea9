"""Workspaces and projects: finding experiments, and creating them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from np_cli.api.experiment import Experiment, as_yaml
from np_cli.api.in_memory import Writer, array_writer, module_writer, written
from np_cli.config.document import Value, parse_document
from np_cli.config.problems import Problems
from np_cli.config.run_files import PROJECT_FILE
from np_cli.errors import InputError
from np_cli.workspace import create, layout
from np_cli.writing import refuse_existing

if TYPE_CHECKING:
    import torch
    from numpy.typing import ArrayLike

Source = str | os.PathLike[str] | Mapping[str, Any]
"""What project.yaml takes for a model or a data set: a path, a name, or a mapping."""


class Project:
    """A model with its data."""

    def __init__(self, workspace: layout.WorkspaceDir, folder: Path) -> None:
        self._layout = workspace
        self.folder = folder

    def __repr__(self) -> str:
        return f"<Project {self.folder}>"

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def experiments(self) -> dict[str, Experiment]:
        return {name: Experiment(folder) for name, folder in layout.experiments_of(self.folder).items()}

    def experiment(self, name: str) -> Experiment:
        return Experiment(layout.experiment_in(self.folder, name))

    def create_experiment(
        self,
        name: str,
        steps: str | Sequence[str] | None = None,
        *,
        copy_config: str | None = None,
        force: bool = False,
    ) -> Experiment:
        """Writes a run.yaml that suits the project. `steps` are names or short names, such as `["go", "gq"]`."""
        listed = steps if steps is None or isinstance(steps, str) else ",".join(steps)
        return Experiment(create.create_experiment(self._layout, self.folder, name, listed, copy_config, force=force))


class Workspace:
    """A folder of projects. It need not exist: its first project makes it."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(os.path.abspath(Path(root).expanduser()))  # noqa: PTH100 (links are kept)
        self._layout = layout.WorkspaceDir(self.root)

    def __repr__(self) -> str:
        return f"Workspace({str(self.root)!r})"

    @property
    def projects(self) -> dict[str, Project]:
        return {name: Project(self._layout, folder) for name, folder in self._layout.projects.items()}

    def project(self, name: str | None = None) -> Project:
        """Without a name, the one that holds the current folder, or the only one."""
        return Project(self._layout, self._layout.project(name))

    def create_project(
        self,
        name: str,
        model: Source | torch.nn.Module | None = None,
        *,
        calibration: Source | ArrayLike | None = None,
        evaluation: Source | ArrayLike | None = None,
        example_inputs: object = None,
        dynamic_shapes: object = None,
        gpu_device: str | Sequence[str] | None = None,
        target: str | None = None,
        task: str | None = None,
        shapes: Mapping[str, Sequence[int | str]] | Sequence[str] = (),
        columns: Mapping[str, str | None] | Sequence[str] = (),
        copy_config: str | None = None,
        force: bool = False,
    ) -> Project:
        """Writes project.yaml, and beside it whatever is given in memory. Paths start from the current folder.

        A module needs `example_inputs`: a tensor, a tuple of arguments or a dict of keyword arguments. The first axis
        of each is dynamic where the module allows it, unless `dynamic_shapes` says otherwise, as in `torch.export`.
        A data set in memory is an array, or a dict of arrays by input name with the labels under `label`.
        """
        layout.check_name(name, "a project")
        folder = self.root / "projects" / name
        if not force:
            refuse_existing(folder / PROJECT_FILE, f"The project `{name}`")
        entries: dict[str, object] = {"model": model, "calibration": calibration, "evaluation": evaluation}
        writers: dict[str, Writer] = {}
        if not (model is None or isinstance(model, str | os.PathLike | Mapping)):
            entries["model"] = folder / "model.pt2"
            writers["model.pt2"] = module_writer(model, example_inputs, dynamic_shapes)
        elif isinstance(model, Mapping) and any(hasattr(value, "detach") for value in model.values()):
            raise InputError("A state dict does not hold the model's code.", "Give the nn.Module itself.", "model")
        elif example_inputs is not None or dynamic_shapes is not None:
            raise InputError("Only an nn.Module takes `example_inputs` and `dynamic_shapes`.", "Use `shapes`.", "model")
        for role, data in (("calibration", calibration), ("evaluation", evaluation)):
            if not _is_description(data):
                entries[role] = folder / f"{role}.npz"
                writers[f"{role}.npz"] = array_writer(data, role)
        entries |= {"gpu_device": gpu_device, "target": target, "task": task}
        if isinstance(shapes, Mapping):
            shapes = [f"{input}={','.join(map(str, shape))}" for input, shape in shapes.items()]
        if isinstance(columns, Mapping):
            columns = [f"{role}={name or ''}" for role, name in columns.items()]
        flags = {key: _as_value(entry, key) for key, entry in entries.items()}
        with written(folder, writers, force=force):
            create.create_project(self._layout, folder, flags, shapes, copy_config, columns=columns, force=force)
        return Project(self._layout, folder)


def open_workspace(path: str | os.PathLike[str] = ".") -> Workspace:
    """The workspace that holds this folder."""
    if found := layout.find_workspace(start := Path(path).expanduser()):
        return Workspace(found.root)
    fix = "Start one with `np_cli.Workspace(path).create_project(...)` or `np_cli.init_workspace(path)`."
    raise InputError("This folder is not inside a workspace.", fix, str(start.absolute()))


def init_workspace(path: str | os.PathLike[str]) -> Workspace:
    """Starts a workspace with the project `sample`, whose experiment `int8` runs as it is."""
    from np_cli.workspace.sample import create_sample  # it imports onnx

    workspace = Workspace(Path(path).expanduser().resolve())
    create_sample(workspace._layout)
    return workspace


def _is_description(data: object) -> bool:
    """Whether it names data, as project.yaml does. In a mapping of arrays, a `path` would be an array too."""
    return data is None or isinstance(data.get("path") if isinstance(data, Mapping) else data, str | os.PathLike)


def _as_value(entry: object, key: str) -> Value:
    if entry is None or isinstance(entry, str):
        return entry
    problems = Problems()
    return problems.checked(parse_document(as_yaml(entry, key), key, problems)).root
