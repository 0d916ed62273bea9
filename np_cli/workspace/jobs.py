"""Jobs: a record and a log for each run.

A job's process holds a lock for as long as it lives. That, and never a process id, says whether it is still running.
"""

import json
import platform
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from pydantic import TypeAdapter

from np_cli.config.problems import shown
from np_cli.errors import InputError
from np_cli.workspace.layout import WorkspaceDir, experiment_name
from np_cli.workspace.locks import acquire, is_held, locked
from np_cli.writing import write_whole

JOB_VERSION = 1
RUNNING, FAILED, CANCELLED = "running", "failed", "cancelled"  # a job that ends well takes its report's status
DIED = "Its process ended unexpectedly: it was killed, or the machine stopped. `np run` resumes the experiment."


@dataclass(frozen=True)
class Job:
    id: int
    experiment: str = ""
    folder: str = ""  # the experiment's, from the workspace's root
    status: str = RUNNING
    arguments: list[str] = field(default_factory=list)
    is_detached: bool = False
    is_cancellable: bool = True  # not on a thread of a Python program, where a signal would end the whole program
    host: str = ""
    pid: int | None = None  # none until a detached process has read the experiment's files
    started: str = ""
    ended: str | None = None
    activity: str | None = None
    result: str | None = None
    error: str | None = None


_JOB = TypeAdapter(Job)


@dataclass(frozen=True)
class Jobs:
    workspace: WorkspaceDir

    def log(self, id: int) -> Path:
        return self._folder(id) / "log.txt"

    def lock_file(self, id: int) -> Path:
        return self._folder(id) / "lock"

    def create(self, experiment: Path, arguments: Sequence[str], *, is_detached: bool = False) -> tuple[Job, BinaryIO]:
        """The job, and the open lock that keeps it alive. An experiment has one running job at most."""
        self.workspace.ensure_state()
        with locked(self.workspace.state / "locks" / "jobs.lock"):
            if other := self.running(experiment):
                problem = f"This experiment is running already, as job {other.id}."
                fix = "Follow it with `np status`, or stop it with `np cancel`."
                raise InputError(problem, fix, experiment_name(experiment))
            job = Job(
                max(self._ids(), default=0) + 1,
                experiment_name(experiment),
                self.workspace.name_of(experiment),
                arguments=list(arguments),
                is_detached=is_detached,
                host=platform.node(),
                started=now(),
            )
            lock = acquire(self.lock_file(job.id))
            try:
                self.save(job)
            except BaseException:
                lock.close()
                raise
        return job, lock

    def save(self, job: Job) -> None:
        write_whole(self._record(job.id), json.dumps({"version": JOB_VERSION, **asdict(job)}, indent=2) + "\n")

    def get(self, id: int) -> Job:
        if not self._record(id).exists():
            raise InputError(f"There is no job {id}.", "`np jobs ls` lists them.")
        job = self._read(id)
        if job.status == RUNNING and not is_held(self.lock_file(id)):
            job = self._read(id)  # it may have ended well a moment ago
            if job.status == RUNNING:
                return replace(job, status=FAILED, error=DIED)
        return job

    def newest_first(self) -> Iterator[Job]:
        return (self.get(id) for id in sorted(self._ids(), reverse=True) if self._record(id).exists())

    def latest(self, experiment: Path) -> Job | None:
        return next((job for job in self.newest_first() if job.folder == self.workspace.name_of(experiment)), None)

    def running(self, experiment: Path) -> Job | None:
        alive = (self.get(id) for id in self._ids() if is_held(self.lock_file(id)) and self._record(id).exists())
        folder = self.workspace.name_of(experiment)
        return next((job for job in alive if (job.folder, job.status) == (folder, RUNNING)), None)

    def disown(self, experiment: Path) -> None:
        """Detaches the jobs of a deleted experiment, so that a new one of its name does not inherit them."""
        for job in self.newest_first():
            if job.folder == self.workspace.name_of(experiment) and job.status != RUNNING:
                self.save(replace(job, folder=""))

    def _read(self, id: int) -> Job:
        try:
            stored = json.loads(self._record(id).read_bytes())
            if stored["version"] > JOB_VERSION:
                raise InputError("A newer np wrote this job's record.", "Upgrade np.", shown(self._record(id)))
            job = _JOB.validate_python(stored | {"id": id})
            for time in (job.started, job.ended or job.started):
                datetime.fromisoformat(time)  # raises ValueError if it is damaged
            return job
        except (IsADirectoryError, ValueError, LookupError, TypeError):
            return Job(id, status="unknown", error="Its record is damaged.")

    def _ids(self) -> list[int]:
        return [int(path.name) for path in (self.workspace.state / "jobs").glob("*") if path.name.isdecimal()]

    def _folder(self, id: int) -> Path:
        return self.workspace.state / "jobs" / str(id)

    def _record(self, id: int) -> Path:
        return self._folder(id) / "job.json"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
