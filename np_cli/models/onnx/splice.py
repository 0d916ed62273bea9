"""Writing new nodes into a graph in place of old ones."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx.modules import members, set_members

MICROSOFT = "com.microsoft"

Operand = ir.Value | np.ndarray | np.generic | None


class Splicer:
    """Makes the Splices of one model, and keeps the names of their nodes and values unique."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._taken = {node.name for node in model.graph.all_nodes()}
        for graph in model.graphs():
            self._taken.update(graph.initializers, (value.name for value in graph.inputs))
            self._taken.update(value.name for node in graph for value in node.outputs)

    def before(self, node: ir.Node, label: str | None = None) -> "Splice":
        return Splice(self, node, label or node.name or str(node.outputs[0].name))

    def fresh_name(self, wanted: str) -> str:
        name, repeat = wanted, 0
        while name in self._taken:
            name = f"{wanted}_{(repeat := repeat + 1)}"
        self._taken.add(name)
        return name


class Splice:
    """Adds nodes just before one node. They are named after `label`, and belong to that node's modules."""

    def __init__(self, splicer: Splicer, anchor: ir.Node, label: str) -> None:
        assert anchor.graph is not None
        self._splicer, self._anchor, self._label, self._graph = splicer, anchor, label, anchor.graph
        self.members = members(anchor)

    @property
    def opset(self) -> int:
        return self._splicer.model.opset_imports[""]

    def apart(self) -> "Splice":
        """For nodes that belong to no module."""
        self.members = ()
        return self

    def constant(self, values: np.ndarray | np.generic, role: str = "constant") -> ir.Value:
        name = self._splicer.fresh_name(f"{self._label}.{role}")
        tensor = ir.tensor(np.asarray(values, order="C"), name=name)
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self._splicer.model.graph.register_initializer(value)
        return value

    def node(
        self, op_type: str, operands: Sequence[Operand], outputs: int = 1, domain: str = "", **attributes: object
    ) -> ir.Node:
        inputs = [self.constant(each) if isinstance(each, np.ndarray | np.generic) else each for each in operands]
        name = self._splicer.fresh_name(f"{self._label}/{op_type}")
        results = [ir.Value(name=self._splicer.fresh_name(f"{name}_output")) for _ in range(outputs)]
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=results, name=name)  # type: ignore[arg-type]
        if self.members:
            set_members(node, self.members)
        if domain:
            self._splicer.model.opset_imports.setdefault(domain, 1)
        self._graph.insert_before(self._anchor, node)
        return node

    def op(self, op_type: str, *operands: Operand, **attributes: object) -> ir.Value:
        return self.node(op_type, operands, 1, "", **attributes).outputs[0]

    def runtime_node(self, op_type: str, operands: Sequence[Operand], outputs: int, **attributes: object) -> ir.Node:
        """One of ONNX Runtime's own operators."""
        return self.node(op_type, operands, outputs, MICROSOFT, **attributes)

    def runtime_op(self, op_type: str, *operands: Operand, **attributes: object) -> ir.Value:
        return self.runtime_node(op_type, operands, 1, **attributes).outputs[0]

    def replace(self, nodes: Sequence[ir.Node], result: ir.Value) -> None:
        """Removes a chain of nodes. `result` takes over the last one's readers, name, type and shape."""
        self.replace_outputs(nodes[-1], [result])
        self._graph.remove(nodes[:-1], safe=True)

    def replace_outputs(self, node: ir.Node, results: Sequence[ir.Value | None]) -> None:
        """Removes one node, with a result for each of its outputs that is read."""
        pairs = [(old, new) for old, new in zip(node.outputs, results, strict=False) if old.name and new is not None]
        for old, new in pairs:
            new.type, new.shape = old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._graph.remove(node, safe=True)
        for old, new in pairs:
            new.name = old.name


def integers(values: Iterable[int]) -> np.ndarray:
    return np.array(list(values), np.int64)
