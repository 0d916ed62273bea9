"""The nodes of a cluster: what runs on one, and which of them may do a task."""

import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from np_cli.errors import NpError, StepError
from np_cli.machine.devices import CPU, list_devices
from np_cli.machine.instruction_set import this_instruction_set
from np_cli.progress import silent
from np_cli.runner.child import Order
from np_cli.runner.environment import library_versions, source_digest
from np_cli.runner.keys import Hasher
from np_cli.runner.tasks import Done, fulfil
from np_cli.workspace.locks import is_held
from np_cli.workspace.store import Store


@dataclass(frozen=True)
class Machine:
    """What a cache key includes of a machine. A node that differs would store another result under the same key."""

    np: str
    libraries: dict[str, str]
    instruction_set: str
    devices: dict[str, str]


def this_machine() -> Machine:
    devices = {device.name: device.description for device in list_devices()}
    return Machine(source_digest(), library_versions(), this_instruction_set(), devices)


def inspect_node(state: Path, beacon: Path) -> Machine | str:
    """This node, or why it cannot use the store. `beacon` is a lock that the driver holds in it."""
    for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        if os.environ.get(variable) == "":  # Ray hides the GPUs from a task that asks for none
            del os.environ[variable]
    return _store_trouble(state, beacon) or this_machine()


def work(order: Order, state: Path, beacon: Path) -> Done | NpError:
    if trouble := _store_trouble(state, beacon):
        return StepError(f"The Ray node {platform.node()} {trouble}.", "Mount it there again.")
    store = Store(state)
    hasher = Hasher(store.digests, trust_code=order.trust_code)
    fix = "Keep models and data in a folder that every node mounts at the same path, and unchanged during a run."
    try:
        is_same = all(hasher.contents(source) == contents for source, contents in order.inputs)
    except NpError as error:
        return StepError(f"The Ray node {platform.node()} cannot read an input: {error.problem}", fix, error.where)
    if not is_same:
        return StepError(f"The Ray node {platform.node()} sees another model or other data than np started with.", fix)
    try:
        return fulfil(replace(order, job=_on_granted_gpus(order.job)), store, silent)
    except NpError as error:
        return error


def gpus_of(job: object) -> list[str]:
    named = (*(getattr(job, "devices", None) or ()), getattr(job, "device", CPU))
    return [name for name in dict.fromkeys(named) if name != CPU]


def _on_granted_gpus(job: Any) -> object:
    """Ray shows a task the GPUs that it was granted, counted from 0."""
    if not (granted := {name: f"cuda:{index}" for index, name in enumerate(gpus_of(job))}):
        return job
    if getattr(job, "devices", None):
        job = replace(job, devices=tuple(granted[name] for name in job.devices))
    return replace(job, device=granted[job.device])


def _store_trouble(state: Path, beacon: Path) -> str | None:
    if not os.access(beacon, os.F_OK):
        return f"cannot see the store at {state}"
    if not os.access(state, os.W_OK):
        return f"cannot write to the store at {state}"
    return None if is_held(beacon) else f"does not share this machine's file locks in {state}"


@dataclass(frozen=True)
class Node:
    id: str
    cpus: int
    gpus: int
    machine: Machine


@dataclass(frozen=True)
class NodeRequest:
    nodes: frozenset[str]
    cpus: int
    gpus: int


def difference(node: Machine, driver: Machine) -> str | None:
    """Why a node's results could not stand for the driver's, if they could not."""
    if node.np != driver.np:
        return "has another version of np"
    for name in sorted(node.libraries.keys() | driver.libraries.keys()):
        there, here = (machine.libraries.get(name, "none") for machine in (node, driver))
        if there != here:
            return f"has another {name} ({there}, against {here} here)"
    if node.instruction_set != driver.instruction_set:
        return f"has other integer instructions ({node.instruction_set}, against {driver.instruction_set} here)"
    return None


def place(order: Order, nodes: Sequence[Node], driver: Machine) -> NodeRequest:
    """A timed task asks for a whole node, so that nothing runs beside it."""
    wanted = [driver.devices[name] for name in gpus_of(order.job)]
    if wanted:
        nodes = [node for node in nodes if node.gpus >= len(wanted) and _gpu_kinds(node.machine) == set(wanted)]
    is_timed = bool(getattr(order.job, "machine", None))
    if is_timed:
        nodes = [node for node in nodes if node.machine.devices[CPU] == driver.devices[CPU]]
    if not nodes:
        needs = [f"{len(wanted)} x {wanted[0]}"] if wanted else []
        needs += [f"this machine's processor ({driver.devices[CPU]})"] if is_timed else []
        suitable = f" with {' and '.join(needs)}" if needs else ""
        problem = f"The Ray cluster has no usable node{suitable} for {order.id}."
        raise StepError(problem, "Add such a node, or start np on a machine like the cluster's.")
    if is_timed:
        cpus, gpus = max((node.cpus, node.gpus) for node in nodes)
        return NodeRequest(frozenset(node.id for node in nodes if (node.cpus, node.gpus) == (cpus, gpus)), cpus, gpus)
    cpus = min(int(order.threads["NP_THREADS"]), max(node.cpus for node in nodes))
    return NodeRequest(frozenset(node.id for node in nodes if node.cpus >= cpus), cpus, len(wanted))


def _gpu_kinds(machine: Machine) -> set[str]:
    return {description for name, description in machine.devices.items() if name != CPU}
