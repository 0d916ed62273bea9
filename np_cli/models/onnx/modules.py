"""Modules: the units that can have their own precision.

Ids and names are given once, before any rewrite, and travel in node metadata. A node made from several
modules carries all their ids and names. The first is its own, such as the layer that a scale was folded into.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from np_cli.models.layers import Member, name_modules

MEMBERS_KEY = "np.modules"
KIND_KEY = "np.kind"  # what a handler made of several nodes: LINEAR, CONV_RELU, SDPA and so on
PARTS_KEY = "np.parts"
SCOPES_KEY = "pkg.torch.onnx.name_scopes"

# Operators that move, select, compare or describe values, and so have no precision of their own.
PLUMBING = frozenset({
    "And", "BitShift", "Cast", "CastLike", "Constant", "ConstantOfShape", "DequantizeLinear", "Dropout",
    "DynamicQuantizeLinear", "Equal", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Greater",
    "GreaterOrEqual", "Identity", "If", "IsInf", "IsNaN", "Less", "LessOrEqual", "Loop", "NonZero", "Not", "Or",
    "Pad", "QuantizeLinear", "Range", "Reshape", "Scan", "Shape", "Size", "Slice", "Split", "Squeeze", "Tile",
    "Transpose", "Trilu", "Unsqueeze", "Where", "Xor",
})  # fmt: skip
_LAYERS = frozenset({"conv", "convtranspose", "gather", "gemm", "matmul"})
_BOOKKEEPING_TYPES = (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.STRING)


class JoinedPart(NamedTuple):
    """One of the linear layers that were joined side by side: its number of output columns, and whose they are."""

    width: int
    members: tuple[Member, ...]


def label_modules(model: ir.Model) -> None:
    """Gives each module its id and name. A model that is already labelled keeps them.

    Local functions are inlined first, because each call can have its own precision.
    """
    if model.functions:
        for function in model.functions.values():  # ONNX lets versions differ only where the operators are the same
            function.opset_imports.update({d: v for d, v in model.opset_imports.items() if d in function.opset_imports})
        InlinePass(criteria=lambda function: function.domain != "com.microsoft")(model)
    nodes = list(model.graph.all_nodes())
    if any(MEMBERS_KEY in node.metadata_props for node in nodes):
        return
    groups = _find_modules(model.graph, nodes)
    for index, (group, name) in enumerate(zip(groups, _names([group[0] for group in groups]), strict=True)):
        for node in group:
            set_members(node, [Member(index, name)])


def members(node: ir.Node) -> tuple[Member, ...]:
    """The modules that a node belongs to; none for plumbing such as a reshape."""
    text = node.metadata_props.get(MEMBERS_KEY)
    return tuple(Member(*member) for member in json.loads(text)) if text else ()


def members_of(nodes: Iterable[ir.Node]) -> tuple[Member, ...]:
    return tuple(dict.fromkeys(member for node in nodes for member in members(node)))


def set_members(node: ir.Node, owners: Iterable[Member]) -> None:
    node.metadata_props[MEMBERS_KEY] = json.dumps(list(dict.fromkeys(owners)))


def parts(node: ir.Node) -> tuple[JoinedPart, ...]:
    """For a linear layer that FuseQKV made, the layers that it joins, in the order of their columns."""
    stored = json.loads(node.metadata_props.get(PARTS_KEY, "[]"))
    return tuple(JoinedPart(width, tuple(Member(*member) for member in owners)) for width, owners in stored)


def set_parts(node: ir.Node, joined: Sequence[JoinedPart]) -> None:
    node.metadata_props[PARTS_KEY] = json.dumps(joined)


def _find_modules(graph: ir.Graph, nodes: Sequence[ir.Node]) -> list[list[ir.Node]]:
    """Each module's nodes. Reads only the wiring, so that ids do not depend on what shapes a file records."""
    activations = {
        value for scope in (graph, *graph.subgraphs()) for value in scope.inputs if not value.is_initializer()
    }
    groups: dict[ir.Node, list[ir.Node]] = {}
    for node in nodes:
        varying = [value for value in node.inputs if value in activations]
        embedding = _is_embedding(node, activations)
        if (varying and node.op_type not in ("Shape", "Size")) or embedding or node.op_type in ("If", "Loop"):
            activations.update(node.outputs)
        if node.op_type == "Add" and len(varying) == 1 and _takes_bias(varying[0], activations):
            groups[varying[0].producer()].append(node)  # type: ignore[index]
        elif embedding or (varying and node.op_type not in PLUMBING):
            groups[node] = [node]
    return list(groups.values())


def _is_embedding(node: ir.Node, activations: set[ir.Value]) -> bool:
    table = node.inputs[0] if node.op_type == "Gather" else None
    if table is None or table in activations:
        return False
    if (source := table.producer()) is not None and source.op_type == "DequantizeLinear":
        return True
    tensor = ir.convenience.get_const_tensor(table) if source else table.const_value
    return tensor is not None and len(tensor.shape) == 2 and tensor.dtype not in _BOOKKEEPING_TYPES


def _takes_bias(value: ir.Value, activations: set[ir.Value]) -> bool:
    matmul = value.producer()
    if matmul is None or matmul.op_type != "MatMul":
        return False
    return matmul.inputs[1] not in activations and len(value.uses()) == 1


def _names(heads: Sequence[ir.Node]) -> list[str]:
    """A node that no PyTorch module is known to have run keeps its own name."""
    scoped = {node: (scope, node.op_type.lower()) for node in heads if (scope := _scope(node)) is not None}
    names = name_modules(scoped, _LAYERS)
    return [names.get(node) or node.name or f"{node.op_type}_{index}" for index, node in enumerate(heads)]


def _scope(node: ir.Node) -> str | None:
    """The dotted path of the PyTorch module that ran a node, where an exporter recorded it."""
    if paths := re.findall(r"'([^']*)'", node.metadata_props.get(SCOPES_KEY, ""))[:-1]:  # the last is the operator
        return paths[-1]
    if not (node.name or "").startswith("/"):
        return None
    path: list[str] = []
    for step in (node.name or "").split("/")[1:-1]:
        # TorchScript repeats a Sequential's name in its children: /layer1/layer1.0/conv1/Conv.
        if path and step.startswith(f"{path[-1]}."):
            path.pop()
        path.append(step)
    return ".".join(path)
