"""A run as a job: keeping its record and log, and starting it in the background."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from np_cli.config.problems import shown
from np_cli.errors import StepError
from np_cli.report.model import Report
from np_cli.report.tables import show_seconds
from np_cli.report.trials import verdict
from np_cli.runner.child import python_path
from np_cli.runner.executors import ExecutorChoice, ExecutorKind
from np_cli.runner.run import run_trials
from np_cli.runner.space import explaining_lack_of_space
from np_cli.runner.tasks import Done, Observer
from np_cli.workspace.experiment import ExperimentSpec, load_trials
from np_cli.workspace.jobs import CANCELLED, FAILED, Job, Jobs, now

_SAVE_SECONDS = 1
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class RunOptions:
    assignments: Sequence[str]
    force: bool
    trust_code: bool
    executor: ExecutorChoice

    def arguments(self) -> list[str]:
        """The flags of `np run` that say the same."""
        kind, address = self.executor.kind, self.executor.ray_address
        return [
            *(f"--set={assignment}" for assignment in self.assignments),
            *["--force"] * self.force,
            *["--trust-code"] * self.trust_code,
            *[f"--executor={kind}"] * (kind is not ExecutorKind.LOCAL),
            *[f"--ray-address={address}"] * (address is not None),
        ]


class Logged:
    """The observer of a run from Python."""

    def __init__(self) -> None:
        self._logger = logging.getLogger("np_cli")

    def progressed(self, task: str, activity: str, done: int, total: int) -> None:
        self._logger.debug("%s: %s %d/%d", task, activity, done, total)

    def finished(self, task: str, done: Done) -> None:
        self._logger.info("%s: %s", task, _ending(done))

    def noted(self, message: str) -> None:
        self._logger.info("Note: %s", message)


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
        self.log(f"{task}: {_ending(done)}")
        self._observer.finished(task, done)

    def noted(self, message: str) -> None:
        self.log(f"Note: {message}")
        self._observer.noted(message)

    def conclude(self, report: Report) -> None:
        self.end(report.status.value, result=verdict(report), activity=None)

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
    trials = load_trials(folder, options.assignments)
    with _interrupted_by_sigterm(), _as_job(trials[0], options.arguments(), observer, detached_id) as job:
        report = run_trials(
            trials, force=options.force, trust_code=options.trust_code, observer=job, executor=options.executor
        )
        job.conclude(report)
    return report


@contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """So that `np cancel` ends the run, and not the program that called it."""
    if not _receives_signals():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)


def _receives_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


def _ending(done: Done) -> str:
    return "cached" if done.is_cached else f"done in {show_seconds(done.record.seconds)}"


@contextmanager
def _as_job(
    experiment: ExperimentSpec, arguments: Sequence[str], observer: Observer, detached_id: int | None
) -> Iterator[JobKeeper]:
    """The block ends by calling `conclude`, or by raising. A detached process has inherited its job's lock."""
    jobs = Jobs(experiment.workspace)
    with explaining_lack_of_space():
        job, lock = (
            (jobs.get(detached_id), None)
            if detached_id
            else jobs.create(experiment.folder, arguments, is_detached=False)
        )
    keeper = JobKeeper(jobs, job, observer)
    try:
        keeper.update(pid=os.getpid(), is_cancellable=_receives_signals())
        yield keeper
    except KeyboardInterrupt:
        keeper.end(CANCELLED)
        raise
    except Exception as error:
        keeper.end(FAILED, error=str(error))
        raise
    finally:
        if lock:
            lock.close()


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
