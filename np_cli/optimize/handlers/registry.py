"""Every handler that acts on an ONNX graph, in the order in which they are tried."""

from collections.abc import Collection

from np_cli.optimize.handlers import (
    arithmetic,
    attention,
    batch_norm,
    combine,
    consecutive,
    constants,
    convolution,
    gather,
    gelu,
    layer_math,
    layout,
    linear,
    matmul,
    no_ops,
    reductions,
    redundancy,
)
from np_cli.optimize.rewrite.rules import RULES, RewriteRule

# Where two rules match one node, the family listed first wins, so the narrower rule comes before the general one.
_FAMILIES = [
    family.__name__
    for family in (
        no_ops, constants, redundancy, arithmetic, attention, matmul, linear, gather, reductions, convolution,
        batch_norm, gelu, consecutive, layout, layer_math, combine,
    )
]  # fmt: skip
GRAPH_RULES = tuple(sorted(RULES.values(), key=lambda rule: _FAMILIES.index(rule.rewrite.__module__)))


def graph_rules(names: Collection[str]) -> list[RewriteRule]:
    return [rule for rule in GRAPH_RULES if rule.name in names]
