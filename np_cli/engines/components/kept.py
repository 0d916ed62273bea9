"""The layers that advanced_quantize had put in integers. graph_quantize passes over them, and they are not float."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from np_cli.engines.decoder.integers import QuantizedModule, quantized_modules
from np_cli.engines.graph.files import load_graph
from np_cli.engines.graph.modules import Member
from np_cli.engines.graph.quantize.kernels import Kernel
from np_cli.engines.graph.quantize.layers import ALREADY_QUANTIZED
from np_cli.engines.graph.quantize.listing import ModuleRow
from np_cli.engines.graph.quantize.pipeline import QuantizeResult

Kept = Mapping[Member, QuantizedModule]


def kept_modules(graph: Path) -> Kept:
    return quantized_modules(load_graph(graph))


def rows_with(kept: Kept, rows: Iterable[ModuleRow]) -> list[ModuleRow]:
    return [
        replace(row, operator=found.operator, shape=found.shape, precision=found.scheme, chosen_by=ALREADY_QUANTIZED)
        if (found := kept.get(Member(row.id, row.name)))
        else row
        for row in rows
    ]


def result_with(kept: Kept, result: QuantizeResult) -> QuantizeResult:
    summary, names = result.summary, {member.name for member in kept}
    counts = Counter(summary.modules) - Counter({Kernel.FLOAT.value: len(kept)})
    counts += Counter(f"kept as {module.scheme}" for module in kept.values())
    groups = (
        replace(each, modules=[name for name in each.modules if name not in names]) for each in summary.left_in_float
    )
    summary = replace(
        summary,
        modules=dict(counts),
        left_in_float=[group for group in groups if group.modules],
        layers=rows_with(kept, summary.layers),
    )
    unchanged = (
        f"`{rule}` cannot change {count} of its modules, which were quantized already."
        for rule, matched in summary.rules.items()
        if (count := len(names.intersection(matched)))
    )
    return QuantizeResult(summary, [*result.warnings, *unchanged])
