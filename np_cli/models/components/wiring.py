"""How several ONNX files fit together, worked out from the names of their inputs and outputs."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from np_cli.data.card import Component, ModelCard, Port
from np_cli.data.reader import describe
from np_cli.errors import InputError
from np_cli.models.components.pipeline import qualified

_RENAME = "Rename one of the two tensors. An input that no component gives is read from the data set."


def wire(components: Sequence[Component]) -> ModelCard:
    """A card with the components in running order. Its inputs are what none gives, and its outputs what none reads."""
    for component in components:
        if not re.fullmatch(r"\w[\w-]*", component.name):
            problem = f"'{component.name}' cannot name a component, since it becomes the name of a file."
            raise InputError(problem, "Use letters, digits, _ and -.")
    if len({component.name.casefold() for component in components}) < len(components):
        raise InputError("Two components' names differ only in letter case.", "Rename one.")
    by_name = {component.name: component for component in sorted(components, key=lambda each: each.name)}
    givers = {
        (name, port.name): _giver(component, port, components)
        for name, component in by_name.items()
        for port in component.inputs
    }
    needs = {name: [giver for (reader, _), giver in givers.items() if reader == name and giver] for name in by_name}
    try:
        ordered = [by_name[name] for name in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        problem = f"The components feed one another in a circle ({' to '.join(error.args[1])}), so none can run first."
        raise InputError(problem, _RENAME) from error

    free = [(each.name, port) for each in ordered for port in each.inputs if not givers[each.name, port.name]]
    read = {(giver, tensor) for (_, tensor), giver in givers.items()}
    unread = [(each.name, port) for each in ordered for port in each.outputs if (each.name, port.name) not in read]
    repeats = Counter(port.name for each in ordered for port in each.outputs)
    outputs = (_qualify(name, port) if repeats[port.name] > 1 else port for name, port in unread)
    return ModelCard(_shared(free), tuple(outputs), components=tuple(ordered))


def _giver(reader: Component, port: Port, components: Sequence[Component]) -> str | None:
    others = (each for each in components if each is not reader)
    found = [(each.name, output) for each in others for output in each.outputs if output.name == port.name]
    if len(found) > 1:
        problem = f"{reader.name} reads '{port.name}', which both {found[0][0]} and {found[1][0]} give."
        raise InputError(problem, _RENAME)
    if found and not _can_feed(found[0][1], port):
        problem = f"{found[0][0]} gives {describe(found[0][1])}, and {reader.name} takes {describe(port)}."
        raise InputError(problem, f"Export them so that they fit. Or: {_RENAME}")
    return found[0][0] if found else None


def _can_feed(output: Port, port: Port) -> bool:
    if output.shape is None or port.shape is None:
        return output.dtype == port.dtype
    pairs = zip(output.shape, port.shape, strict=False)
    clash = any(isinstance(given, int) and isinstance(taken, int) and given != taken for given, taken in pairs)
    return output.dtype == port.dtype and len(output.shape) == len(port.shape) and not clash


def _shared(free: Sequence[tuple[str, Port]]) -> tuple[Port, ...]:
    """Inputs of one name are one array if they are declared alike. Otherwise each has its own, `<component>.<name>`."""
    forms: defaultdict[str, set[Port]] = defaultdict(set)
    for _, port in free:
        forms[port.name].add(port)
    return tuple(dict.fromkeys(_qualify(name, port) if len(forms[port.name]) > 1 else port for name, port in free))


def _qualify(component: str, port: Port) -> Port:
    return replace(port, name=qualified(component, port.name))
