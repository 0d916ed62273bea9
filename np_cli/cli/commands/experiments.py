"""np experiments"""

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from np_cli.api.workspace import Workspace
from np_cli.cli.options import HERE, Folder, FormatOption, OutputFormat, ProjectOption
from np_cli.cli.output import show, show_json, warn
from np_cli.cli.tables import show_facts, show_rows, show_table
from np_cli.config.problems import shown
from np_cli.config.run_files import DETAIL_FILE, RUN_FILE
from np_cli.config.steps import STEP_KINDS
from np_cli.errors import InputError
from np_cli.report.model import REPORT_FILE, read_report
from np_cli.report.trials import verdict
from np_cli.runner.compare import compare_experiments
from np_cli.runner.freshness import changes, later_job
from np_cli.workspace.create import write_detail
from np_cli.workspace.experiment import load_trials
from np_cli.workspace.layout import current_workspace, experiment_in, experiments_of
from np_cli.workspace.listing import step_names

app = typer.Typer()


def _more_steps(incomplete: str) -> list[str]:
    before, comma, _ = incomplete.rpartition(",")
    return [before + comma + kind.short_name for kind in STEP_KINDS.values()]


@app.command()
def create(
    name: Annotated[str, typer.Argument()],
    steps: Annotated[
        str | None,
        typer.Option(
            help="Of aq, go, gp, gq, ffn, roofline and search. By default go,gq; for vllm, aq.",
            autocompletion=_more_steps,
        ),
    ] = None,
    project: ProjectOption = None,
    copy_config: Annotated[str | None, typer.Option(metavar="EXPERIMENT", help="Start from its files.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the run.yaml of that name.")] = False,
) -> None:
    """Create an experiment, with a run.yaml that suits the project."""
    owner = Workspace(current_workspace().root).project(project)
    folder = owner.create_experiment(name, steps, copy_config=copy_config, force=force).folder
    show(f"Wrote {shown(folder / RUN_FILE)}\nNext: cd {shlex.quote(shown(folder))} && np run")


@app.command()
def detail(
    folder: Folder = HERE,
    force: Annotated[bool, typer.Option("--force", help="Start afresh, dropping your changes.")] = False,
) -> None:
    """Write run.detail.yaml, or add to it what run.yaml has gained. Your values and comments are kept."""
    path, update = write_detail(folder, force=force)
    show(
        f"Wrote {shown(path)}, adding {', '.join(update.added)}." if update.added else f"{shown(path)} has every block."
    )
    if update.retired:
        show(f"Commented out {', '.join(update.retired)}, which {RUN_FILE} does not have.")


@app.command()
def ls(project: ProjectOption = None, format: FormatOption = OutputFormat.TABLE) -> None:
    """List the experiments of every project, or of one."""
    workspace = current_workspace()
    projects = [workspace.project(project)] if project else workspace.projects.values()
    rows = [
        {"project": owner.name, "name": name, "steps": step_names(folder), **_last_run(folder)}
        for owner in projects
        for name, folder in experiments_of(owner).items()
    ]
    show_rows(rows, format, "There are no experiments. `np experiments create` makes one.")


@app.command()
def info(
    name: Annotated[str, typer.Argument(help="An experiment's folder or name; by default the current one.")] = ".",
    project: ProjectOption = None,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """Show what an experiment does, and how its last run ended."""
    trials = load_trials(_folder_of(name, project))
    experiment = trials[0]
    recipe = experiment.recipe
    facts = {
        "project": experiment.folder.parent.name,
        "name": experiment.folder.name,
        "folder": str(experiment.folder),
        "model": experiment.project.model.name,
        "gpu_device": experiment.device,
        "steps": [{"id": step.id, **dict(step.choices)} for step in recipe.steps],
        "profile": [entry.stage.name for entry in recipe.profiles],
        "evaluate": [entry.target.name for entry in recipe.evaluations],
        **({"sweep": list(experiment.settings), "trials": len(trials)} if experiment.settings else {}),
        "has_detail_file": (experiment.folder / DETAIL_FILE).exists(),
    }
    show_facts(facts | _last_run(experiment.folder), format)


@app.command()
def compare(
    names: Annotated[
        list[str], typer.Argument(metavar="A B ...", help="Names, PROJECT/NAME or folders. NAME:N is a sweep's trial.")
    ],
    project: ProjectOption = None,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """Show experiments' results side by side, with the settings that differ."""
    chosen = []
    for name in names:
        trial = re.fullmatch(r"(.+):([0-9]{1,9})", name)
        chosen.append((_folder_of(trial[1], project), int(trial[2])) if trial else (_folder_of(name, project), None))
    comparison = compare_experiments(chosen)
    if format is OutputFormat.JSON:
        show_json(comparison.as_json())
        return
    for table in comparison.tables():
        show_table(table)
    if not comparison.differences():
        show("\nTheir settings are the same.")
    warn(*comparison.warnings)


def _folder_of(name: str, project: str | None) -> Path:
    owner, _, own_name = name.partition("/")
    if re.fullmatch(r"[^/.][^/]*/[^/]+", name) and not (Path(name) / RUN_FILE).exists():
        name, project = own_name, owner
    if name == "." or "/" in name or (project is None and (Path(name) / RUN_FILE).exists()):
        return Path(name)
    workspace = current_workspace()
    owners = [each for each in workspace.projects.values() if name in experiments_of(each)]
    return experiment_in(owners[0] if len(owners) == 1 and not project else workspace.project(project), name)


def _last_run(folder: Path) -> dict[str, object]:
    try:
        report = read_report(folder) if (folder / REPORT_FILE).exists() else None
    except InputError as error:
        return {"status": "unknown", "result": error.problem}
    if job := later_job(folder, report):
        return {"status": job.status, "result": job.error.splitlines()[0] if job.error else job.activity}
    if report is None:
        return {"status": "not run", "result": None}
    edited = " The files have changed since." if changes(folder, report) else ""
    return {"status": report.status, "result": verdict(report) + edited}
