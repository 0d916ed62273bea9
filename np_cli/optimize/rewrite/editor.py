"""Building a replacement, and putting it in place.

A rule only adds nodes to a draft and returns the values that stand for old ones. If it refuses halfway, the draft
is thrown away; otherwise the editor rewires the graph, drops what became unused, and hands on module ids.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from np_cli.models.onnx import modules
from np_cli.optimize.rewrite.nodes import Refused, bodies, operands, require
from np_cli.optimize.rewrite.reader import GraphReader
from np_cli.optimize.rewrite.sizes import Shape, fixed

Operand = ir.Value | Sequence[int] | None  # a list stands for a constant vector of int64

# The opset from which an operator takes as an input the list that used to be its attribute.
_LIST_INPUTS = {"Squeeze": ("axes", 13), "Unsqueeze": ("axes", 13), "Split": ("split", 13), "ReduceSum": ("axes", 13)}
_SMALLEST_FINE_FLOAT16 = 2**-16  # below it, fewer than 9 of the 11 bits are left


class Editor(GraphReader):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self.stale: set[ir.Node] = set()  # nodes whose inputs have changed since their outputs were inferred
        self.wanted_opset = self.opset
        self._nodes: list[ir.Node] = []
        self._constants: list[ir.Value] = []
        self._origins: dict[ir.Node, Sequence[ir.Node]] = {}
        self._retired: set[str | None] = set()
        self._suffixes: Counter[str] = Counter()
        self._names = {value.name for value in self.inference.facts} | {node.name for node in model.graph.all_nodes()}

    def constant(self, data: np.ndarray | ir.TensorProtocol, name: str | None = None) -> ir.Value:
        tensor = ir.Tensor(data) if isinstance(data, np.ndarray) else data
        tensor.name = self._unique(name or "constant")
        value = ir.Value(name=tensor.name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=tensor.shape)  # type: ignore[arg-type]
        self._graph.register_initializer(value)
        self.inference.learn_constant(value)
        self._constants.append(value)
        return value

    def constant_like(self, data: Any, like: ir.Value, name: str | None = None) -> ir.Value:
        """A constant of another value's type. Refuses numbers that the type cannot hold."""
        with np.errstate(over="ignore"):
            array = np.asarray(data).astype(self.dtype(like).numpy())
        require(np.array_equal(np.isfinite(array), np.isfinite(data)), "the constant would overflow")
        if array.dtype == np.float16:  # whose smallest numbers are coarse, and well within a scaled weight's reach
            largest = np.abs(data).max(initial=0)
            require(largest == 0 or largest >= _SMALLEST_FINE_FLOAT16, "the constant would underflow")
        return self.constant(array, name)

    def node(
        self, op_type: str, *inputs: Operand, outputs: int = 1, origin: Sequence[ir.Node] = (), **attributes: Any
    ) -> ir.Node:
        """A new node. It takes the module ids of `origin`, or else those of the nodes that the rewrite removes."""
        values = [v if v is None or isinstance(v, ir.Value) else self.constant(np.array(v, np.int64)) for v in inputs]
        while values and values[-1] is None:
            values.pop()
        given = {name: value for name, value in attributes.items() if value is not None}
        node = ir.node(op_type, values, given, num_outputs=outputs)
        node.name = self._unique((origin[0] if origin else self.root).name or op_type)
        for value in node.outputs:
            value.name = self._unique(op_type.lower())
        self._nodes.append(node)
        self._origins[node] = origin
        self.inference.infer(node)
        return node

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.node(op_type, *inputs, **attributes).outputs[0]

    def foreign(self, domain: str, op_type: str, *inputs: Operand, like: ir.Value, **attributes: Any) -> ir.Value:
        """An operator from outside ONNX, whose result has the type and shape of another value."""
        node = self.node(op_type, *inputs, **attributes)
        node.domain = domain
        self.inference.facts[node.outputs[0]] = self.facts(like)
        return node.outputs[0]

    def copy(self, node: ir.Node, *inputs: Operand, **changes: Any) -> ir.Value:
        """The same operator on other inputs, with some attributes changed; None removes one."""
        twin = self.node(node.op_type, *inputs, **{"origin": [node], **node.attributes, **changes})
        twin.metadata_props.update(node.metadata_props)
        return twin.outputs[0]

    def listing(self, op_type: str, x: ir.Value, numbers: Sequence[int] | None, **attributes: Any) -> ir.Node:
        """A node that takes axes or sizes, written as the model's opset wants them."""
        name, since = _LIST_INPUTS.get(op_type, ("axes", 18))
        if self.opset >= since:
            return self.node(op_type, x, numbers, **attributes)
        return self.node(op_type, x, **attributes, **{name: None if numbers is None else list(numbers)})  # type: ignore[arg-type]

    def squeeze(self, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self.listing("Squeeze", x, axes).outputs[0] if axes else x

    def unsqueeze(self, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self.listing("Unsqueeze", x, axes).outputs[0] if axes else x

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        return x if list(order) == sorted(order) else self.op("Transpose", x, perm=list(order))

    def split(self, x: ir.Value, sizes: Sequence[int], axis: int) -> Sequence[ir.Value]:
        return self.listing("Split", x, sizes, axis=axis, outputs=len(sizes)).outputs

    def reshape(self, x: ir.Value, shape: Shape) -> ir.Value:
        """One node, or none, that gives `x` this shape at every size of its dynamic axes."""
        before = self.facts(x).shape
        if before == shape:
            return x
        if (target := reshape_target(before or (), shape)) is not None:
            return self.op("Reshape", x, target)
        if before is not None and (axes := _added_axes(before, shape)):
            return self.unsqueeze(x, axes)
        if before is not None and (axes := _added_axes(shape, before)):
            return self.squeeze(x, axes)
        raise Refused("no constant describes the new shape")

    def require_opset(self, version: int) -> None:
        """Refuses a rule that needs a newer opset, and notes that raising it would help."""
        self.wanted_opset = max(self.wanted_opset, version)
        require(self.opset >= version, f"it needs opset {version}")

    def hoist(self, body: ir.Graph) -> list[ir.Value]:
        """Moves a branch's nodes into the draft, and returns its results. The rule must not refuse after this."""
        results, nodes, constants = list(body.outputs), list(body), list(body.initializers.values())
        body.outputs.clear()
        body.initializers.clear()
        body.remove(nodes)
        for value in [*constants, *(output for node in nodes for output in node.outputs if output.name)]:
            value.name = self._unique(value.name or "")
        for value in constants:
            self._graph.register_initializer(value)
        for node in nodes:
            node.name = self._unique(node.name or node.op_type)
            self._readers.subtract(operands(node))
        self._nodes += nodes
        return results

    def discard(self) -> None:
        if not self._nodes and not self._constants:
            return
        for node in self._nodes:
            node.resize_inputs(0)
        self._nodes, self._origins = [], {}
        self._remove_unused(self._constants)
        self._constants = []

    def commit(self, replacements: Mapping[ir.Value, ir.Value]) -> list[ir.Node]:
        """Makes the draft part of the graph. Returns the new nodes."""
        for node in self._nodes:
            self._readers.update(operands(node))
        self._graph.insert_before(self.root, self._nodes)
        self._retired.clear()
        drafted = {value for node in self._nodes for value in node.outputs}
        for old, new in replacements.items():
            self._replace(old, new, new in drafted)
        removed = self._remove_unused([*replacements, *self.root.outputs, *self._constants])
        self._reclaim_names()
        added = [node for node in self._nodes if node.graph is not None]
        self._inherit_modules(removed, [node for node in added if node in self._origins])
        self._nodes, self._constants, self._origins = [], [], {}
        return added

    def can_take_over_output(self, value: ir.Value) -> bool:
        """Whether a value can be renamed to be a graph output, with no `Identity` in between."""
        node = value.producer()
        return node is not None and node.graph is self.root.graph and not value.is_graph_output()

    def drop_unused_initializers(self, graph: ir.Graph) -> int:
        before = len(graph.initializers)
        self._remove_unused(graph.initializers.values())
        return before - len(graph.initializers)

    @property
    def _graph(self) -> ir.Graph:
        assert self.root.graph is not None
        return self.root.graph

    def _unique(self, wanted: str) -> str:
        name, stem = wanted, wanted.partition("~")[0]
        while name in self._names:
            self._suffixes[stem] += 1
            name = f"{stem}~{self._suffixes[stem]}"
        self._names.add(name)
        return name

    def _reclaim_names(self) -> None:
        """A weight that takes another's place takes its name too."""
        for value in self._constants:
            stem = (value.name or "").partition("~")[0]
            if value.is_initializer() and stem in self._retired:
                self._retired.remove(stem)
                value.name = stem

    def _replace(self, old: ir.Value, new: ir.Value, is_drafted: bool) -> None:
        if is_drafted and self.facts(old).shape is not None and not self.is_constant(new):
            self.inference.facts[new] = self.facts(old)
            self.stale.add(new.producer())  # type: ignore[arg-type]
        for node, index in old.uses():
            node.replace_input_with(index, new)
            self.stale.add(node)
        self._readers[new] += self._readers.pop(old, 0)
        if old.is_graph_output():
            self._replace_output(old, new)
        elif is_drafted and not new.is_graph_output() and old.name:
            old.name, new.name = new.name, old.name

    def _replace_output(self, old: ir.Value, new: ir.Value) -> None:
        if not self.can_take_over_output(new):
            is_small = new in self.inference.small
            link = self.node("Constant", value=ir.Tensor(self.array(new))) if is_small else self.node("Identity", new)
            self._readers.update(operands(link))
            self._graph.insert_before(self.root, link)
            self._constants.append(new)
            new = link.outputs[0]
        old.name, new.name = new.name, old.name
        new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
        for index, output in enumerate(self._graph.outputs):
            if output is old:
                self._graph.outputs[index] = new

    def _remove_unused(self, values: Iterable[ir.Value]) -> list[ir.Node]:
        """Removes whatever only served these values, if nothing reads them."""
        removed, pending = [], list(values)
        while pending:
            value = pending.pop()
            node = value.producer()
            if self.is_used(value) or value.is_graph_input():
                continue
            if node is None and value.is_initializer():
                del value.graph.initializers[value.name]  # type: ignore[union-attr, arg-type]
                value.const_value = None
                self.inference.tensors.pop(value, None)
                self._retired.add(value.name)
            elif node is not None and node.graph is not None and not any(map(self.is_used, node.outputs)):
                for gone in [node, *(inner for body in bodies(node) for inner in body.all_nodes())]:
                    pending += operands(gone)
                    self._readers.subtract(operands(gone))
                    gone.resize_inputs(0)
                    gone.graph.remove(gone)  # type: ignore[union-attr]
                removed.append(node)
                self._retired.update(output.name for output in node.outputs)
        return removed

    def _inherit_modules(self, removed: Sequence[ir.Node], added: Sequence[ir.Node]) -> None:
        module_nodes = [node for node in added if node.op_type not in modules.PLUMBING or modules.members(node)]
        if not module_nodes:
            return
        claimed = {source for node in module_nodes for source in self._origins[node]}
        unclaimed = modules.members_of(sorted((node for node in removed if node not in claimed), key=modules.members))
        for node in module_nodes:
            origin = self._origins[node]
            inherited = modules.members_of(origin)
            if not origin or origin == self._origins[module_nodes[-1]]:
                inherited += unclaimed
            if inherited:
                modules.set_members(node, inherited)


def reshape_target(before: Shape, after: Shape) -> list[int] | None:
    """The constant for a `Reshape`: 0 copies an axis, and -1 stands for one dynamic axis among fixed ones."""
    if 0 in after:
        return None
    copied = [0 if not isinstance(s, int) and before[axis : axis + 1] == (s,) else s for axis, s in enumerate(after)]
    if (target := fixed(copied)) is not None:
        return target
    # Beside a copied axis that happens to be empty, -1 would be undefined.
    target = [size if isinstance(size, int) else -1 for size in after]
    return target if target.count(-1) == 1 else None


def can_reshape(before: Shape, after: Shape) -> bool:
    """Whether `Editor.reshape` will succeed."""
    if before == after or reshape_target(before, after) is not None:
        return True
    return bool(_added_axes(before, after) or _added_axes(after, before))


def _added_axes(short: Shape, long: Shape) -> list[int]:
    """The axes of size 1 that make one shape of the other; none if that is not their only difference."""
    axes, rest = [], list(short)
    for axis, size in enumerate(long):
        if rest and rest[0] == size:
            rest.pop(0)
        elif size == 1:
            axes.append(axis)
        else:
            return []
    return [] if rest else axes
