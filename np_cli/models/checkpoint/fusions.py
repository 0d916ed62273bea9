"""The sibling layers that vLLM joins into one (its `packed_modules_mapping`), and reads in the first one's format."""

from collections.abc import Collection

_FUSED_BY_VLLM = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "c_fc": ("c_fc_0", "c_fc_1"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_wqa_wkv": ("wq_a", "wkv"),
    "fused_wkv_wgate": ("wkv", "wgate"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
# Delta-rule attention (Kimi Linear, OLMo Hybrid), which is known by its `b_proj`, has its gates joined to q, k and v.
_DELTA_RULE = {"qkv_proj": (*_FUSED_BY_VLLM["qkv_proj"], "b_proj", "g_proj", "f_a_proj", "g_a_proj")}


def fusions_among(siblings: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Given the last parts of the names of one module's layers, those that vLLM joins, by the joined layer's name."""
    known = _FUSED_BY_VLLM | (_DELTA_RULE if "b_proj" in siblings else {})
    present = {name: tuple(part for part in parts if part in siblings) for name, parts in known.items()}
    return {name: parts for name, parts in present.items() if len(parts) > 1}


def fused_layers(names: Collection[str]) -> list[tuple[str, ...]]:
    """The same for a whole model's layers, by their full names."""
    siblings: dict[str, set[str]] = {}
    for name in names:
        parent, _, leaf = name.rpartition(".")
        siblings.setdefault(parent, set()).add(leaf)
    return [
        tuple(f"{parent}.{part}" for part in parts)
        for parent, leaves in siblings.items()
        for parts in fusions_among(leaves).values()
    ]
