"""The options of a run, and the executors that do its tasks. A task's result does not depend on where it is done."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from enum import StrEnum
from importlib.util import find_spec
from typing import Protocol

from np_cli.config.problems import suggest
from np_cli.errors import InputError, NpError
from np_cli.progress import Progress
from np_cli.runner.child import Order
from np_cli.runner.tasks import Builder, Done, fulfil
from np_cli.workspace.store import Store


class ExecutorKind(StrEnum):
    LOCAL = "local"
    RAY = "ray"


@dataclass(frozen=True)
class RunOptions:
    assignments: Sequence[str]
    force: bool
    trust_code: bool
    executor: str
    ray_address: str | None  # without one, Ray is started on this machine

    def __post_init__(self) -> None:
        if self.executor not in tuple(ExecutorKind):
            fix = suggest(self.executor, ExecutorKind)
            raise InputError(f"There is no executor `{self.executor}`.", fix, "--executor")
        if self.ray_address is not None and self.executor != ExecutorKind.RAY:
            raise InputError("Only the Ray executor takes an address.", "Add `--executor ray`.", "--ray-address")
        if self.executor == ExecutorKind.RAY and find_spec("ray") is None:
            fix = "Install the extra with `pip install 'np-cli[ray]'`, or leave the flag out to run on this machine."
            raise InputError("Ray is not installed.", fix, "--executor ray")

    def arguments(self) -> list[str]:
        """The flags of `np run` that say the same."""
        is_given = {
            "--force": self.force,
            "--trust-code": self.trust_code,
            f"--executor={self.executor}": self.executor != ExecutorKind.LOCAL,
            f"--ray-address={self.ray_address}": self.ray_address is not None,
        }
        return [f"--set={each}" for each in self.assignments] + [flag for flag in is_given if is_given[flag]]


class Executor(Protocol):
    can_stop_tasks: bool  # by an exception from their `progress`

    def has_room(self) -> bool: ...

    def start(self, order: Order, progress: Progress) -> None: ...

    def next_result(self) -> tuple[str, Done | NpError]:
        """Waits for a task that was started, and gives its key and how it ended."""


class LocalExecutor:
    """One task at a time, since each uses every core."""

    can_stop_tasks = True

    def __init__(self, store: Store) -> None:
        self._store = store
        self._started: list[tuple[Order, Progress]] = []

    def has_room(self) -> bool:
        return not self._started

    def start(self, order: Order, progress: Progress) -> None:
        self._started.append((order, progress))

    def next_result(self) -> tuple[str, Done | NpError]:
        order, progress = self._started.pop()
        try:
            return order.key, fulfil(order, self._store, progress)
        except NpError as error:
            return order.key, error


def open_executor(options: RunOptions, builder: Builder) -> AbstractContextManager[Executor]:
    if options.executor == ExecutorKind.LOCAL:
        return nullcontext(LocalExecutor(builder.store))
    from np_cli.runner.cluster.executor import RayExecutor

    return closing(RayExecutor(options.ray_address, builder.store, builder.observer))
