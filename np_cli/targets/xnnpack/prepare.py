"""Rewrites that keep the float result, and bring each layer into the form that XNNPACK's integer kernels take."""

import operator as builtin

import torch
from torch import fx

from np_cli.models.program.flat import add_constant, argument, constant, copy_graph, is_tensor, set_weights
from np_cli.models.program.modules import kind, label_modules, members, set_members
from np_cli.models.program.running import operator
from np_cli.quantize.graph.settings import Techniques
from np_cli.targets.xnnpack.tokens import keep_read_tokens

aten = torch.ops.aten
_MOST_GROWTH = 1024  # elements by which a folded constant may exceed what it came from


def prepare(source: fx.Graph, techniques: Techniques) -> fx.Graph:
    graph = copy_graph(source)[0]
    label_modules(graph)
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            for rewrite in (_skip_copy, _fold_constant, _as_linear, _fold_batch_norm):
                if node.op == "call_function" and node.users and (replacement := rewrite(graph, node)):
                    node.replace_all_uses_with(replacement)
    drop_unread(graph)
    if techniques.read_tokens_only:
        keep_read_tokens(graph)
    return graph


def drop_unread(graph: fx.Graph) -> None:
    """Assertions go too: the program is functional, so nothing else acts without being read."""
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)


def _skip_copy(graph: fx.Graph, node: fx.Node) -> fx.Node | None:
    """Unless it changes strides, on which a later view relies."""
    if operator(node) not in ("alias", "clone", "detach", "_to_copy") or graph.output_node() in node.users:
        return None
    before, after = node.args[0].meta["val"], node.meta["val"]
    return node.args[0] if (before.dtype, str(before.stride())) == (after.dtype, str(after.stride())) else None


def _fold_constant(graph: fx.Graph, node: fx.Node) -> fx.Node | None:
    """A lookup stays, since its table may be another layer's weight too."""
    sources = [constant(each) for each in node.all_input_nodes]
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if any(each is None for each in sources) or is_random or graph.output_node() in node.users:
        return None
    if node.target is not builtin.getitem and (not hasattr(node.target, "_schema") or members(node)):
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), constant)
    value = node.target(*args, **kwargs)
    if isinstance(value, tuple | list):
        return add_constant(graph, value) if all(user.target is builtin.getitem for user in node.users) else None
    if not isinstance(value, torch.Tensor):
        return None
    held = sum(
        each.numel() for source in sources for each in (source if isinstance(source, tuple | list) else [source])
    )
    if value.numel() > held + _MOST_GROWTH:
        return None
    return add_constant(graph, value.clone(memory_format=torch.contiguous_format))


def _as_linear(graph: fx.Graph, node: fx.Node) -> fx.Node | None:
    if operator(node) in ("matmul", "mm"):
        bias, (source, weight) = None, node.args
    elif operator(node) == "addmm" and argument(node, "alpha") == argument(node, "beta") == 1:
        bias, source, weight = node.args
    else:
        return None
    if constant(weight) is None or constant(weight).ndim != 2:
        return None
    if bias is not None and (constant(bias) is None or constant(bias).shape != constant(weight).shape[1:]):
        return None
    linear = graph.call_function(
        aten.linear.default, (source, add_constant(graph, constant(weight).T.contiguous()), bias)
    )
    linear.meta = dict(node.meta)
    return linear


def _fold_batch_norm(graph: fx.Graph, node: fx.Node) -> fx.Node | None:
    norm = node.args[0] if node.target is builtin.getitem and node.args[1] == 0 else None
    if norm is None or kind(norm) != "batch_norm":
        return None
    layer = norm.args[0]
    is_transposed = operator(layer) == "conv_transpose2d" and argument(layer, "groups") == 1
    is_flat = operator(layer) == "linear" and layer.meta["val"].ndim == 2
    if not (operator(layer) in ("conv1d", "conv2d") or is_flat or is_transposed) or len(layer.users) > 1:
        return None
    operands = (layer.args[1], argument(layer, "bias"), *norm.args[1:5])
    if any(is_tensor(each) and constant(each) is None for each in operands):
        return None
    weight, bias, gain, shift, mean, variance = map(constant, operands)
    factors = torch.rsqrt(variance + argument(norm, "eps")) * (1 if gain is None else gain)
    bias = ((0 if bias is None else bias) - mean) * factors + (0 if shift is None else shift)
    weight = weight * factors.reshape(-1, *[1] * (weight.ndim - 1 - is_transposed))
    with graph.inserting_before(layer):
        set_weights(layer, add_constant(graph, weight), add_constant(graph, bias))
    set_members(layer, (*members(layer), *members(norm)))
    return layer
