"""A component's result, corrected for the layers that advanced_quantize had put in integers: they are not float."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from np_cli.models.onnx.files import load_graph
from np_cli.quantize.graph.kernels import Kernel
from np_cli.quantize.graph.pipeline import QuantizeResult
from np_cli.targets.onnxruntime.decoder.integers import quantized_modules
from np_cli.targets.onnxruntime.decoder.kept import Kept, powerless_rules, rows_with


def kept_modules(graph: Path) -> Kept:
    return quantized_modules(load_graph(graph))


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
    return QuantizeResult(summary, [*result.warnings, *powerless_rules(kept, summary.rules)])
