"""np jobs, np status and np cancel"""

import shlex
from collections import deque
from dataclasses import asdict
from datetime import datetime
from typing import Annotated

import typer

from np_cli.api.experiment import Experiment
from np_cli.cli.options import HERE, Folder, FormatOption, OutputFormat
from np_cli.cli.output import show, show_json, warn
from np_cli.cli.tables import show_facts, show_rows
from np_cli.config.problems import shown
from np_cli.report.model import REPORT_FILE, read_report
from np_cli.report.tables import show_seconds
from np_cli.report.trials import verdict
from np_cli.runner.freshness import RUN_AGAIN, changes
from np_cli.workspace.jobs import CANCELLED, RUNNING, Job, Jobs, now
from np_cli.workspace.layout import current_workspace, experiment_name, find_experiment

app = typer.Typer()

_COLUMNS = ("job", "experiment", "status", "started", "time", "doing")


@app.command()
def ls(format: FormatOption = OutputFormat.TABLE) -> None:
    """List the workspace's jobs, the newest first. Every `np run` is one."""
    jobs = Jobs(current_workspace())
    rows = [job_facts(jobs, job, format) for job in jobs.newest_first()]
    if format is OutputFormat.TABLE:
        rows = [{name: row.get(name) for name in _COLUMNS} for row in rows]
    show_rows(rows, format, "There are no jobs. `np run` starts one.")


@app.command()
def info(
    id: Annotated[int, typer.Argument(help="The job's number.")],
    lines: Annotated[int, typer.Option(min=0, max=10**9, help="How much of the log's end to show.")] = 30,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """Show a job, and the end of its log."""
    jobs = Jobs(current_workspace())
    facts, tail = job_facts(jobs, jobs.get(id), format), []
    if jobs.log(id).is_file():
        with jobs.log(id).open(encoding="utf-8", errors="replace") as log:
            tail = [line.rstrip("\n") for line in deque(log, lines)]
    show_facts(facts | {"log_tail": tail} if format is OutputFormat.JSON else facts, format)
    if format is OutputFormat.TABLE and tail:
        show("\n".join(["", *tail]))


def status(folder: Folder = HERE, format: FormatOption = OutputFormat.TABLE) -> None:
    workspace, folder = find_experiment(folder)
    jobs = Jobs(workspace)
    job, has_report = jobs.latest(folder), (folder / REPORT_FILE).exists()
    if job:
        show_facts(job_facts(jobs, job, format), format)
    else:  # np's own folder was deleted, or it never ran
        report = read_report(folder) if has_report else None
        ending = {"status": report.status, "result": verdict(report)} if report else {"status": "not run"}
        no_job = {"id": None} if format is OutputFormat.JSON else {}
        show_facts({**no_job, "experiment": experiment_name(folder), **ending}, format)
    if has_report and not (job and (job.status == RUNNING or job.error)):
        warn(*(f"{text} {RUN_AGAIN}" for text in changes(folder, read_report(folder))))


def cancel(folder: Folder = HERE, format: FormatOption = OutputFormat.TABLE) -> None:
    job = Experiment(folder).cancel()
    if format is OutputFormat.JSON:
        show_json(job and job_facts(Jobs(find_experiment(folder)[0]), job, format))
    elif job is None:
        show("No job of this experiment is running.")
    elif job.status == CANCELLED:
        show(f"Cancelled job {job.id}. What had finished is kept, and `np run` resumes from there.")
    else:
        show(f"Job {job.id} was not cancelled: its status is {job.status}.")


def job_facts(jobs: Jobs, job: Job, format: OutputFormat) -> dict[str, object]:
    """A job as the commands show it."""
    end = now() if job.status == RUNNING else job.ended
    seconds = (datetime.fromisoformat(end) - datetime.fromisoformat(job.started)).total_seconds() if end else None
    if format is OutputFormat.JSON:
        return asdict(job) | {"seconds": seconds, "log": str(jobs.log(job.id))}
    facts = {
        "job": job.id,
        "experiment": job.experiment,
        "status": job.status,
        "doing" if job.status == RUNNING else "was_doing": job.activity,
        "result": job.result,
        "error": job.error,
        "command": shlex.join(["np", "run", *(["--detach"] if job.is_detached else []), *job.arguments]),
        "process": job.pid and f"{job.pid} on {job.host}",
        "started": job.started and f"{datetime.fromisoformat(job.started).astimezone():%Y-%m-%d %H:%M:%S}",
        "time": None if seconds is None else show_seconds(seconds),
        "log": shown(jobs.log(job.id)),
    }
    return {name: value for name, value in facts.items() if value}
