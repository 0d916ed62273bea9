"""np jobs"""

from collections import deque
from typing import Annotated

import typer

from np_cli.cli.job_facts import job_facts
from np_cli.cli.options import FormatOption, OutputFormat
from np_cli.cli.output import show
from np_cli.cli.tables import show_facts, show_rows
from np_cli.workspace.jobs import Jobs
from np_cli.workspace.layout import current_workspace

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
