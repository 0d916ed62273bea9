"""Tasks: a job, the adapter that does it, and the key under which its result is stored."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from np_cli.errors import InputError, NpError
from np_cli.progress import Progress
from np_cli.runner.child import run_in_child
from np_cli.runner.keys import Hasher, Ingredients, digest
from np_cli.steps.jobs import PrepareJob
from np_cli.workspace.digests import Digests
from np_cli.workspace.store import Record, Store

Locate = Callable[[InputError], InputError]


@dataclass(frozen=True)
class Task:
    id: str
    adapter: str  # `module.function` in np_cli.steps
    job: object
    ingredients: Ingredients
    key: str
    output: Path
    locate: Locate  # adds the user's file and line to an error


@dataclass(frozen=True)
class Done:
    record: Record
    is_cached: bool


class Observer(Protocol):
    def progressed(self, task: str, activity: str, done: int, total: int) -> None: ...

    def finished(self, task: str, done: Done) -> None: ...

    def noted(self, message: str) -> None: ...


class Quiet:
    """The observer of a caller who wants only the result."""

    def progressed(self, task: str, activity: str, done: int, total: int) -> None:
        pass

    def finished(self, task: str, done: Done) -> None:
        pass

    def noted(self, message: str) -> None:
        pass


class Builder:
    """Makes tasks, and brings each up to date in one store."""

    def __init__(self, state: Path, observer: Observer, *, trust_code: bool = False) -> None:
        self.store = Store(state)
        self.hasher = Hasher(Digests(state), trust_code=trust_code)
        self.observer = observer
        self._trust_code = trust_code
        self._names: dict[Path, str] = {}  # what the user calls the model in each task's output

    def task(self, id: str, adapter: str, job: object, locate: Locate = lambda error: error) -> Task:
        ingredients = self.hasher.ingredients(job)
        key = digest([adapter, ingredients])
        self._names[self.store.artifacts(key)] = job.model.path if isinstance(job, PrepareJob) else f"{id}'s result"
        return Task(id, adapter, job, ingredients, key, self.store.artifacts(key), locate)

    def build(self, task: Task, logs: Path | None = None, *, force: bool = False) -> Done:
        def progress(activity: str, done: int, total: int) -> None:
            self.observer.progressed(task.id, activity, done, total)

        with self.store.locked(task.key, lambda: progress("Waiting for another run that is making the same", 0, 0)):
            if not force and (record := self.store.find(task.key)):
                done = Done(record, is_cached=True)
            else:
                progress("Starting", 0, 0)
                logs = logs or self.store.root / "logs"
                logs.mkdir(exist_ok=True)
                log = logs / f"{task.id.replace('[', '_').replace(']', '')}.log"
                with self.store.staging(task.key) as staged:
                    record = self._run(task, staged, log, progress)
                    if not self.hasher.still_holds(task.job, task.ingredients):
                        raise InputError("The model or the data changed during the run.", "Run it again.", task.id)
                    self.store.commit(task.key, staged, record)
                done = Done(record, is_cached=False)
        self.observer.finished(task.id, done)
        return done

    def _run(self, task: Task, staged: Path, log: Path, progress: Progress) -> Record:
        """An error comes back in the user's terms: their file and line, and no path in the store."""
        try:
            return run_in_child(task.adapter, task.job, staged, log, progress, self._trust_code)
        except NpError as error:
            if error.where:
                names = self._names | {staged / "artifacts": self._names[task.output]}
                error.where = names.get(Path(error.where).parent, error.where)
            if isinstance(error, InputError):
                raise task.locate(error) from error
            raise
