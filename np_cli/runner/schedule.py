"""Carrying out several plans at once. A shared task is done once, and a failure stops only those that need it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from np_cli.errors import NpError
from np_cli.runner.executors import Executor
from np_cli.runner.plan import Plan
from np_cli.runner.tasks import Builder, BuildTask, Done


@dataclass
class Attempt:
    """A plan, and how far it has come."""

    plan: Plan
    logs: Path
    label: str = ""  # tells one trial's tasks from another's
    done: dict[str, Done] = field(default_factory=dict)
    stop: NpError | KeyboardInterrupt | None = None
    pause_at: BuildTask | None = None  # which is then not started

    @property
    def is_finished(self) -> bool:
        return all(task.id in self.done for task in self.plan.tasks)

    def next_task(self) -> BuildTask | None:
        if self.stop or self._found_nothing():
            return None
        task = next((task for task in self.plan.tasks if task.id not in self.done), None)
        return None if task is self.pause_at else task

    def name_of(self, task: BuildTask) -> str:
        return f"{self.label}, {task.id}" if self.label else task.id

    def _found_nothing(self) -> bool:
        """A search that misses its budget leaves no model to measure."""
        steps = zip(self.plan.experiment.recipe.steps, self.plan.chain.steps, strict=True)
        return any(
            step.kind.is_last and task.id in self.done and self.done[task.id].record.unmet for step, task in steps
        )


class OutOfTime(Exception):
    """A schedule's deadline has passed. A task that was running here is stopped."""


class Schedule:
    def __init__(self, builder: Builder, executor: Executor, *, force: bool) -> None:
        self._builder = builder
        self._executor = executor
        self._force = force
        self.deadline: float | None = None  # on the monotonic clock; results from the store are taken even after it
        self._results: dict[str, Done | NpError] = {}
        self._started: dict[
            str, tuple[Attempt, BuildTask, Path]
        ] = {}  # with the attempt that it is done for, and its log

    def carry_out(self, attempts: Sequence[Attempt]) -> None:
        """Earlier attempts go first, so that an interrupted sweep has whole trials to show."""
        while True:
            for attempt in attempts:
                self._advance(attempt)
            if self._started.keys() <= self._results.keys():
                return
            try:
                key, result = self._executor.next_result()
            except OutOfTime:
                self._started = {key: each for key, each in self._started.items() if key in self._results}
                raise
            self._results[key] = result
            if isinstance(result, Done):
                attempt, task, _ = self._started[key]
                attempt.done[task.id] = result
                self._builder.observer.finished(attempt.name_of(task), result)

    def _advance(self, attempt: Attempt) -> None:
        """Takes the results that are already known, up to the first task that has to be waited for."""
        builder = self._builder
        while task := attempt.next_task():
            if task.key not in self._results and not self._look_up(attempt, task):
                return
            result = self._results[task.key]
            if isinstance(result, Done):
                attempt.done[task.id] = replace(result, is_cached=True)
                continue
            owner, _, log = self._started[task.key]
            attempt.stop = builder.explain(result, task, log)
            attempt.stop.__cause__ = result.__cause__
            if attempt.label and attempt is owner:
                builder.observer.noted(f"{attempt.name_of(task)} failed: {attempt.stop.problem}")

    def _look_up(self, attempt: Attempt, task: BuildTask) -> bool:
        """Whether the store has the task's result. If not, it is started as soon as there is room."""
        builder, name = self._builder, attempt.name_of(task)
        if task.key in self._started:
            return False
        if not self._force and (record := builder.store.find(task.key)):
            self._results[task.key] = done = Done(record, is_cached=True)
            builder.observer.finished(name, done)
            return True
        if not self._executor.has_room():
            return False
        self._mind_deadline()
        order = builder.order(task, attempt.logs, force=self._force)
        self._started[task.key] = attempt, task, order.log
        self._executor.start(order, partial(self._progressed, name))
        return False

    def _progressed(self, name: str, activity: str, done: int, total: int) -> None:
        self._builder.observer.progressed(name, activity, done, total)
        if self._executor.can_stop_tasks:
            self._mind_deadline()

    def _mind_deadline(self) -> None:
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise OutOfTime
