"""Queries on a graph, for rules. A query whose answer is not certain raises Refused, so the rule does not apply."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx.tensors import read
from np_cli.optimize.rewrite import symbolic
from np_cli.optimize.rewrite.bounds import Bounds, BoundsFinder
from np_cli.optimize.rewrite.inference import Inference
from np_cli.optimize.rewrite.nodes import attribute, is_quantized, known, operand, operands, operator, optional, require
from np_cli.optimize.rewrite.sizes import Shape, fixed
from np_cli.optimize.rewrite.symbolic import Cut, ValueFacts

_NOTHING = ValueFacts()


class GraphReader:
    root: ir.Node  # the node that rules are being tried on

    def __init__(self, model: ir.Model) -> None:
        self.inference = Inference(model)
        self.opset = self.inference.opset
        self.seen: dict[Hashable, ir.Node] = {}  # for rules to note the nodes before the root in this sweep
        self._bounds = BoundsFinder(self.inference)
        # Value.uses() copies its list, which is quadratic for a value that every layer reads.
        self._readers = Counter(value for node in model.graph.all_nodes() for value in operands(node))

    def begin_sweep(self) -> None:
        self.seen.clear()
        self._bounds.forget()

    def facts(self, value: ir.Value) -> ValueFacts:
        return self.inference.facts.get(value, _NOTHING)

    def dtype(self, value: ir.Value) -> ir.DataType:
        return known(self.facts(value).dtype, "the type is unknown")

    def shape(self, value: ir.Value) -> Shape:
        return known(self.facts(value).shape, "the rank is unknown")

    def fixed_shape(self, value: ir.Value) -> list[int]:
        return known(fixed(self.shape(value)), "the shape is dynamic")

    def rank(self, value: ir.Value) -> int:
        return len(self.shape(value))

    def axis(self, axis: int, value: ir.Value) -> int:
        """An axis of a value, counted from the front."""
        return axis if axis >= 0 else axis + self.rank(value)

    def bounds(self, value: ir.Value) -> Bounds:
        return self._bounds.find(value)

    def is_constant(self, value: ir.Value | None) -> bool:
        return value in self.inference.tensors

    def tensor(self, value: ir.Value) -> ir.TensorProtocol:
        return known(self.inference.tensors.get(value), "not a constant")

    def array(self, value: ir.Value) -> np.ndarray:
        numbers = self.inference.numbers(value)
        return read(self.tensor(value)) if numbers is None else numbers

    def scalar(self, value: ir.Value) -> float:
        require(all(size == 1 for size in self.shape(value)), "not a single number")
        return self.array(value).item()

    def ints(self, node: ir.Node, name: str, index: int) -> list[int] | None:
        """A list, such as `axes`, that is an attribute in older opsets and an input in newer ones."""
        value = optional(node, index)
        listed = attribute(node, name) if value is None else self.array(value).ravel().tolist()
        return None if listed is None else list(listed)

    def cuts(self, node: ir.Node) -> dict[int, Cut]:
        return symbolic.cuts([None if value is None else self.facts(value) for value in node.inputs])

    def permutation(self, node: ir.Node) -> list[int]:
        return list(attribute(node, "perm") or reversed(range(self.rank(operand(node)))))

    def with_constant(self, node: ir.Node) -> tuple[ir.Value, ir.Value]:
        """A binary node's varying operand and its constant one."""
        a, b = operand(node, 0), operand(node, 1)
        require(self.is_constant(a) != self.is_constant(b), "not exactly one operand is constant")
        return (a, b) if self.is_constant(b) else (b, a)

    def fits_into(self, small: ir.Value, large: ir.Value) -> bool:
        """Whether broadcasting the two together leaves `large`'s shape as it is."""
        a, b = self.facts(small).shape, self.facts(large).shape
        if a is None or b is None:
            return a == ()
        return self.inference.symbols.broadcast_shapes([b, a]) == b

    def is_used(self, value: ir.Value) -> bool:
        return self._readers[value] > 0 or value.is_graph_output()

    def is_private(self, value: ir.Value) -> bool:
        """Whether one input of one node is all that reads a value."""
        return self._readers[value] == 1 and not value.is_graph_output()

    def made_by(self, value: ir.Value, op_types: Sequence[str]) -> ir.Node | None:
        """The producer of a value, if it is one of these operators and a rule may rewrite it along with the root."""
        node = value.producer()
        if node is None or operator(node) not in op_types or node.graph is not self.root.graph or is_quantized(node):
            return None
        return node

    def producer(self, value: ir.Value, *op_types: str) -> ir.Node:
        return known(self.made_by(value, op_types), "another operator comes before")

    def private_producer(self, value: ir.Value, *op_types: str) -> ir.Node:
        """A producer that the rewrite will leave unused, so that no work is done twice."""
        node = self.producer(value, *op_types)
        require(self.is_private(value), "the value in between has other readers")
        require(not any(self.is_used(other) for other in node.outputs if other is not value), "another output is read")
        return node

    def read_by(self, value: ir.Value, op_types: Sequence[str]) -> ir.Node | None:
        """The only reader of a value, if it is one of these operators."""
        if not self.is_private(value):
            return None
        node = next(use.node for use in value.uses() if use.node.graph is not None)
        return node if operator(node) in op_types and node.graph is self.root.graph else None

    def only_reader(self, value: ir.Value, *op_types: str) -> ir.Node:
        return known(self.read_by(value, op_types), "another operator, or more than one, comes after")
