"""A program as one bare graph, with tensors in and out and each constant in its node, so that it is easy to rewrite."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from np_cli.models.program.to_onnx import explaining

_VALUE = "np.value"

Bounds = Sequence[Mapping[int, int]]
"""For each input, the largest size of each dynamic axis."""


def flatten(program: ExportedProgram) -> fx.Graph:
    """Inputs that are not tensors keep their traced values, and such outputs are dropped."""
    graph, copies = fx.Graph(), dict[fx.Node, Any]()
    stored = {**program.state_dict, **program.constants}
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        if spec.kind is not InputKind.USER_INPUT:
            copies[node] = add_constant(graph, stored[spec.target].detach())
        elif isinstance(node.meta["val"], torch.Tensor):
            copies[node] = graph.placeholder(f"input_{len(graph.find_nodes(op='placeholder'))}")
            copies[node].meta["val"] = node.meta["val"]
        else:
            copies[node] = node.meta["val"]
    for node in program.graph.nodes:
        if node.op == "get_attr":  # the body of a branch or a loop
            copies[node] = add_constant(graph, getattr(program.graph_module, node.target))
        elif node.op == "call_function":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    results = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)
    graph.output(
        tuple(copies[node] for node, spec in results if spec.kind is OutputKind.USER_OUTPUT and is_tensor(node))
    )
    return graph


def copy_graph(graph: fx.Graph) -> tuple[fx.Graph, dict[fx.Node, fx.Node]]:
    """The copy shares the constants. With it comes each node's twin."""
    copy, twins = fx.Graph(), dict[fx.Node, fx.Node]()
    copy.output(copy.graph_copy(graph, twins))
    return copy, twins


def export_graph(graph: fx.Graph, examples: Sequence[torch.Tensor], bounds: Bounds) -> ExportedProgram:
    copy = copy_graph(graph)[0]
    root = torch.nn.Module()
    for node in copy.find_nodes(op="get_attr"):
        node.target, value = node.name, node.meta.pop(_VALUE)
        if isinstance(value, torch.Tensor):
            root.register_buffer(node.name, value)
        else:
            root.add_module(node.name, value)
    for node in copy.nodes:
        node.meta = {key: value for key, value in node.meta.items() if key in ("nn_module_stack", "custom")}
    with explaining("PyTorch could not capture the model"), torch.no_grad():
        return torch.export.export(fx.GraphModule(root, copy), tuple(examples), dynamic_shapes=dynamic_shapes(bounds))


def dynamic_shapes(bounds: Bounds) -> tuple[dict[int, Any], ...]:
    return tuple({axis: torch.export.Dim.DYNAMIC(max=most) for axis, most in own.items()} for own in bounds)


def bounds_of(program: ExportedProgram) -> Bounds:
    """An axis that has no upper limit has the bound 0."""

    def bound(size: torch.SymInt) -> int:
        upper = size.node.shape_env.bound_sympy(size.node.expr).upper
        return int(upper) if upper.is_Integer and upper < 2**31 else 0

    names = program.graph_signature.user_inputs
    inputs = [node for node in program.graph.find_nodes(op="placeholder") if node.name in names and is_tensor(node)]
    return [
        {axis: bound(size) for axis, size in enumerate(node.meta["val"].shape) if not isinstance(size, int)}
        for node in inputs
    ]


def add_constant(graph: fx.Graph, value: Any) -> fx.Node:
    node = graph.create_node("get_attr", "constant")
    node.meta |= {_VALUE: value, "val": value}
    return node


def constant(node: object) -> Any:
    """The value of a constant's node; None for anything else."""
    return node.meta.get(_VALUE) if isinstance(node, fx.Node) else None


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)


def is_float32(node: object) -> bool:
    return isinstance(node, fx.Node) and is_tensor(node) and node.meta["val"].dtype is torch.float32


def argument(node: fx.Node, name: str) -> Any:
    """By its name in the operator's schema, whether it was given by position, by keyword or not at all."""
    for index, declared in enumerate(node.target._schema.arguments):
        if declared.name == name:
            return node.args[index] if index < len(node.args) else node.kwargs.get(name, declared.default_value)
    return None


def set_weights(node: fx.Node, weight: fx.Node, bias: fx.Node | None) -> None:
    """Replaces the weight and the bias of a linear layer or a convolution."""
    node.kwargs = {name: value for name, value in node.kwargs.items() if name != "bias"}
    node.args = (node.args[0], weight, bias, *node.args[3:])
