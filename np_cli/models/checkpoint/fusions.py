"""The sibling layers that a serving runtime fuses into one, and which must therefore share a format."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Fusion:
    name: str  # of the joined layer
    parts: tuple[str, ...]
    marker: str | None = None  # if given, it applies only beside a layer of this name


USUAL_FUSIONS = (
    Fusion("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    # Delta-rule attention (Kimi Linear, OLMo Hybrid) has its gates joined to q, k and v.
    Fusion("qkv_proj", ("q_proj", "k_proj", "v_proj", "b_proj", "g_proj", "f_a_proj", "g_a_proj"), marker="b_proj"),
    Fusion("gate_up_proj", ("gate_proj", "up_proj")),
    Fusion("w13", ("w1", "w3")),
    Fusion("c_fc", ("c_fc_0", "c_fc_1")),
    Fusion("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    Fusion("fused_wqa_wkv", ("wq_a", "wkv")),
    Fusion("fused_wkv_wgate", ("wkv", "wgate")),
    Fusion("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    Fusion("in_proj_ba", ("in_proj_b", "in_proj_a")),
)
"""The groups of mix.json are named after these, so a released name never changes."""


def fusions_among(siblings: Collection[str], fusions: Sequence[Fusion] = USUAL_FUSIONS) -> dict[str, tuple[str, ...]]:
    """The fusions among one module's layers, as short names: each fused layer's name, and its parts."""
    known = (each for each in fusions if each.marker is None or each.marker in siblings)
    present = {each.name: tuple(part for part in each.parts if part in siblings) for each in known}
    return {name: parts for name, parts in present.items() if len(parts) > 1}


def fused_layers(names: Collection[str], fusions: Sequence[Fusion] = USUAL_FUSIONS) -> list[tuple[str, ...]]:
    """The parts of each fused layer among a whole model's layers, by their full names."""
    siblings: dict[str, set[str]] = {}
    for name in names:
        parent, _, leaf = name.rpartition(".")
        siblings.setdefault(parent, set()).add(leaf)
    return [
        tuple(f"{parent}.{part}" for part in parts)
        for parent, leaves in siblings.items()
        for parts in fusions_among(leaves, fusions).values()
    ]
