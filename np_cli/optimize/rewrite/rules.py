"""What a rule is, and the table of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import onnx_ir as ir

from np_cli.optimize.rewrite import PREFIX
from np_cli.optimize.rewrite.editor import Editor

# What stands for the root's outputs, or for any values. Empty when a rule only relabels, or removes its root.
Replacement = ir.Value | Sequence[ir.Value] | Mapping[ir.Value, ir.Value]
Rewrite = Callable[[Editor, ir.Node], Replacement]


class Phase(Enum):
    NORMALIZE = "Normal forms"
    FOLD = "Folding and removal"
    FUSE = "Fusion"
    FUSE_LAST = "Fusion, once nothing else applies"
    COMBINE = "Combination"


@dataclass(frozen=True)
class RewriteRule:
    name: str
    phase: Phase
    roots: tuple[str, ...]  # the operators that it is tried on; none means all
    rewrite: Rewrite
    enters_quantized: bool  # whether it is also tried on the nodes of a Q/DQ unit


RULES: dict[str, RewriteRule] = {}


def rule(name: str, phase: Phase, *roots: str, enters_quantized: bool = False) -> Callable[[Rewrite], Rewrite]:
    """Registers a function as a handler. Its docstring, of one line, is the handler's documentation."""

    def register(rewrite: Rewrite) -> Rewrite:
        RULES[PREFIX + name] = RewriteRule(PREFIX + name, phase, roots, rewrite, enters_quantized)
        return rewrite

    return register
