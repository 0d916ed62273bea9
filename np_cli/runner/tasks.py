"""Tasks: a job, the adapter that does it, and the key under which its result is stored."""

import logging
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from np_cli.config.problems import shown
from np_cli.data.descriptions import TextPreprocess
from np_cli.errors import InputError, NpError
from np_cli.measure.harness.files import LmTask
from np_cli.models.hub import local_copy_notes, start_run
from np_cli.models.source import ModelKind, ModelSource
from np_cli.models.view import UserPaths, link_files
from np_cli.progress import Progress
from np_cli.report.tables import show_seconds
from np_cli.runner.child import Order, run_in_child
from np_cli.runner.environment import thread_settings
from np_cli.runner.keys import Hasher, Ingredients, Input, digest
from np_cli.runner.space import blaming_a_full_disk, explaining_lack_of_space
from np_cli.steps.checkpoints import MergeJob
from np_cli.steps.jobs import PrepareJob
from np_cli.workspace.claims import Claim
from np_cli.workspace.store import Record, Store

_MERGE = "checkpoints.merge"
_logger = logging.getLogger("np_cli")

Locate = Callable[[InputError], InputError]


@dataclass(frozen=True)
class BuildTask:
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

    @property
    def ending(self) -> str:
        return "cached" if self.is_cached else f"done in {show_seconds(self.record.seconds)}"


class Observer(Protocol):
    def progressed(self, task: str, activity: str, done: int, total: int) -> None: ...

    def finished(self, task: str, done: Done) -> None: ...

    def noted(self, message: str) -> None: ...


class Logged:
    """The observer of a run that nobody watches: it writes to the logger `np_cli`."""

    def progressed(self, task: str, activity: str, done: int, total: int) -> None:
        _logger.debug("%s: %s %d/%d", task, activity, done, total)

    def finished(self, task: str, done: Done) -> None:
        _logger.info("%s: %s", task, done.ending)

    def noted(self, message: str) -> None:
        _logger.info("Note: %s", message)


class Builder:
    """Makes tasks, and brings each up to date in one store."""

    def __init__(self, state: Path, observer: Observer, *, trust_code: bool = False, experiment: str = "") -> None:
        start_run()
        self.store = Store(state)
        self.hasher = Hasher(self.store.digests, trust_code=trust_code)
        self.claim = Claim(self.store, experiment)
        self.observer = observer
        self._trust_code = trust_code
        self._noted: set[str] = set()
        self._names: dict[Path, str] = {}  # what the user calls the model in each task's output

    def task(self, id: str, adapter: str, job: object, locate: Locate = lambda error: error) -> BuildTask:
        ingredients = self.hasher.ingredients(job)
        for note in local_copy_notes():
            if note not in self._noted:
                self._noted.add(note)
                self.observer.noted(note)
        key = digest([adapter, ingredients])
        name = job.model.path if isinstance(job, PrepareJob) else f"{id}'s result"
        self._names[self.store.artifacts(key)] = self._names[self.store.staged(key) / "artifacts"] = name
        return BuildTask(id, adapter, job, ingredients, key, self.store.artifacts(key), locate)

    def build(self, task: BuildTask, logs: Path | None = None, *, force: bool = False) -> Done:
        order = self.order(task, logs or self.store.root / "logs", force=force)
        try:
            done = fulfil(order, self.store, partial(self.observer.progressed, task.id))
        except NpError as error:
            raise self.explain(error, task, order.log) from error.__cause__
        self.observer.finished(task.id, done)
        return done

    def order(self, task: BuildTask, logs: Path, *, force: bool) -> Order:
        log = logs / f"{task.id.replace('[', '_').replace(']', '')}.log"
        inputs = self.hasher.inputs(task.job)
        order = Order(
            task.id, task.adapter, task.job, task.key, inputs, log, force, self._trust_code, thread_settings()
        )
        self.claim.add([task.key, *(merge.key for merge in _merges(order, self.hasher).values())])
        return order

    def explain(self, error: NpError, task: BuildTask, log: Path) -> NpError:
        """A task's error in the user's terms: their file and line, and no path in the store."""
        error = copy(error)  # several trials may share a task, and each has its own lines
        error.fix = error.fix or f"See {shown(log)}."
        if error.where:
            error.where = self._names.get(Path(error.where).parent) or self._names.get(Path(error.where), error.where)
        return task.locate(error) if isinstance(error, InputError) else error


class TaskInputs:
    """Shows a task only those of a model's files that are in its key, as folders of links under `root`."""

    def __init__(self, inputs: Sequence[Input], hasher: Hasher, merged: Mapping[str, Path], root: Path) -> None:
        self._pinned = {repr(source): source for source, _ in inputs}
        self._hasher = hasher
        self._merged = merged  # the folder of each model that was converted, by its path
        self._root = root
        self._models: dict[str, ModelSource] = {}
        self.names = UserPaths()

    def placed_in(self, value: Any) -> Any:
        """A job, or a part of one, with each source in it replaced."""
        if isinstance(value, ModelSource):
            if repr(value) not in self._models:
                pinned = self._pinned[repr(value)]
                assert isinstance(pinned, ModelSource)
                self._models[repr(value)] = self._view(pinned, self._root / str(len(self._models)))
            return self._models[repr(value)]
        if isinstance(value, LmTask):
            return self._pinned[repr(value)]
        if is_dataclass(value) and not isinstance(value, type):
            own = (each.name for each in fields(value) if each.init)
            return replace(value, **{name: self.placed_in(getattr(value, name)) for name in own})
        if type(value) is dict:
            return {key: self.placed_in(item) for key, item in value.items()}
        return type(value)(map(self.placed_in, value)) if type(value) in (tuple, list) else value

    def _view(self, source: ModelSource, folder: Path) -> ModelSource:
        located, preprocess = self._hasher.located(source), source.preprocess
        if isinstance(preprocess, TextPreprocess) and located.tokenizer and located.tokenizer.is_dir():
            tokenizer = link_files(located.tokenizer_files, folder / "tokenizer")
            self.names.add(tokenizer, str(preprocess.tokenizer))
            source = replace(source, preprocess=replace(preprocess, tokenizer=str(tokenizer)))
        view = self._merged.get(source.path) or link_files(located.folder_files, folder / "model")
        if located.kind is ModelKind.HUGGING_FACE:
            self.names.add(view, source.path)
            return replace(source, path=str(view), revision=None)
        # A graph is read where it lies, since ONNX takes no link for external data. It names each file that it reads.
        self.names.add(view, located.folder)
        return replace(source, path=str(located.path), revision=None, side_folder=str(view))


def fulfil(order: Order, store: Store, progress: Progress) -> Done:
    """Brings one entry of the store up to date."""
    waiting = partial(progress, "Waiting for another run that is doing the same task", 0, 0)
    with explaining_lack_of_space(), store.locked(order.key, waiting) as lock:
        if order.force:
            store.forget_progress(order.key)
        elif record := store.find(order.key):
            return Done(record, is_cached=True)
        progress("Starting", 0, 0)
        order.log.parent.mkdir(parents=True, exist_ok=True)
        hasher = Hasher(store.digests, trust_code=order.trust_code)
        merges = _merges(order, hasher)
        for merge in merges.values():
            fulfil(merge, store, progress)
        merged = {path: store.artifacts(merge.key) for path, merge in merges.items()}
        with store.staging(order.key) as staged, blaming_a_full_disk(staged):
            inputs = TaskInputs(order.inputs, hasher, merged, staged / "inputs")
            with inputs.names.in_errors():
                job = inputs.placed_in(order.job)
                record = run_in_child(replace(order, job=job), staged, store.resume(order.key), lock.fileno(), progress)
            record = Record(**inputs.names.restore(asdict(record)))
            hasher = Hasher(store.digests, trust_code=order.trust_code)
            if any(hasher.contents(source) != contents for source, contents in order.inputs):
                store.forget_progress(order.key)
                raise InputError("The model or the data changed during the run.", "Run it again.", order.id)
            store.commit(order.key, staged, record, order.id)
        return Done(record, is_cached=False)


def _merges(order: Order, hasher: Hasher) -> dict[str, Order]:
    """For each model with an adapter or pickled weights, by its path: the one task that converts it for all others."""
    merges = {}
    for source, _ in order.inputs if order.adapter != _MERGE else ():
        if isinstance(source, ModelSource) and hasher.located(source).needs_conversion:
            job = MergeJob(ModelSource(source.path, revision=source.revision, commits=source.commits))
            id = "merge_adapter" if hasher.located(source).has_adapter else "unpickle_weights"
            key, log = digest([_MERGE, hasher.ingredients(job)]), order.log.with_name(f"{id}.log")
            merge = replace(order, id=id, adapter=_MERGE, job=job, key=key, log=log, force=False)
            merges[source.path] = replace(merge, inputs=hasher.inputs(job))
    return merges
