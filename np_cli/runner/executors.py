"""Where tasks are done. A task's result does not depend on it."""

from collections.abc import Iterator
from contextlib import contextmanager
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
class ExecutorChoice:
    kind: ExecutorKind = ExecutorKind.LOCAL
    ray_address: str | None = None  # without one, Ray is started on this machine

    def __post_init__(self) -> None:
        if self.ray_address is not None and self.kind is not ExecutorKind.RAY:
            raise InputError("Only the Ray executor takes an address.", "Add `--executor ray`.", "--ray-address")
        if self.kind is ExecutorKind.RAY and find_spec("ray") is None:
            fix = "Install the extra with `pip install 'np-cli[ray]'`, or leave the flag out to run on this machine."
            raise InputError("Ray is not installed.", fix, "--executor ray")


def choose_executor(name: str, ray_address: str | None) -> ExecutorChoice:
    if name.lower() not in tuple(ExecutorKind):
        raise InputError(f"There is no executor `{name}`.", suggest(name, ExecutorKind), "--executor")
    return ExecutorChoice(ExecutorKind(name.lower()), ray_address)


class Executor(Protocol):
    def has_room(self) -> bool: ...

    def start(self, order: Order, progress: Progress) -> None: ...

    def next_result(self) -> tuple[str, Done | NpError]:
        """Waits for a task that was started, and gives its key and how it ended."""


class LocalExecutor:
    """One task at a time, since each uses every core."""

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


@contextmanager
def open_executor(choice: ExecutorChoice, builder: Builder) -> Iterator[Executor]:
    if choice.kind is ExecutorKind.LOCAL:
        yield LocalExecutor(builder.store)
        return
    from np_cli.runner.cluster.executor import RayExecutor

    with RayExecutor(choice.ray_address, builder.store, builder.observer) as executor:
        yield executor
