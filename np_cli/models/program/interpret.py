"""Running a flat graph in PyTorch, one node at a time. Quantized, it emulates a target's kernels."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from np_cli.data.card import Port
from np_cli.errors import StepError, first_line
from np_cli.models.program.flat import constant
from np_cli.models.program.modules import members
from np_cli.models.program.running import operator

Values = dict[fx.Node, Any]


class Interpreter:
    """What comes from constants alone, such as a weight's expansion, is computed once."""

    def __init__(self, graph: fx.Graph) -> None:
        self.inputs: list[fx.Node] = graph.find_nodes(op="placeholder")
        self.outputs: Sequence[fx.Node] = graph.output_node().args[0]
        self.nodes: list[fx.Node] = []
        self._constants: Values = {node: constant(node) for node in graph.find_nodes(op="get_attr")}
        for node in graph.nodes:
            is_fixed = not members(node) and all(each in self._constants for each in node.all_input_nodes)
            if node.op == "call_function" and is_fixed:
                self._constants[node] = self._call(node, {})
            elif node.op == "call_function":
                self.nodes.append(node)
        self._last_reader = {source: node for node in graph.nodes for source in node.all_input_nodes}

    def advance(self, values: Values, nodes: Sequence[fx.Node], keep: Collection[fx.Node] = ()) -> Values:
        """Runs some consecutive nodes, and returns the values that later ones need."""
        values = dict(values)
        for node in nodes:
            values[node] = self._call(node, values)
            for source in node.all_input_nodes:
                if self._last_reader[source] is node and source not in keep:
                    values.pop(source, None)
        return values

    def results(self, values: Values) -> list[torch.Tensor]:
        return [self.value(node, values) for node in self.outputs]

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return self.results(self.advance(dict(zip(self.inputs, inputs, strict=True)), self.nodes))

    def value(self, node: fx.Node, values: Values) -> Any:
        return values[node] if node in values else self._constants[node]

    def _call(self, node: fx.Node, values: Values) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: self.value(source, values))
        try:
            with torch.no_grad():
                return node.target(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            fix = "Pin with the model's `shapes` any axis that cannot vary. If it takes only certain values, give data."
            raise StepError(f"The model failed in `{operator(node) or node.name}`: {first_line(error)}", fix) from error


class GraphSession:
    """By the model's own names for inputs and outputs. Tapped nodes are outputs too, under their names."""

    def __init__(
        self, graph: fx.Graph, inputs: Sequence[Port], outputs: Sequence[Port], tapped: Collection[str] = ()
    ) -> None:
        self.interpreter, self._inputs, self._outputs = Interpreter(graph), inputs, outputs
        self._tapped = {node for node in graph.nodes if node.name in tapped}

    def start(self, inputs: Mapping[str, np.ndarray]) -> Values:
        tensors = (torch.from_numpy(np.require(inputs[port.name], port.dtype, ("C", "W"))) for port in self._inputs)
        return dict(zip(self.interpreter.inputs, tensors, strict=True))

    def finish(self, values: Values) -> dict[str, np.ndarray]:
        results = self.interpreter.results(values)
        return {port.name: result.numpy() for port, result in zip(self._outputs, results, strict=True)}

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        values = self.interpreter.advance(self.start(inputs), self.interpreter.nodes, self._tapped)
        tapped = {node.name: self.interpreter.value(node, values).numpy() for node in self._tapped}
        return tapped or self.finish(values)
