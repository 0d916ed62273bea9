"""Modules: the units that can have their own precision.

Ids and names are given once, before any rewrite, and travel in node metadata. A node made from several
modules answers to all their ids and names.
"""

import json
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

MEMBERS_KEY = "np.modules"


class Member(NamedTuple):
    id: int
    name: str


def label_modules(model: ir.Model) -> None:
    """Gives each module its id and name. A model that is already labelled is left as it is."""
    nodes = list(model.graph.all_nodes())
    if any(MEMBERS_KEY in node.metadata_props for node in nodes):
        return
    for index, node in enumerate(nodes):
        set_members(node, [Member(index, node.name or f"{node.op_type}_{index}")])


def members(node: ir.Node) -> tuple[Member, ...]:
    """The modules that a node answers to; none for plumbing such as a reshape."""
    return tuple(Member(*member) for member in json.loads(node.metadata_props.get(MEMBERS_KEY, "[]")))


def set_members(node: ir.Node, answers_to: Iterable[Member]) -> None:
    node.metadata_props[MEMBERS_KEY] = json.dumps(sorted(set(answers_to)))
