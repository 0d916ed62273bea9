"""Which steps can follow which, and for which target."""

from collections.abc import Sequence
from typing import Any

from np_cli.config.steps.kind import Form, StepKind
from np_cli.errors import InputError
from np_cli.targets.table import DEFAULT_TARGET, find_target
from np_cli.targets.target import Target


def misplaced(
    kind: StepKind[Any, Any, Any], before: Sequence[StepKind[Any, Any, Any]], target: str
) -> InputError | None:
    if last := next((each for each in before if each.is_last), None):
        return InputError(f"No step can follow `{last.name}`.", f"Move `{kind.name}` before it, or remove it.")
    if (kind.is_last or kind.passes_on) and any(each.name == "advanced_quantize" for each in before):
        problem = f"`{kind.name}` chooses among floating-point formats, and `advanced_quantize` has made integers."
        return InputError(problem, "Give each its own experiment.")
    graph = next((each for each in before if each.takes is Form.GRAPH), None)
    if kind.takes is Form.CHECKPOINT and graph:
        problem = f"`{kind.name}` takes a checkpoint, and `{graph.name}` has made a graph of it."
        return InputError(problem, f"Move it before `{graph.name}`.")
    return _unsuited(kind, before, find_target(target))


def _unsuited(
    kind: StepKind[Any, Any, Any], before: Sequence[StepKind[Any, Any, Any]], target: Target
) -> InputError | None:
    if kind.takes is Form.GRAPH and target.graphs is None:
        problem = f"`{kind.name}` makes a graph, and {target.title} serves checkpoints."
        return InputError(problem, f"Remove the step, or set `target: {DEFAULT_TARGET}` in project.yaml.")
    if not (target.graphs and target.graphs.programs):
        return None
    if kind.name not in ("graph_optimize", "graph_quantize"):
        made = "an ONNX graph" if kind.takes is Form.GRAPH else "a language model's checkpoint"
        problem = f"`{kind.name}` acts on {made}, which cannot reach the target {target.name}."
        return InputError(problem, "Use graph_optimize and graph_quantize, or another `target` in project.yaml.")
    if kind.name == "graph_quantize" and kind in before:
        problem = f"For {target.name}, `graph_quantize` gives a finished file, which cannot be quantized again."
        return InputError(problem, "Keep one such step, and give modules other precisions under `mixed_precision`.")
    return None
