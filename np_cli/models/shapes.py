"""Pinning a model's dynamic axes to the sizes that its `shapes` give."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from np_cli.data.card import Port
from np_cli.data.reader import describe
from np_cli.errors import InputError, did_you_mean

Shapes = Mapping[str, tuple[int | str, ...]]


def pin_ports(inputs: Sequence[Port], shapes: Shapes) -> tuple[tuple[Port, ...], dict[str, int]]:
    """The pinned inputs, and the size of each named axis: pinning `sequence` in one input pins it in all."""
    by_name = {port.name: port for port in inputs}
    sizes: dict[str, set[int | None]] = defaultdict(set)
    for name, shape in shapes.items():
        if name not in by_name:
            fix = f"{did_you_mean(name, by_name)}Name one of them."
            raise InputError(f"`shapes` names '{name}', and the model's inputs are {', '.join(by_name)}.", fix)
        port = by_name[name]
        own = (None,) * len(shape) if port.shape is None else port.shape
        wanted = [size if isinstance(size, int) and size != -1 else None for size in shape]
        pairs = list(zip(own, wanted, strict=False))
        clash = any(isinstance(axis, int) and size != axis for axis, size in pairs)
        if clash or len(own) != len(shape) or any(size is not None and size < 1 for size in wanted):
            problem = f"`shapes` gives {list(shape)}, and the model takes {describe(port)}."
            raise InputError(problem, "Keep the number of axes and each fixed size; only dynamic axes can be pinned.")
        by_name[name] = replace(port, shape=tuple(size or axis for axis, size in pairs))
        for axis, size in pairs:
            if isinstance(axis, str) and axis.isidentifier() and axis != "None":
                sizes[axis].add(size)
    pinned = {axis: size for axis, found in sizes.items() if len(found) == 1 and (size := next(iter(found)))}
    return tuple(with_sizes(port, pinned) for port in by_name.values()), pinned


def with_sizes(port: Port, sizes: Mapping[str, int]) -> Port:
    shape = port.shape and tuple(sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in port.shape)
    return replace(port, shape=shape)


def pin_graph(model: ir.Model, ports: Sequence[Port]) -> None:
    shapes = {port.name: port.shape for port in ports}
    for value in (*model.graph.inputs, *model.graph.outputs):
        if (shape := shapes.get(value.name or "")) is not None:
            value.shape = ir.Shape(shape)
