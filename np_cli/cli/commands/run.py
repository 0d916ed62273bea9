"""np run"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from np_cli.api.experiment import Experiment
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
from np_cli.cli.previews import show_preview, show_sweep_preview
from np_cli.cli.progress import ProgressDisplay
from np_cli.cli.tables import show_report
from np_cli.config.problems import shown
from np_cli.errors import InputError
from np_cli.report.model import Report, Status
from np_cli.report.page import PAGE_FILE
from np_cli.runner.executors import ExecutorChoice, ExecutorKind
from np_cli.runner.jobs import RunOptions, run_job
from np_cli.runner.preview import preview_run
from np_cli.runner.preview_sweep import preview_sweep
from np_cli.runner.run import RunFailed
from np_cli.runner.tasks import Quiet
from np_cli.workspace.experiment import load_trials
from np_cli.workspace.jobs import Job, Jobs
from np_cli.workspace.layout import find_experiment

_REQUIREMENT_NOT_MET = 3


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
    overrides = with_device(assignments, gpu_device)
    options = RunOptions(overrides, force, trust_code, ExecutorChoice(executor, ray_address))
    experiment = Experiment(folder)
    if dry_run:
        _show_plan(experiment.folder, options, format)
        return
    if detach:
        job = experiment.start(
            overrides, force=force, trust_code=trust_code, executor=executor, ray_address=ray_address
        )
        _show_start(experiment.folder, job, format)
        return
    try:
        if detached_id:  # this process is the one that `start` started
            report = run_job(experiment.folder, options, Quiet(), detached_id)
        else:
            with ProgressDisplay() as display:
                report = experiment.run(
                    overrides,
                    force=force,
                    trust_code=trust_code,
                    executor=executor,
                    ray_address=ray_address,
                    observer=display,
                )
    except RunFailed as failure:
        show_report(failure.report, format)
        raise
    except KeyboardInterrupt:
        say("Cancelled. What had finished is kept, and `np run` resumes from there.")
        raise
    _show_end(experiment.folder, report, format)


def _show_plan(folder: Path, options: RunOptions, format: OutputFormat) -> None:
    trials = load_trials(folder, options.assignments)
    if trials[0].settings:
        show_sweep_preview(preview_sweep(trials, force=options.force, trust_code=options.trust_code), format)
    else:
        show_preview(preview_run(trials[0], force=options.force, trust_code=options.trust_code), format)


def _show_start(folder: Path, job: Job, format: OutputFormat) -> None:
    jobs = Jobs(find_experiment(folder)[0])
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
        raise typer.Exit(_REQUIREMENT_NOT_MET)
