"""Backpropagation through an ONNX graph in NumPy, from the tensors of one run. It tells how much each value matters.

The gradients only weight a fit, so an operator that has no rule here passes back noise of the same size.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from np_cli.optimize.rewrite.nodes import RESHAPES, attribute, operand, operands, operator
from np_cli.prune.axes import NORMS
from np_cli.prune.graph import FloatGraph

Read = Callable[[ir.Value], np.ndarray]


def varying_values(graph: FloatGraph, sources: Collection[ir.Value]) -> set[ir.Value]:
    """The sources, and the floats that are computed from their elements."""
    found = set(sources)
    for node in graph.nodes:
        if node.op_type not in ("Shape", "Size") and not found.isdisjoint(node.inputs):
            found.update(value for value in node.outputs if graph.reader.facts(value).dtype is ir.DataType.FLOAT)
    return found


def backpropagate(
    graph: FloatGraph, varying: Collection[ir.Value], read: Read, seeds: Mapping[ir.Value, np.ndarray]
) -> Iterator[tuple[ir.Value, np.ndarray]]:
    """Each varying value with its gradient, from the outputs backward."""
    gradients, generator = dict(seeds), np.random.default_rng(0)
    for node in reversed(graph.nodes):
        given = {value: gradients.pop(value) for value in node.outputs if value in gradients}
        yield from given.items()
        for index, value in enumerate(node.inputs if given else ()):
            if value is not None and value in varying:
                gradient = _gradient(node, index, given, read)
                if gradient is None:
                    gradient = generator.standard_normal(read(value).shape, np.float32)
                    gradient *= np.sqrt(sum(np.vdot(each, each) for each in given.values()) / max(gradient.size, 1))
                gradients[value] = gradients[value] + gradient if value in gradients else gradient
    yield from gradients.items()  # of the graph's inputs


def windows(conv: ir.Node, kernel: Sequence[int], outputs: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """For each place in a convolution's kernel, the positions of its padded input that it reads."""
    strides, dilations = (attribute(conv, name) or [1] * len(kernel) for name in ("strides", "dilations"))
    for place in itertools.product(*map(range, kernel)):
        axes = zip(place, dilations, strides, outputs, strict=True)
        yield tuple(slice(at * gap, at * gap + step * (count - 1) + 1, step) for at, gap, step, count in axes)


def padded(conv: ir.Node, x: np.ndarray, kernel: Sequence[int]) -> tuple[np.ndarray, tuple[slice, ...]]:
    """A convolution's input as [batch, *positions, channels] with its padding, and where the input lies in that."""
    pads = np.reshape(attribute(conv, "pads") or [0] * 2 * (x.ndim - 2), (2, -1)).T
    if (rule := attribute(conv, "auto_pad", "")).startswith("SAME"):
        sizes, strides = np.array(x.shape[2:]), np.array(attribute(conv, "strides", 1))
        spans = np.array(attribute(conv, "dilations", 1)) * (np.array(kernel) - 1) + 1
        totals = ((sizes - 1) // strides * strides + spans - sizes).clip(min=0)
        pads = np.stack([totals // 2, totals - totals // 2], axis=1)[:, :: 1 if rule == "SAME_UPPER" else -1]
    inside = tuple(slice(start, start + size) for (start, _), size in zip(pads, x.shape[2:], strict=True))
    return np.pad(np.moveaxis(x, 1, -1), [(0, 0), *pads, (0, 0)]), inside


def _gradient(node: ir.Node, index: int, given: Mapping[ir.Value, np.ndarray], read: Read) -> np.ndarray | None:
    kind, x = operator(node), read(operand(node, index))
    if kind == "Split":
        parts = [given[each] if each in given else np.zeros_like(read(each)) for each in node.outputs]
        return np.concatenate(parts, attribute(node, "axis", 0))
    if (g := given.get(node.outputs[0])) is None:
        return None
    if kind in ("Add", "Div", "Mul", "Pow", "Sub", "Sum", "Where", "Expand", "MatMul", "Gemm"):
        whole = _of_operand(node, index, g, read)
        return None if whole is None else _unbroadcast(whole, x.shape)
    if kind in _SLOPES:
        return g * _SLOPES[kind](x, read(node.outputs[0]))
    if kind in RESHAPES or kind in ("Cast", "Identity", "Dropout"):
        return g.reshape(x.shape)
    if kind == "Concat":
        axis = attribute(node, "axis")
        return np.split(g, np.cumsum([read(each).shape[axis] for each in operands(node)]), axis)[index]
    return _of_first(node, x, g, read) if index == 0 else None


def _of_operand(node: ir.Node, index: int, g: np.ndarray, read: Read) -> np.ndarray | None:
    """For the operators that broadcast."""
    kind = node.op_type
    if kind in ("Add", "Sum", "Expand", "Sub"):
        return -g if (kind, index) == ("Sub", 1) else g
    a, b = map(read, operands(node)[:2])
    if kind == "Mul":
        return g * (a if index else b)
    if kind == "Div":
        return -g * a / b**2 if index else g / b
    if kind == "Where":
        return g * (a == (index == 1))
    if kind == "MatMul" and min(a.ndim, b.ndim) > 1:
        return a.swapaxes(-1, -2) @ g if index else g @ b.swapaxes(-1, -2)
    if kind == "Gemm" and index == 0 and not attribute(node, "transA", 0):
        return np.float32(attribute(node, "alpha", 1.0)) * g @ (b if attribute(node, "transB", 0) else b.T)
    return (g * b * a ** (b - 1)).astype(np.float32) if (kind, index) == ("Pow", 0) else None


def _of_first(node: ir.Node, x: np.ndarray, g: np.ndarray, read: Read) -> np.ndarray | None:
    kind, axis = operator(node), attribute(node, "axis", -1)
    if kind == "Transpose":
        return g.transpose(np.argsort(attribute(node, "perm") or range(x.ndim)[::-1]))
    if kind == "Softmax":
        weighted = g * (y := read(node.outputs[0]))
        return weighted - y * weighted.sum(axis, keepdims=True)
    if kind in NORMS:
        axes, g = tuple(range(axis % x.ndim, x.ndim)), g * read(operand(node, 1))
        if kind == "LayerNormalization":
            x, g = (each - each.mean(axes, keepdims=True) for each in (x, g))
        variance = (x * x).mean(axes, keepdims=True) + attribute(node, "epsilon", 1e-5)
        return np.asarray((g - x * ((g * x).mean(axes, keepdims=True) / variance)) / np.sqrt(variance))
    if kind in ("ReduceMean", "ReduceSum", "ReduceL2", "GlobalAveragePool"):
        stated = read(operand(node, 1)).tolist() if len(operands(node)) > 1 else attribute(node, "axes")
        axes = tuple(range(2, x.ndim) if kind == "GlobalAveragePool" else stated or range(x.ndim))
        g, y = (each if each.ndim == x.ndim else np.expand_dims(each, axes) for each in (g, read(node.outputs[0])))
        share = 1 if kind == "ReduceSum" else g.size / max(x.size, 1)
        return g * x / y.clip(min=1e-30) if kind == "ReduceL2" else np.broadcast_to(g * np.float32(share), x.shape)
    if kind in ("Slice", "Gather"):
        spread = np.zeros_like(x)
        spread[_taken(node, x.ndim, read)] = g
        return spread
    if kind == "Conv":
        return _of_convolution(node, x, g, read(operand(node, 1)))
    return g if g.shape == x.shape and len(operands(node)) == 1 else None  # some other activation function


def _taken(node: ir.Node, rank: int, read: Read) -> tuple[slice | np.ndarray, ...]:
    index: list[slice | np.ndarray] = [slice(None)] * rank
    if node.op_type == "Gather":
        index[attribute(node, "axis", 0)] = read(operand(node, 1))
        return tuple(index)
    stated: list[list[int]] = [read(each).tolist() if each else [] for each in (*node.inputs[1:], None, None)]
    starts, ends, axes, steps = stated[:4]
    for at, axis in enumerate(axes or range(len(starts))):
        index[axis] = slice(starts[at], ends[at], steps[at] if steps else 1)
    return tuple(index)


def _of_convolution(conv: ir.Node, x: np.ndarray, g: np.ndarray, weight: np.ndarray) -> np.ndarray:
    groups, (spread, inside) = attribute(conv, "group", 1), padded(conv, np.zeros_like(x), weight.shape[2:])
    by_group = np.moveaxis(g, 1, -1).reshape(-1, groups, len(weight) // groups).swapaxes(0, 1)
    by_place = np.moveaxis(weight.reshape(groups, len(weight) // groups, weight.shape[1], -1), -1, 0)
    for taps, positions in zip(by_place, windows(conv, weight.shape[2:], g.shape[2:]), strict=True):
        part = spread[:, *positions]
        part += (by_group @ np.ascontiguousarray(taps)).swapaxes(0, 1).reshape(part.shape)
    return np.moveaxis(spread[:, *inside], -1, 1)


def _unbroadcast(g: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    full = (1,) * (g.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(full) if size != g.shape[axis])
    return (g.sum(axes) if axes else g).reshape(shape)


def _gelu_slope(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    below = np.divide(y, x, out=np.full_like(x, 0.5), where=x != 0)  # the normal distribution's function
    return np.asarray(below + x * np.exp(-0.5 * x * x) * np.float32((2 * np.pi) ** -0.5))


_SLOPES: dict[str | None, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "Clip": lambda x, y: x == y,
    "Erf": lambda x, y: np.exp(-x * x) * np.float32(2 / np.pi**0.5),
    "Exp": lambda x, y: y,
    "Gelu": _gelu_slope,
    "LeakyRelu": lambda x, y: np.divide(y, x, out=np.ones_like(x), where=x != 0),
    "Neg": lambda x, y: np.full_like(x, -1),
    "Reciprocal": lambda x, y: -y * y,
    "Relu": lambda x, y: x > 0,
    "Sigmoid": lambda x, y: y * (1 - y),
    "Sqrt": lambda x, y: 0.5 / y.clip(min=1e-30),
    "Tanh": lambda x, y: 1 - y * y,
}
