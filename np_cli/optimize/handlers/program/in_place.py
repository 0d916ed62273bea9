"""Operators that write into their first argument."""

import torch
from torch import fx

from np_cli.models.program.running import operator
from np_cli.optimize.handlers.program.rules import Program, erase, require_same_layout, rule
from np_cli.optimize.rewrite.nodes import Refused, require

aten = torch.ops.aten

# These may return their input, although their schemas do not say so.
_QUIET_VIEWS = frozenset({
    "_unsafe_view", "alpha_dropout", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "cartesian_prod",
    "conj_physical", "dropout", "einsum", "feature_alpha_dropout", "feature_dropout", "meshgrid", "sum_to_size",
    "to_dense", "type_as", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes",
})  # fmt: skip
_FRESH = ("empty", "zeros", "ones", "full")


def _functional_rule(name: str, functional: str) -> None:
    """Registers a handler that turns an operator's in-place form into the operator itself."""

    def make_functional(program: Program, node: fx.Node) -> None:
        written, twin = node.args[0], getattr(getattr(aten, functional), node.target._overloadname)
        for alias in _aliases_before(node):
            require(alias.op == "call_function", "the caller can see the write")
            require(alias is written or all(user <= node for user in alias.users), "a view is read later")
        require_same_layout(node, twin, node.args, node.kwargs)
        written.replace_all_uses_with(node, lambda user: user > node)
        node.target = twin

    unless = "unless a view of the same storage is read later"
    make_functional.__doc__ = f"Turns `{functional}_` into `{functional}`, {unless}."
    rule(name, f"{functional}_")(make_functional)


_functional_rule("ReplaceInplaceAdd", "add")
_functional_rule("ReplaceInplaceMul", "mul")
_functional_rule("ReplaceInplaceRelu", "relu")
_functional_rule("ReplaceInplaceLeakyRelu", "leaky_relu")
_functional_rule("ReplaceInplaceSilu", "silu")
_functional_rule("ReplaceInplaceHardswish", "hardswish")
_functional_rule("ReplaceInplaceIndexPut", "index_put")


def _aliases_before(node: fx.Node) -> set[fx.Node]:
    """The earlier values that may share the storage that a node writes."""
    found: set[fx.Node] = set()
    pending = [node.args[0]]
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending += _viewed(value)
            pending += [user for user in value.users if user < node and value in _viewed(user)]
    return found


def _viewed(node: fx.Node) -> list[fx.Node]:
    """The inputs whose storage a node's result may share."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or operator(node) in _QUIET_VIEWS:
        return [source for source in node.all_input_nodes if not isinstance(source.meta.get("val"), torch.SymInt)]
    if any(result.alias_info for result in schema.returns):
        return [*node.all_input_nodes[:1], *filter(None, [node.kwargs.get("out")])]
    return []


@rule("FoldInplaceFillOnConstant", "fill_")
def fold_fill(program: Program, node: fx.Node) -> None:
    """Turns `fill_` on a freshly made tensor into a constant tensor."""
    fresh, number = node.args
    require(not isinstance(number, fx.Node), "the value is computed")
    require(all(user >= node for user in fresh.users), "the tensor is read or viewed before it is filled")
    maker, result = operator(fresh) or "", node.meta["val"]
    if maker.removesuffix("_like") in _FRESH and maker.endswith("_like"):
        target, source = aten.full_like.default, fresh.args[0]
    elif maker.removeprefix("new_") in _FRESH:
        target, source = aten.full.default, fresh.args[maker.startswith("new_")]
    else:
        raise Refused("the tensor is not fresh")
    args, kwargs = (source, number), {"dtype": result.dtype, "device": result.device}
    require_same_layout(node, target, args, kwargs)
    node.target, node.args, node.kwargs = target, args, kwargs
    fresh.replace_all_uses_with(node)
    erase(fresh)
