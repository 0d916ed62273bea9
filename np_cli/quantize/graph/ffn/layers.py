"""Finding the linear layers. Those with a bias are the FFNs."""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from np_cli.models.onnx.constants import origin
from np_cli.models.onnx.modules import members
from np_cli.quantize.graph.ffn.activations import activation_after
from np_cli.quantize.graph.ffn.parameters import Parameter, parameter
from np_cli.quantize.graph.ffn.wiring import Edge, readers


@dataclass(frozen=True)
class Operand:
    edge: Edge
    parameter: Parameter
    output_axis: int


@dataclass(frozen=True, eq=False)
class Linear:
    name: str
    weight: Operand
    bias: Operand | None
    activation: str | None

    @property
    def head(self) -> ir.Node:
        return self.weight.edge.node

    @property
    def input(self) -> Edge:
        return Edge(self.head, 1 - self.weight.edge.idx)

    @property
    def into_bias(self) -> Edge | None:
        """The edge from the MatMul to the Add of its bias; a Gemm has none."""
        if self.bias is None or self.bias.edge.node is self.head:
            return None
        return Edge(self.bias.edge.node, 1 - self.bias.edge.idx)

    @property
    def output(self) -> ir.Value:
        return (self.bias or self.weight).edge.node.outputs[0]

    @property
    def shape(self) -> tuple[int, int]:
        """Inputs, then outputs."""
        sizes = self.weight.parameter.shape
        return sizes[1 - self.weight.output_axis], sizes[self.weight.output_axis]

    def is_observable_in(self, model: ir.Model) -> bool:
        """Whether it computes in float32 in the main graph, where its activations can be seen."""
        return self.head.graph is model.graph and self.weight.parameter.dtype is ir.DataType.FLOAT


@dataclass(frozen=True)
class MatMuls:
    layers: list[Linear]
    at_run_time: list[ir.Node]  # of two runtime tensors
    others: list[ir.Node]  # with a constant that is no plain matrix


def find_matmuls(model: ir.Model) -> MatMuls:
    """In the graph's order, those in the bodies of If, Loop and Scan included."""
    found = MatMuls([], [], [])
    repeats: Counter[str] = Counter()
    for node in model.graph.all_nodes():
        if node.op_type not in ("MatMul", "Gemm") or node.domain:
            continue
        if (weight := _weight(node)) is not None:
            name = node_names(node)[0]
            repeats[name] += 1  # a module that is called twice
            bias = _bias(node)
            activation = activation_after((bias or weight).edge.node.outputs[0])
            found.layers.append(Linear(name + f"#{repeats[name]}" * (repeats[name] > 1), weight, bias, activation))
        elif any(parameter(value) or origin(value) is not None for value in node.inputs[:2]):
            found.others.append(node)
        else:
            found.at_run_time.append(node)
    return found


def node_names(node: ir.Node) -> list[str]:
    """All that a node is called: its modules' names first."""
    return [*(member.name for member in members(node)), node.name or str(node.outputs[0].name)]


def _weight(node: ir.Node) -> Operand | None:
    for index, transposed in ((1, "transB"), (0, "transA")):
        weight = parameter(node.inputs[index])
        if weight is not None and len(weight.shape) == 2 and weight.tensor.size:
            return Operand(Edge(node, index), weight, index ^ bool(node.attributes.get_int(transposed, 0)))
    return None


def _bias(node: ir.Node) -> Operand | None:
    if len(node.inputs) > 2 and (bias := parameter(node.inputs[2])) is not None:
        return Operand(Edge(node, 2), bias, 0)
    for add, index in readers(node.outputs[0]):
        bias = parameter(add.inputs[1 - index]) if add.op_type == "Add" else None
        if bias is not None and len(bias.shape) == 1:
            return Operand(Edge(add, 1 - index), bias, 0)
    return None
