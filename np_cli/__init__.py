"""np makes neural networks smaller and faster, and checks each result.

The public API is what `__all__` names. Everything else is internal.
"""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from np_cli import errors

if TYPE_CHECKING:
    from np_cli.api.experiment import Experiment, Validation
    from np_cli.api.workspace import Project, Workspace, init_workspace, open_workspace
    from np_cli.report.model import Report
    from np_cli.report.trials import verdict
    from np_cli.runner.export import Export
    from np_cli.runner.tasks import Observer
    from np_cli.workspace.jobs import Job

__all__ = [
    "Experiment",
    "Export",
    "Job",
    "Observer",
    "Project",
    "Report",
    "Validation",
    "Workspace",
    "errors",
    "export",
    "init_workspace",
    "open_workspace",
    "run",
    "validate",
    "verdict",
]

# A name is imported when it is first used, so that importing any part of np stays instant.
_HOMES = {
    "api.experiment": ("Experiment", "Validation"),
    "api.workspace": ("Project", "Workspace", "init_workspace", "open_workspace"),
    "report.model": ("Report",),
    "report.trials": ("verdict",),
    "runner.export": ("Export",),
    "runner.tasks": ("Observer",),
    "workspace.jobs": ("Job",),
}

if not TYPE_CHECKING:  # to a type checker, this would make every misspelt name exist

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


def validate(experiment: str | PathLike[str] = ".") -> None:
    """Raises an InputError that lists every error in an experiment's files."""
    _open(experiment).validate()


def run(
    experiment: str | PathLike[str] = ".",
    *,
    overrides: Sequence[str] = (),
    force: bool = False,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Runs an experiment, and returns what report.json holds. `overrides` are `KEY=VALUE`, as for `--set`."""
    return _open(experiment).run(overrides, force=force, trust_code=trust_code).model_dump(mode="json")


def export(
    experiment: str | PathLike[str],
    output: str | PathLike[str],
    *,
    checkpoint: str = "OUTPUT_MODEL",
    trial: int | None = None,
    force: bool = False,
    anyway: bool = False,
) -> list[Path]:
    """Copies the last run's result, or a step's, into a folder, and returns the files."""
    exported = _open(experiment).export(output, checkpoint=checkpoint, trial=trial, force=force, anyway=anyway)
    return [exported.output / file for file in exported.files]


def _open(folder: str | PathLike[str]) -> Experiment:
    from np_cli.api.experiment import Experiment

    return Experiment(folder)
