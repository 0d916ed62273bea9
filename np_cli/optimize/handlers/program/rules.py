"""What a program rule is, and what the rules share."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportGraphSignature

from np_cli.optimize.rewrite import PREFIX
from np_cli.optimize.rewrite.nodes import require


@dataclass(frozen=True)
class Program:
    """The parts of an exported program that rules may change."""

    module: fx.GraphModule
    signature: ExportGraphSignature
    state: dict[str, torch.Tensor]  # parameters and buffers
    constants: dict[str, Any]

    def stored_name(self, node: Any) -> str | None:
        """The parameter, buffer or constant that a node stands for."""
        if not isinstance(node, fx.Node) or node.op != "placeholder" or node.graph is not self.module.graph:
            return None
        return next(spec.target for spec in self.signature.input_specs if spec.arg.name == node.name)


Rewrite = Callable[[Program, fx.Node], None]  # it edits the graph in place, or raises Refused before it has


@dataclass(frozen=True)
class ProgramRule:
    name: str
    roots: tuple[str, ...]
    rewrite: Rewrite


RULES: dict[str, ProgramRule] = {}


def rule(name: str, *roots: str) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        RULES[PREFIX + name] = ProgramRule(PREFIX + name, roots, rewrite)
        return rewrite

    return register


def erase(node: fx.Node) -> None:
    """Removes a node, and whatever was computed only for it."""
    pending = [node]
    while pending:
        gone = pending.pop()
        sources = gone.all_input_nodes
        gone.graph.erase_node(gone)
        pending += [source for source in sources if not source.users and not source.is_impure()]


def require_same_layout(node: fx.Node, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Another call may stand for a node only if its result has the same type and strides, which later views rely on."""
    before = node.meta["val"]
    args, kwargs = fx.map_arg((args, kwargs), lambda source: source.meta["val"])
    shapes = before.fake_mode.shape_env
    with before.fake_mode, shapes.suppress_guards() if shapes else nullcontext():
        after = target(*args, **kwargs)
    require(_layout(after) == _layout(before), "the result's type or strides would change")


def _layout(tensor: torch.Tensor) -> tuple[torch.dtype, list[tuple[str, str]]]:
    axes = [(str(size), str(stride)) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.dtype, [axis for axis in axes if axis[0] != "1"]
