"""ExecuTorch's part: giving XNNPACK the operators that it has, and writing the file."""

import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.utils.configs import get_transform_passes, get_xnnpack_edge_compile_config
from executorch.exir import to_edge_transform_and_lower
from torch import fx
from torch.export import ExportedProgram

from np_cli.data.card import Port
from np_cli.errors import StepError, first_line
from np_cli.models.program.modules import scope
from np_cli.summaries.graph_quantize import Delegation, NotDelegated
from np_cli.targets.xnnpack.capture import PIN_OR_USE_ONNX
from np_cli.targets.xnnpack.session import SIGNATURE, signature_text

_MATMULS = ("linear", "addmm", "mm", "convolution")
_RANKING_OPERATORS = ("topk", "sort", "argsort", "nms")


@dataclass(frozen=True)
class Serialized:
    content: bytes
    delegation: Delegation
    not_delegated: list[NotDelegated]


def serialize(program: ExportedProgram, inputs: Sequence[Port], outputs: Sequence[Port]) -> Serialized:
    logging.disable(logging.WARNING)  # advice to its own developers
    try:
        with warnings.catch_warnings(action="ignore"):
            edge = to_edge_transform_and_lower(
                program,
                transform_passes=get_transform_passes(),
                partitioner=[XnnpackPartitioner()],
                constant_methods={SIGNATURE: signature_text(inputs, outputs, _ranked(program.graph, outputs))},
                compile_config=get_xnnpack_edge_compile_config(),
            )
            delegation, not_delegated = _delegation(edge.exported_program().graph_module)
            return Serialized(edge.to_executorch().buffer, delegation, not_delegated)
    except Exception as error:  # its passes share no narrower base
        cause = first_line(error.__cause__ or error)
        raise StepError(f"ExecuTorch could not lower the model: {cause}", PIN_OR_USE_ONNX) from error
    finally:
        logging.disable(logging.NOTSET)


def _ranked(graph: fx.Graph, outputs: Sequence[Port]) -> list[str]:
    """The names of the outputs whose rows are sorted by a score, which the .pte itself cannot show."""
    ranked: set[fx.Node] = set()
    for node in graph.nodes:
        if _name(node) in _RANKING_OPERATORS or not ranked.isdisjoint(node.all_input_nodes):
            ranked.add(node)
    return [port.name for port, node in zip(outputs, graph.output_node().args[0], strict=True) if node in ranked]


def _delegation(module: fx.GraphModule) -> tuple[Delegation, list[NotDelegated]]:
    parts = [each.original_module for each in module.modules() if hasattr(each, "original_module")]
    delegated = [node for part in parts for node in _operators(part.graph) if not _converts(node)]
    matmuls = [node for node in delegated if _name(node) in _MATMULS]
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    others = [node for graph in graphs for node in _operators(graph)]
    callers: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for node in others:
        callers[_name(node)][scope(node)] = None
    integer_products = sum(any(map(_expands_weight, node.all_input_nodes)) for node in matmuls)
    counts = Counter(map(_name, others)).most_common()
    not_delegated = [NotDelegated(name, count, list(filter(None, callers[name]))) for name, count in counts]
    return Delegation(len(parts), len(delegated), integer_products), not_delegated


def _operators(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that compute tensors: not the arithmetic on sizes, nor the calls to XNNPACK."""
    return [
        node
        for node in graph.nodes
        if hasattr(node.target, "_schema") and isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
    ]


def _name(node: fx.Node) -> str:
    return node.target._schema.name.partition("::")[2] if hasattr(node.target, "_schema") else ""


def _converts(node: fx.Node) -> bool:
    return _name(node).startswith(("quantize_", "dequantize_", "choose_qparams"))


def _expands_weight(node: fx.Node) -> bool:
    return _converts(node) and node.all_input_nodes[0].op == "placeholder" and len(node.all_input_nodes) > 1
