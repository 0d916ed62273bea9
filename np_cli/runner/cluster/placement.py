"""Which nodes may do a task, and what it asks of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from np_cli.errors import StepError
from np_cli.machine.devices import CPU
from np_cli.runner.child import Order
from np_cli.runner.cluster.node import Machine, gpus_of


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
        needs += [f"this machine's processor ({driver.devices[CPU]})"] * is_timed
        problem = f"The Ray cluster has no usable node{' with ' * bool(needs)}{' and '.join(needs)} for {order.id}."
        raise StepError(problem, "Add such a node, or start np on a machine like the cluster's.")
    if is_timed:
        cpus, gpus = max((node.cpus, node.gpus) for node in nodes)
        return NodeRequest(frozenset(node.id for node in nodes if (node.cpus, node.gpus) == (cpus, gpus)), cpus, gpus)
    cpus = min(int(order.threads["NP_THREADS"]), max(node.cpus for node in nodes))
    return NodeRequest(frozenset(node.id for node in nodes if node.cpus >= cpus), cpus, len(wanted))


def _gpu_kinds(machine: Machine) -> set[str]:
    return {description for name, description in machine.devices.items() if name != CPU}
