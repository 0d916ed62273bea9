"""np run"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from np_cli.cli.job_facts import job_facts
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
from np_cli.cli.previews import show_plan
from np_cli.cli.progress import ProgressDisplay
from np_cli.cli.tables import show_report
from np_cli.config.problems import shown
from np_cli.errors import InputError, RequirementError
from np_cli.report.model import Report, Status
from np_cli.report.page import PAGE_FILE
from np_cli.runner.executors import ExecutorKind, RunOptions
from np_cli.runner.jobs import run_job, start_detached
from np_cli.runner.run import RunFailed
from np_cli.runner.tasks import Logged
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
        show_plan(folder, options, format)
        return
    if detach:
        _show_start(folder, Jobs(workspace), start_detached(folder, options), format)
        return
    try:
        with ProgressDisplay() as display:
            # A detached job keeps its own log, in which the display's lines would stand twice.
            report = run_job(folder, options, Logged() if detached_id else display, detached_id)
    except RunFailed as failure:
        show_report(failure.report, format)
        raise
    except KeyboardInterrupt:
        say("Cancelled. What had finished is kept, and `np run` resumes from there.")
        raise
    _show_end(folder, report, format)


def _show_start(folder: Path, jobs: Jobs, job: Job, format: OutputFormat) -> None:
    if format is OutputFormat.JSON:
        show_json(job_facts(jobs, job, format))
        return
    named = "" if shown(folder) == "." else f" {shlex.quote(shown(folder))}"
    show(f"Started job {job.id}. Follow it with `np status{named}`, or stop it with `np cancel{named}`.")
    show(f"Log: {shown(jobs.log(job.id))}")


def _show_end(folder: Path, report: Report, format: OutputFormat) -> None:
    show_report(report, format)
    if format is OutputFormat.TABLE:
        show(f"Details: {shown(folder / PAGE_FILE)}")
    if report.status is Status.REQUIREMENT_NOT_MET:
        for text in ["No trial meets every requirement and budget."] if report.trials else report.unmet():
            say(f"Error: {text}")
        if report.ruined():
            say("To accept this much error, state a `require` of your own under `evaluate`.")
        raise typer.Exit(RequirementError.exit_status)
