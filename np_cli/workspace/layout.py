"""Where things lie in a workspace, and how to find them from the current folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from np_cli.config.problems import shown, suggest
from np_cli.config.run_files import PROJECT_FILE, RUN_FILE
from np_cli.errors import InputError
from np_cli.workspace.state import prepare_state

_NAME = re.compile(r"\w[\w.+-]{0,63}")


@dataclass(frozen=True)
class WorkspaceDir:
    root: Path

    @property
    def state(self) -> Path:
        return self.root / ".np"

    @property
    def projects(self) -> dict[str, Path]:
        return _folders_with(self.root / "projects", PROJECT_FILE)

    def name_of(self, folder: Path) -> str:
        """A folder's path from the root, which stays true when the workspace is moved."""
        return os.path.relpath(folder, self.root)

    def registrations(self, kind: str) -> dict[str, Path]:
        """The files of the registered things of a kind, `model` or `dataset`."""
        return {path.stem: path for path in sorted((self.root / f"{kind}s").glob("*.yaml"))}

    def ensure_state(self) -> None:
        """Makes `.np/`, which a fresh clone lacks, and repairs it."""
        prepare_state(self.state)

    def project(self, name: str | None) -> Path:
        """A project's folder: the one named, the one that holds the current folder, or the only one."""
        projects = self.projects
        if name is None:
            around = [path for path in projects.values() if Path.cwd().is_relative_to(path.resolve())]
            if around or len(projects) == 1:
                return (around or list(projects.values()))[0]
        elif name in projects:
            return projects[name]
        if not projects:
            raise InputError("The workspace has no project.", "Make one with `np projects create NAME --model M`.")
        if name is None:
            raise InputError("The workspace has several projects.", f"Name one of: {', '.join(projects)}.")
        raise InputError(f"There is no project `{name}`.", suggest(name, projects))


def find_workspace(start: Path = Path()) -> WorkspaceDir | None:
    start = Path(os.path.abspath(start))  # noqa: PTH100 (links are kept: a project may be one)
    for folder in (start, *start.parents):
        if (folder / ".np").is_dir() or any(folder.glob(f"projects/*/{PROJECT_FILE}")):
            return WorkspaceDir(folder)
    return None


def current_workspace() -> WorkspaceDir:
    if workspace := find_workspace():
        return workspace
    fix = "Change into one, or start one with `np workspace init` or `np projects create`."
    raise InputError("This folder is not inside a workspace.", fix, str(Path.cwd()))


def experiments_of(project: Path) -> dict[str, Path]:
    return _folders_with(project, RUN_FILE)


def experiment_in(project: Path, name: str) -> Path:
    if name not in (known := experiments_of(project)):
        raise InputError(f"There is no experiment `{name}`.", suggest(name, known) if known else "Create it first.")
    return known[name]


def experiment_name(folder: Path) -> str:
    """`project/experiment`"""
    return f"{folder.parent.name}/{folder.name}"


def find_experiment(given: Path) -> tuple[WorkspaceDir, Path]:
    """The workspace and the experiment's folder, from that folder or a file in it."""
    folder = Path(os.path.abspath(given.parent if given.is_file() else given))  # noqa: PTH100
    workspace = find_workspace(folder)
    if not (folder / RUN_FILE).is_file():
        projects = workspace.projects.values() if workspace else ()
        known = [shown(path) for project in projects for path in experiments_of(project).values()]
        fix = f"Change into an experiment's folder, or name it. {suggest(str(given), known)}"
        if str(given).isdecimal():
            fix = f"Name an experiment's folder. `np jobs info {given}` shows which one that job belongs to."
        problem = f"This folder holds no {RUN_FILE}." if folder.is_dir() else "There is no such folder."
        raise InputError(problem, fix if known else "Make one with `np experiments create NAME`.", str(folder))
    if workspace is None or not (folder.parent / PROJECT_FILE).is_file():
        fix = "An experiment lies in projects/<project>/<experiment>/. `np projects create` makes the project."
        raise InputError(f"The folder above this experiment is not a project with a {PROJECT_FILE}.", fix, str(folder))
    return workspace, folder


def is_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def check_name(name: str, noun: str, where: str | None = None) -> None:
    if not is_name(name):
        fix = "Use up to 64 letters, digits, `-`, `_`, `+` and `.`, starting with a letter or a digit."
        raise InputError(f"`{name}` cannot be the name of {noun}.", fix, where)


def _folders_with(parent: Path, file: str) -> dict[str, Path]:
    return {path.parent.name: path.parent for path in sorted(parent.glob(f"*/{file}"))}
