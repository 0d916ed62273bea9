"""Finding the outputs whose rows are sorted by a score, as a detector's boxes are. Rounding reorders close scores."""

from pathlib import Path

import onnx_ir as ir

from np_cli.models.onnx.files import read_graph

_RANKING_OPERATORS = ("TopK", "NonMaxSuppression")


def ranked_outputs(*files: Path) -> set[str]:
    names = set()
    for graph in (read_graph(file).graph for file in files):
        ranked: set[ir.Value] = set()
        for node in graph:
            inside = ir.traversal.RecursiveGraphIterator  # exporters put suppression in an If or a Loop
            bodies = (each.as_graph() for each in node.attributes.values() if each.type is ir.AttributeType.GRAPH)
            nodes = [node, *(nested for body in bodies for nested in inside(body))]
            if any(each.op_type in _RANKING_OPERATORS or not ranked.isdisjoint(each.inputs) for each in nodes):
                ranked.update(node.outputs)
        names |= {str(value.name) for value in graph.outputs if value in ranked}
    return names
