"""Giving a program's modules their ids and names. The names are those that the same modules have in ONNX."""

from collections.abc import Iterable

from torch import fx

from np_cli.models.layers import Member, name_modules
from np_cli.models.onnx.modules import MEMBERS_KEY
from np_cli.models.program.flat import is_tensor
from np_cli.models.program.running import operator

_PLUMBING = frozenset({
    "_to_copy", "_unsafe_view", "alias", "clone", "constant_pad_nd", "detach", "expand", "full_like", "gather", "index",
    "masked_fill", "ones_like", "pad", "permute", "repeat", "select", "slice", "squeeze", "t", "transpose", "unsqueeze",
    "view", "where", "zeros_like",
})  # fmt: skip
_LAYERS = ("addmm", "conv", "embedding", "linear", "matmul")
_SHORTER = {"_native_batch_norm_legit_no_training": "batch_norm", "cat": "concat"}


def label_modules(graph: fx.Graph) -> None:
    varying = set(graph.find_nodes(op="placeholder"))
    heads = {}
    for node in graph.nodes:
        if varying.intersection(node.all_input_nodes) or operator(node) == "embedding":
            varying.add(node)
            if _computes(node):
                heads[node] = scope(node), kind(node)
    layer_kinds = {each for _, each in heads.values() if each.startswith(_LAYERS)}
    for index, (node, name) in enumerate(name_modules(heads, layer_kinds).items()):
        set_members(node, [Member(index, name)])


def members(node: fx.Node) -> tuple[Member, ...]:
    return node.meta.get(MEMBERS_KEY, ())


def set_members(node: fx.Node, answers_to: Iterable[Member]) -> None:
    node.meta[MEMBERS_KEY] = tuple(sorted(set(answers_to)))


def scope(node: fx.Node) -> str:
    """The dotted path of the PyTorch module that ran a node."""
    return next((path for path, _ in reversed(node.meta.get("nn_module_stack", {}).values())), "")


def kind(node: fx.Node) -> str:
    name = operator(node) or ""
    return _SHORTER.get(name, name)


def _computes(node: fx.Node) -> bool:
    if operator(node) in (None, *_PLUMBING) or kind(node).startswith(("split", "unbind")):
        return False
    return node.meta["val"].is_floating_point() if is_tensor(node) else isinstance(node.meta.get("val"), tuple | list)
