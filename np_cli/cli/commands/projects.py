"""np workspace and np projects"""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from np_cli.api.workspace import Workspace, init_workspace
from np_cli.cli.options import (
    HERE,
    Columns,
    DeviceOption,
    FormatOption,
    OutputFormat,
    ProjectOption,
    Shapes,
    TaskOption,
)
from np_cli.cli.output import show
from np_cli.cli.tables import show_facts, show_rows
from np_cli.config.problems import shown
from np_cli.config.project import TARGETS
from np_cli.config.run_files import PROJECT_FILE
from np_cli.errors import InputError
from np_cli.workspace.experiment import load_project
from np_cli.workspace.layout import current_workspace, experiments_of, find_workspace
from np_cli.workspace.listing import written_path

workspace_app = typer.Typer()
app = typer.Typer()

_SET_BY_A_RUN = ("weights", "commits", "side_folder")


@workspace_app.command()
def init(path: Annotated[Path, typer.Argument(help="The workspace's folder.")] = HERE) -> None:
    """Start a workspace, with a sample project that runs as it is."""
    workspace = init_workspace(path)
    sample = workspace.project("sample").experiment("int8").folder
    show(f"Made a workspace in {workspace.root}\nTry its sample: np run {shlex.quote(shown(sample))}")


@app.command()
def create(
    name: Annotated[str, typer.Argument()],
    model: Annotated[str | None, typer.Option(help="A hub id, a folder, a model file or a registered name.")] = None,
    calibration: Annotated[str | None, typer.Option(help="The data that steps calibrate on.")] = None,
    evaluation: Annotated[str | None, typer.Option(help="The data that results are measured on.")] = None,
    calibration_split: Annotated[
        str | None, typer.Option(help="If that data is a hub id: its split, such as train[:512].")
    ] = None,
    evaluation_split: Annotated[str | None, typer.Option(help="The same for the evaluation data.")] = None,
    subset: Annotated[str | None, typer.Option(help="The configuration that those splits belong to.")] = None,
    gpu_device: DeviceOption = None,
    target: Annotated[
        str | None,
        typer.Option(help=f"The runtime: {', '.join(TARGETS.choices)}.", autocompletion=lambda: TARGETS.choices),
    ] = None,
    task: TaskOption = None,
    shape: Shapes = None,
    column: Columns = None,
    copy_config: Annotated[str | None, typer.Option(metavar="PROJECT", help="Start from another project.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the project.yaml of that name.")] = False,
) -> None:
    """Create a project. Outside a workspace, this starts one in the current folder."""
    if subset and not (calibration_split or evaluation_split):
        raise InputError("A subset needs a split.", "Add `--calibration-split` or `--evaluation-split`.", "--subset")
    around = find_workspace()
    project = Workspace(around.root if around else Path.cwd()).create_project(
        name,
        model,
        calibration=_data_entry("calibration", calibration, calibration_split, subset),
        evaluation=_data_entry("evaluation", evaluation, evaluation_split, subset),
        gpu_device=gpu_device,
        target=target,
        task=task,
        shapes=shape or (),
        columns=column or (),
        copy_config=copy_config,
        force=force,
    )
    show(f"Wrote {shown(project.folder / PROJECT_FILE)}\nNext: np experiments create first --project {name}")


def _data_entry(role: str, path: str | None, split: str | None, subset: str | None) -> str | dict[str, str] | None:
    if not split:
        return path
    if not path:
        raise InputError("There is no data set for this split.", f"Add `--{role}` with a hub id.", f"--{role}-split")
    return {"path": path, "split": split} | ({"subset": subset} if subset else {})


@app.command()
def ls(format: FormatOption = OutputFormat.TABLE) -> None:
    """List the workspace's projects."""
    rows = [
        {"name": name, "model": written_path(folder / PROJECT_FILE, "model"), "experiments": [*experiments_of(folder)]}
        for name, folder in current_workspace().projects.items()
    ]
    show_rows(rows, format, "There are no projects. `np projects create` makes one.")


@app.command()
def info(
    name: Annotated[str | None, typer.Argument(help="By default the current or the only one.")] = None,
    project: ProjectOption = None,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """Show a project's model, data and settings."""
    workspace = current_workspace()
    folder = workspace.project(name or project)
    loaded = load_project(folder, workspace)
    facts = {
        "name": folder.name,
        "folder": str(folder),
        "model": {key: value for key, value in asdict(loaded.model.source).items() if key not in _SET_BY_A_RUN},
        "calibration": loaded.calibration and asdict(loaded.calibration.source),
        "evaluation": loaded.evaluation and asdict(loaded.evaluation.source),
        "gpu_device": loaded.gpu_device,
        "target": loaded.target,
        "experiments": list(experiments_of(folder)),
    }
    show_facts(facts, format)
