"""Finding the outputs whose rows are sorted by a score, as a detector's boxes are. Rounding reorders close scores."""

from pathlib import Path

import onnx_ir as ir

from np_cli.models.onnx.blocks import with_bodies
from np_cli.models.onnx.files import read_graph

ORDERS_NO_OUTPUT = "np.orders_no_output"  # on a TopK that only chooses which tokens to merge
_RANKING_OPERATORS = ("TopK", "NonMaxSuppression")


def ranked_outputs(*files: Path) -> set[str]:
    names = set()
    for graph in (read_graph(file).graph for file in files):
        ranked: set[ir.Value] = set()
        for node in graph:
            nodes = list(with_bodies(node))  # exporters put suppression in an If or a Loop
            ranks = any(
                each.op_type in _RANKING_OPERATORS and ORDERS_NO_OUTPUT not in each.metadata_props for each in nodes
            )
            if ranks or any(not ranked.isdisjoint(each.inputs) for each in nodes):
                ranked.update(node.outputs)
        names |= {str(value.name) for value in graph.outputs if value in ranked}
    return names
