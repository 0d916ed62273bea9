"""A run as a job: keeping its record and log, and starting it in the background."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from np_cli.config.problems import shown
from np_cli.errors import StepError
from np_cli.report.model import Report
from np_cli.report.trials import verdict
from np_cli.runner.child import interrupted_by_sigterm, python_path, receives_signals
from np_cli.runner.executors import RunOptions
from np_cli.runner.run import run_trials
from np_cli.runner.space import explaining_lack_of_space
from np_cli.runner.tasks import Done, Observer
from np_cli.workspace.experiment import load_trials
from np_cli.workspace.jobs import CANCELLED, FAILED, Job, Jobs, now

_SAVE_SECONDS = 1
_POLL_SECONDS = 0.02


class JobKeeper:
    """An observer that keeps a job's record and log up to date, and passes everything on to another."""

    def __init__(self, jobs: Jobs, job: Job, observer: Observer) -> None:
        self._jobs = jobs
        self._job = job
        self._observer = observer
        self._label = ""
        self._saved_at = 0.0

    def progressed(self, task: str, activity: str, done: int, total: int) -> None:
        label = f"{task}: {activity}"
        if label != self._label:
            self.log(label)
        if label != self._label or time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self._label, self._saved_at = label, time.monotonic()
            self.update(activity=f"{label} {done}/{total}" if total else label)
        self._observer.progressed(task, activity, done, total)

    def finished(self, task: str, done: Done) -> None:
        self.log(f"{task}: {done.ending}")
        self._observer.finished(task, done)

    def noted(self, message: str) -> None:
        self.log(f"Note: {message}")
        self._observer.noted(message)

    def end(self, status: str, **changes: Any) -> None:
        self.log(f"The job ended: {status}. {changes.get('error') or changes.get('result') or ''}".rstrip())
        self.update(status=status, ended=now(), **changes)

    def update(self, **changes: Any) -> None:
        self._job = replace(self._job, **changes)
        with suppress(OSError):  # a run does not fail for want of its bookkeeping
            self._jobs.save(self._job)

    def log(self, line: str) -> None:
        with suppress(OSError), self._jobs.log(self._job.id).open("a", encoding="utf-8", errors="replace") as log:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), line, file=log)


def run_job(folder: Path, options: RunOptions, observer: Observer, detached_id: int | None = None) -> Report:
    """Runs an experiment as a new job, or as the job whose lock this process has inherited from `start_detached`."""
    trials = load_trials(folder, options.assignments)
    jobs = Jobs(trials[0].workspace)
    with interrupted_by_sigterm(), explaining_lack_of_space():
        job, lock = (jobs.get(detached_id), None) if detached_id else jobs.create(folder, options.arguments())
        keeper = JobKeeper(jobs, job, observer)
        try:
            keeper.update(pid=os.getpid(), is_cancellable=receives_signals())
            report = run_trials(trials, options, keeper)
            keeper.end(report.status.value, result=verdict(report), activity=None)
        except KeyboardInterrupt:
            keeper.end(CANCELLED)
            raise
        except Exception as error:
            keeper.end(FAILED, error=str(error))
            raise
        finally:
            if lock:
                lock.close()
    return report


def start_detached(folder: Path, options: RunOptions) -> Job:
    """Runs `np run` in a session of its own. Once this returns, editing the files does not change the job."""
    experiment, arguments = load_trials(folder, options.assignments)[0], options.arguments()
    jobs = Jobs(experiment.workspace)
    with explaining_lack_of_space():
        job, lock = jobs.create(experiment.folder, arguments, is_detached=True)
        with lock, jobs.log(job.id).open("ab") as log:
            command = [sys.executable, "-P", "-u", "-m", "np_cli", "run", f"--as-job={job.id}", *arguments]
            process = subprocess.Popen(
                [*command, str(experiment.folder)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                env=os.environ | {"PYTHONPATH": python_path()},
                start_new_session=True,
            )
    while process.poll() is None and jobs.get(job.id).pid is None:
        time.sleep(_POLL_SECONDS)
    if (job := jobs.get(job.id)).pid is None:
        raise StepError(f"Job {job.id} ended before it began its work.", f"See {shown(jobs.log(job.id))}.")
    return job
