"""Computing only the token that is read: a classifier's last block needs the others for attention alone."""

import torch
from torch import fx

from np_cli.models.program.flat import is_tensor
from np_cli.models.program.running import operator

_TOKENS = 1  # the axis, of [batch, tokens, channels]
_TOKEN_BY_TOKEN = ("add", "div", "gelu", "linear", "mul", "relu", "sigmoid", "silu", "sub", "tanh")


def keep_read_tokens(graph: fx.Graph) -> None:
    for pick in graph.find_nodes(op="call_function", target=torch.ops.aten.select.int):
        source, axis, index = pick.args
        if axis == _TOKENS and isinstance(index, int) and _has_tokens(source) and (region := _read_only_by(pick)):
            _narrow(graph, region, index)
            pick.update_arg(2, 0)


def _read_only_by(pick: fx.Node) -> list[fx.Node]:
    """The nodes that treat tokens apart, and whose results go nowhere else."""
    region, node = {pick: None}, pick.prev
    while node.op != "root":
        is_norm = operator(node) in ("layer_norm", "rms_norm") and len(node.args[1]) == 1
        if (is_norm or operator(node) in _TOKEN_BY_TOKEN) and _has_tokens(node) and node.users.keys() <= region.keys():
            region[node] = None
        node = node.prev
    return list(region)[:0:-1]


def _narrow(graph: fx.Graph, region: list[fx.Node], index: int) -> None:
    cuts: dict[fx.Node, fx.Node] = {}
    for node in region:
        operands = node.all_input_nodes[:1] if operator(node) in ("linear", "layer_norm") else node.all_input_nodes
        for source in operands:
            if source in region or not _has_tokens(source, least_rank=2):
                continue
            if source not in cuts:
                with graph.inserting_before(node):
                    bounds = (source, -2, index, None if index == -1 else index + 1)
                    cuts[source] = graph.call_function(torch.ops.aten.slice.Tensor, bounds)
                cuts[source].meta["val"] = source.meta["val"]  # only its rank and type are read
            node.replace_input_with(source, cuts[source])


def _has_tokens(node: fx.Node, least_rank: int = 3) -> bool:
    return is_tensor(node) and least_rank <= node.meta["val"].ndim <= 3 and str(node.meta["val"].shape[-2]) != "1"
