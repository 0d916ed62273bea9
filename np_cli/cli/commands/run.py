"""np run"""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from np_cli.cli.commands.jobs import job_facts
from np_cli.cli.options import (
    HERE,
    Assignments,
    DeviceOption,
    Folder,
    FormatOption,
    OutputFormat,
    TrustCode,
    with_device,
)
from np_cli.cli.output import say, show, show_json
from np_cli.cli.progress import ProgressDisplay
from np_cli.cli.tables import as_text, show_facts, show_report, show_table
from np_cli.config.problems import shown
from np_cli.config.sweep import spell_setting
from np_cli.errors import InputError, RequirementError
from np_cli.report.model import Report, Status
from np_cli.report.page import PAGE_FILE
from np_cli.report.tables import Table, costs_table
from np_cli.runner.executors import ExecutorKind, RunOptions
from np_cli.runner.jobs import run_job, start_detached
from np_cli.runner.preview import Preview, SweepPreview, preview_run, preview_sweep
from np_cli.runner.run import RunFailed
from np_cli.runner.tasks import Builder, Logged
from np_cli.workspace.experiment import load_trials
from np_cli.workspace.jobs import Job, Jobs
from np_cli.workspace.layout import find_experiment


def command(
    folder: Folder = HERE,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and what would run and why.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Run every task again, cached or not.")] = False,
    assignments: Assignments = None,
    gpu_device: DeviceOption = None,
    wait: Annotated[bool, typer.Option("--wait", help="Run in the foreground, which is the default.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Run in the background; see `np status`.")] = False,
    executor: Annotated[ExecutorKind, typer.Option(case_sensitive=False, help="Where tasks run.")] = ExecutorKind.LOCAL,
    ray_address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A cluster to join. By default Ray starts on this machine.")
    ] = None,
    trust_code: TrustCode = False,
    format: FormatOption = OutputFormat.TABLE,
    detached_id: Annotated[int | None, typer.Option("--as-job", hidden=True)] = None,
) -> None:
    if detach and (wait or dry_run):
        raise InputError(f"It cannot go with `--{'wait' if wait else 'dry-run'}`.", "Keep one of the two.", "--detach")
    options = RunOptions(with_device(assignments, gpu_device), force, trust_code, executor, ray_address)
    workspace, folder = find_experiment(folder)
    if dry_run:
        _show_plan(folder, options, format)
        return
    if detach:
        _show_start(folder, Jobs(workspace), start_detached(folder, options), format)
        return
    report = run_and_show(folder, options, format, detached_id)
    show_end(folder, report, format)


def run_and_show(folder: Path, options: RunOptions, format: OutputFormat, detached_id: int | None = None) -> Report:
    """Shows the progress, and the report of a run that fails."""
    try:
        with ProgressDisplay() as display:
            # A detached job keeps its own log, in which the display's lines would stand twice.
            return run_job(folder, options, Logged() if detached_id else display, detached_id)
    except RunFailed as failure:
        show_report(failure.report, format)
        raise
    except KeyboardInterrupt:
        say(f"Cancelled. What had finished is kept, and `np run{_named(folder)}` resumes from there.")
        raise


def _named(folder: Path) -> str:
    """As a command's argument."""
    return "" if shown(folder) == "." else f" {shlex.quote(shown(folder))}"


def _show_start(folder: Path, jobs: Jobs, job: Job, format: OutputFormat) -> None:
    if format is OutputFormat.JSON:
        show_json(job_facts(jobs, job, format))
        return
    named = _named(folder)
    show(f"Started job {job.id}. Follow it with `np status{named}`, or stop it with `np cancel{named}`.")
    show(f"Log: {shown(jobs.log(job.id))}")


def show_end(folder: Path, report: Report, format: OutputFormat) -> None:
    show_report(report, format)
    if format is OutputFormat.TABLE:
        show(f"Details: {shown(folder / PAGE_FILE)}")
    if report.status is Status.REQUIREMENT_NOT_MET:
        for text in ["No trial meets every requirement and budget."] if report.trials else report.unmet():
            say(f"Error: {text}")
        if report.ruined():
            say("To accept this much error, state a `require` of your own under `evaluate`.")
        raise typer.Exit(RequirementError.exit_status)


def _show_plan(folder: Path, options: RunOptions, format: OutputFormat) -> None:
    trials = load_trials(folder, options.assignments)
    builder, force = Builder(trials[0].workspace.state, Logged(), trust_code=options.trust_code), options.force
    preview = preview_sweep(trials, builder, force) if trials[0].settings else preview_run(trials[0], builder, force)
    if format is OutputFormat.JSON:
        show_json(asdict(preview))
        return
    if isinstance(preview, SweepPreview):
        _show_trials(preview)
    else:
        _show_tasks(preview)
    for note in preview.notes:
        show(f"Note: {note}")


def _show_trials(preview: SweepPreview) -> None:
    work = [[task.id for task in trial.tasks if task.would_run] for trial in preview.trials]
    keys = list(dict.fromkeys(key for trial in preview.trials for key in trial.settings))
    rows = [
        (str(trial.trial), *(spell_setting(trial.settings.get(key, "")) for key in keys), ", ".join(ids) or "nothing")
        for trial, ids in zip(preview.trials, work, strict=True)
    ]
    show_table(Table(f"Trials of {preview.experiment}", ("Trial", *keys, "Would run"), rows))
    total = sum(len(trial.tasks) for trial in preview.trials)
    show(f"\n{sum(map(len, work))} of {total} tasks would run. The others are cached, or shared with an earlier trial.")


def _show_tasks(preview: Preview) -> None:
    facts = {key: value for key, value in vars(preview).items() if key not in ("steps", "tasks", "notes", "estimates")}
    show_facts(facts, OutputFormat.TABLE)
    rows = [(task.id, "run" if task.would_run else "skip", task.reason) for task in preview.tasks]
    show_table(Table("Plan", ("Task", "Would", "Why"), rows))
    if preview.estimates:
        show_table(costs_table(preview.estimates))
    settings = [(task.id, *row) for task in preview.tasks for row in _setting_rows(task.settings)]
    show_table(Table("Settings", ("Task", "Key", "Value"), settings))


def _setting_rows(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _setting_rows(value, f"{prefix}{key}.")
        elif isinstance(value, tuple) and len(value) > 8:
            yield prefix + key, f"{len(value)} items; `--format json` lists them"
        elif text := as_text(value):
            yield prefix + key, text
