"""How graph_quantize reports the layers that advanced_quantize had put in integers, which it passes over."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from np_cli.models.onnx.layers import ALREADY_QUANTIZED
from np_cli.models.onnx.modules import Member
from np_cli.quantize.graph.listing import ModuleRow
from np_cli.targets.onnxruntime.decoder.integers import QuantizedModule

Kept = Mapping[Member, QuantizedModule]


def rows_with(kept: Kept, rows: Iterable[ModuleRow]) -> list[ModuleRow]:
    return [
        replace(row, operator=found.operator, shape=found.shape, precision=found.scheme, chosen_by=ALREADY_QUANTIZED)
        if (found := kept.get(Member(row.id, row.name)))
        else row
        for row in rows
    ]


def powerless_rules(kept: Kept, rules: Mapping[str, Sequence[str]]) -> list[str]:
    """A warning for each rule that matched some of them."""
    names = {member.name for member in kept}
    return [
        f"`{rule}` cannot change {count} of its modules, which were quantized already."
        for rule, matched in rules.items()
        if (count := len(names.intersection(matched)))
    ]
