"""Finding a program's layers that can have their own precision."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import fx

from np_cli.models.layers import Layer, Member, Shape
from np_cli.models.operators import Operator
from np_cli.models.program.flat import argument, constant, is_float32, is_tensor
from np_cli.models.program.modules import kind, members
from np_cli.models.program.running import operator
from np_cli.quantize.graph.decide import NOT_FINITE

_WEIGHTED = {
    "linear": Operator.LINEAR,
    "embedding": Operator.EMBEDDING,
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "convolution"), Operator.CONV),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), Operator.CONV_TRANSPOSE),
}
_JOINS = {"add": Operator.ADD, "mul": Operator.MUL, "cat": Operator.CONCAT, "adaptive_avg_pool2d": Operator.POOL}
_MATMULS = ("addmm", "baddbmm", "bmm", "einsum", "matmul", "mm", "scaled_dot_product_attention")
_CLAMPS = ("relu", "relu6", "hardtanh")
# These give only values that they were given, or zero, so what they give is on the same integer levels.
_KEEPING_LEVELS = (
    "_unsafe_view", "clone", "max_pool1d", "max_pool2d", "permute", "relu", "slice", "squeeze", "t", "transpose",
    "unsqueeze", "view",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class ProgramLayer(Layer):
    nodes: tuple[fx.Node, ...]  # the operator, then the clamp that its kernel absorbs

    @property
    def head(self) -> fx.Node:
        return self.nodes[0]

    @property
    def output(self) -> fx.Node:
        return self.nodes[-1]

    @property
    def inputs(self) -> list[fx.Node]:
        """The activations that it reads."""
        if self.operator is Operator.EMBEDDING:
            return [self.head.args[1]]
        return self.head.all_input_nodes[:1] if self.weight else self.head.all_input_nodes

    @property
    def weight(self) -> fx.Node | None:
        weight = argument(self.head, "weight") if operator(self.head) in _WEIGHTED else None
        return None if constant(weight) is None else weight

    @property
    def key(self) -> str:
        return self.head.name

    @property
    def members(self) -> tuple[Member, ...]:
        return tuple(sorted({member for node in self.nodes for member in members(node)}))

    @property
    def input_names(self) -> list[str]:
        return [node.name for node in self.inputs]

    @property
    def output_name(self) -> str:
        return self.output.name

    @property
    def weight_shape(self) -> Shape | None:
        return tuple(constant(self.weight).shape) if self.weight else None

    @property
    def shares_weight(self) -> bool:
        """Such a weight is saved once only while all its layers round it alike."""
        return self.weight is not None and len(self.weight.users) > 1

    @property
    def groups(self) -> int:
        return argument(self.head, "groups") or 1

    @property
    def is_dilated(self) -> bool:
        return any(step != 1 for step in argument(self.head, "dilation") or ())

    def rows(self) -> np.ndarray:
        weight = constant(self.weight).numpy()
        weight = weight.swapaxes(0, 1) if self.operator is Operator.CONV_TRANSPOSE else weight
        return np.moveaxis(weight, 1, -1).reshape(len(weight), -1)

    def as_weight(self, rows: np.ndarray) -> np.ndarray:
        weight = np.moveaxis(rows.reshape(len(rows), *constant(self.weight).shape[2:], -1), -1, 1)
        return weight.swapaxes(0, 1) if self.operator is Operator.CONV_TRANSPOSE else weight

    def bias_values(self, channels: int) -> np.ndarray:
        bias = constant(argument(self.head, "bias"))
        return np.zeros(channels, np.float32) if bias is None else bias.numpy()


def find_layers(graph: fx.Graph) -> list[ProgramLayer]:
    layers = []
    for node in filter(members, graph.nodes):
        name = operator(node)
        if name in _WEIGHTED:
            nodes = (node,) if name == "embedding" else _with_clamp(node, _CLAMPS)
            layers.append(ProgramLayer(_WEIGHTED[name], nodes, obstacle=_obstacle(node)))
        elif name in _JOINS and _is_plain_join(node):
            layers.append(ProgramLayer(_JOINS[name], _with_clamp(node, ("relu",) * (name == "add"))))
        elif name in _MATMULS:
            layers.append(
                ProgramLayer(Operator.MATMUL, (node,), obstacle="XNNPACK multiplies two activations in float alone")
            )
        elif getattr(node.target, "namespace", None) == "higher_order":
            layers.append(
                ProgramLayer(Operator.LINEAR, (node,), obstacle="it is a branch or a loop, which np does not look into")
            )
    return layers


def float_modules(graph: fx.Graph, layers: Sequence[ProgramLayer]) -> dict[Member, str]:
    """The modules that are always in float, such as norms, with their operators."""
    in_layers = {member for layer in layers for member in layer.members}
    return {member: kind(node) for node in graph.nodes for member in members(node) if member not in in_layers}


def origin(node: fx.Node, given: Container[fx.Node]) -> fx.Node | None:
    """The one of the `given` nodes whose values this one only moves or picks from."""
    while node not in given:
        if operator(node) not in _KEEPING_LEVELS:
            return None
        node = node.args[0]
    return node


def _with_clamp(node: fx.Node, clamps: tuple[str, ...]) -> tuple[fx.Node, ...]:
    users = list(node.users)
    return (node, users[0]) if len(users) == 1 and operator(users[0]) in clamps else (node,)


def _is_plain_join(node: fx.Node) -> bool:
    operands = node.args[0] if operator(node) == "cat" else node.args[: 1 if "pool" in kind(node) else 2]
    if not all(is_float32(each) and constant(each) is None for each in operands) or "alpha" in node.kwargs:
        return False
    if "pool" in kind(node) and list(node.args[1]) != [1, 1]:
        return False
    return len(set(operands)) == len(operands) and {each.meta["val"].ndim for each in operands} <= {3, 4}


def _obstacle(node: fx.Node) -> str | None:
    weight, bias = constant(argument(node, "weight")), argument(node, "bias")
    if weight is None or (is_tensor(bias) and constant(bias) is None):
        return "its weight or bias is computed at run time"
    if weight.dtype is not torch.float32:
        return f"the integer kernels take float32, and it is {str(weight.dtype).removeprefix('torch.')}"
    if not weight.isfinite().all():
        return f"it has {NOT_FINITE}"
    if weight.ndim > 4 or argument(node, "transposed"):
        return "XNNPACK has no such convolution"
    if _WEIGHTED[str(operator(node))] is Operator.CONV_TRANSPOSE and (weight.ndim < 4 or argument(node, "groups") > 1):
        return "XNNPACK's integer transposed convolution has two axes and one group"
    if weight.ndim > 2 and node.args[0].meta["val"].ndim != weight.ndim:
        return "its input has no batch axis"
    return None
