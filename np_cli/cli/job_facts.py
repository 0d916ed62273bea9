"""A job as the commands show it."""

import shlex
from dataclasses import asdict
from datetime import datetime

from np_cli.cli.options import OutputFormat
from np_cli.config.problems import shown
from np_cli.report.tables import show_seconds
from np_cli.workspace.jobs import RUNNING, Job, Jobs, now


def job_facts(jobs: Jobs, job: Job, format: OutputFormat) -> dict[str, object]:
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
        "command": shlex.join(["np", "run", *["--detach"] * job.is_detached, *job.arguments]),
        "process": job.pid and f"{job.pid} on {job.host}",
        "started": job.started and f"{datetime.fromisoformat(job.started).astimezone():%Y-%m-%d %H:%M:%S}",
        "time": None if seconds is None else show_seconds(seconds),
        "log": shown(jobs.log(job.id)),
    }
    return {name: value for name, value in facts.items() if value}
