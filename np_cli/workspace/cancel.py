"""Stopping a job."""

import platform
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import psutil

from np_cli.errors import InputError
from np_cli.workspace.jobs import CANCELLED, DIED, Job, Jobs, now
from np_cli.workspace.locks import is_held

GRACE_SECONDS = 30
_POLL_SECONDS = 0.05


def cancel_job(jobs: Jobs, id: int) -> Job:
    """Returns once the job has ended. One that does not stop when it is asked to is killed."""

    def has_ended() -> bool:
        return not is_held(jobs.lock_file(id))

    _wait(lambda: has_ended() or jobs.get(id).pid is not None)
    job = jobs.get(id)
    if not (job.is_cancellable or has_ended()):
        problem = f"Job {id} runs on a thread of the Python program {job.pid}, which a signal would end altogether."
        raise InputError(problem, "Stop that program. `Experiment.start` makes a job that can be cancelled.")
    if process := _process_of(jobs, job):
        with suppress(psutil.NoSuchProcess):
            process.terminate()
            process.resume()  # if Ctrl-Z has stopped it
            if not _wait(has_ended):
                process.kill()
                _wait(has_ended)
    elif not has_ended():
        problem = f"Job {id} is the process {job.pid} on {job.host}, which np cannot signal from here."
        raise InputError(problem, "Cancel it there, as the user who started it.")
    if (job := jobs.get(id)).error == DIED:
        jobs.save(job := replace(job, status=CANCELLED, error=None, ended=now()))
    return job


def _process_of(jobs: Jobs, job: Job) -> psutil.Process | None:
    """Only a process that has the job's lock open is the job's: the number alone may be another's by now."""
    if job.pid is None or job.host != platform.node():
        return None
    with suppress(psutil.Error):
        process = psutil.Process(job.pid)
        if str(jobs.lock_file(job.id).resolve()) in (file.path for file in process.open_files()):
            return process
    return None


def _wait(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + GRACE_SECONDS
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return is_met
