"""Doing each of np's tasks as a Ray task. Models never pass through Ray: every node works in the shared store."""

import uuid
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from np_cli.errors import InputError, NpError, StepError
from np_cli.progress import Progress
from np_cli.runner.child import Order
from np_cli.runner.cluster.connection import connected
from np_cli.runner.cluster.node import Machine, Node, difference, inspect_node, place, this_machine, work
from np_cli.runner.tasks import Done, Observer
from np_cli.workspace.store import Store

MAX_ATTEMPTS = 3
_INSPECTION_SECONDS = 180
_POLL_SECONDS = 1


@dataclass(frozen=True)
class _Attempt:
    order: Order
    progress: Progress
    number: int
    nodes: frozenset[str]


class RayExecutor:
    """It connects when the first task is started, so a run that is all cached needs no cluster."""

    can_stop_tasks = False

    def __init__(self, address: str | None, store: Store, observer: Observer) -> None:
        self._address = address
        self._store = store
        self._observer = observer
        self._driver = this_machine()
        self._beacon = f"ray-{uuid.uuid4().hex}"
        self._shared = (store.root, store.lock_file(self._beacon))
        self._closing = ExitStack()
        self._is_connected = False
        self._inspected: dict[str, Node | str] = {}  # by id; for a node that is left out, why
        self._running: dict[Any, _Attempt] = {}
        self._ended: list[tuple[str, Done | NpError]] = []

    def close(self) -> None:
        with self._closing:
            for reference in self._running:
                ray.cancel(reference, force=True)

    def has_room(self) -> bool:
        return True

    def start(self, order: Order, progress: Progress) -> None:
        if not self._is_connected:
            progress("Connecting to Ray" if self._address else "Starting Ray", 0, 0)
            self._connect()
        self._submit(order, progress, 1)

    def next_result(self) -> tuple[str, Done | NpError]:
        while not self._ended:
            ready, _ = ray.wait(list(self._running), timeout=_POLL_SECONDS)
            if ready:
                self._collect(ready[0])
                continue
            alive = {node.id for node in self._nodes()}
            for reference in [each for each, attempt in self._running.items() if not attempt.nodes & alive]:
                ray.cancel(reference, force=True)  # Ray would wait for those nodes for ever
                self._try_again(self._running.pop(reference), "its nodes are gone")
        return self._ended.pop(0)

    def _connect(self) -> None:
        self._closing.callback(self._store.lock_file(self._beacon).unlink, missing_ok=True)
        self._closing.enter_context(self._store.locked(self._beacon))
        self._closing.enter_context(connected(self._address))
        self._is_connected = True
        if not self._nodes():
            reasons = " ".join(dict.fromkeys(map(str, self._inspected.values()))) or "None of them has a CPU to give."
            fix = "Mount the workspace at the same path on every node, and install the same np and libraries there."
            raise InputError(f"No node of the Ray cluster can do the work. {reasons}", fix, "--executor ray")

    def _submit(self, order: Order, progress: Progress, number: int) -> None:
        try:
            placement = place(order, self._nodes(), self._driver)
        except StepError as error:
            self._ended.append((order.key, error))
            return
        task = _remote(work, placement.nodes, num_cpus=placement.cpus, num_gpus=placement.gpus, name=order.id)
        self._running[task.remote(order, *self._shared)] = _Attempt(order, progress, number, placement.nodes)
        progress("On Ray", 0, 0)

    def _collect(self, reference: Any) -> None:
        attempt = self._running.pop(reference)
        try:
            self._ended.append((attempt.order.key, ray.get(reference)))
        except RayTaskError as error:
            self._ended.append((attempt.order.key, StepError(f"{attempt.order.id} failed on Ray: {_cause(error)}")))
        except RayError as error:
            self._try_again(attempt, type(error).__name__)

    def _try_again(self, attempt: _Attempt, cause: str) -> None:
        order = attempt.order
        if attempt.number == MAX_ATTEMPTS:
            problem = f"Ray lost {order.id} {MAX_ATTEMPTS} times ({cause})."
            self._ended.append((order.key, StepError(problem, "Check that the nodes stay up, and have the memory.")))
            return
        self._observer.noted(f"Ray lost {order.id} ({cause}), so it is started again.")
        self._submit(order, attempt.progress, attempt.number + 1)

    def _nodes(self) -> list[Node]:
        """The nodes that are alive and can do np's tasks. One that has joined since the last call is inspected."""
        alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1}
        answers = {
            id: _remote(inspect_node, [id], num_cpus=0).remote(*self._shared) for id in alive.keys() - self._inspected
        }
        for id, answer in answers.items():
            try:
                found = ray.get(answer, timeout=_INSPECTION_SECONDS)
            except RayError as error:
                found = f"cannot run np ({_cause(error)})"
            resources = alive[id]["Resources"]
            if trouble := difference(found, self._driver) if isinstance(found, Machine) else found:
                self._inspected[id] = f"The node {alive[id]['NodeManagerHostname']} ({id[:8]}) {trouble}."
                self._observer.noted(f"{self._inspected[id]} It gets no tasks.")
            else:
                self._inspected[id] = Node(id, int(resources["CPU"]), int(resources.get("GPU", 0)), found)
        return [node for id, node in self._inspected.items() if id in alive and isinstance(node, Node)]


def _remote(function: Any, nodes: Collection[str], **options: object) -> Any:
    """np does its own retrying, since it must choose among the nodes again."""
    selector = {"ray.io/node-id": f"in({','.join(sorted(nodes))})"}
    return ray.remote(function).options(label_selector=selector, max_retries=0, **options)


def _cause(error: RayError) -> str:
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
