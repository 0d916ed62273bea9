"""graph_optimize on an ONNX file: apply the chosen handlers, and check that the outputs are the same."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx_ir as ir

from np_cli.data.samples import Samples
from np_cli.errors import InputError, SettingError, StepError, did_you_mean
from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.models.onnx.modules import label_modules
from np_cli.models.onnx.opset import FIRST_IR_WITH_CONSTANTS, allow_constants, raise_opset
from np_cli.models.onnx.sharing import has_bodies, store_once
from np_cli.optimize.handlers.catalog import HANDLER_NAMES, PROGRAM_HANDLERS
from np_cli.optimize.handlers.gelu import GELU_OPSET
from np_cli.optimize.handlers.program.report import ProgramReport
from np_cli.optimize.handlers.registry import graph_rules
from np_cli.optimize.rewrite.driver import Driver, RuleError
from np_cli.optimize.rewrite.output_check import GraphOutputCheck, OutputChecker, RewriteCheck
from np_cli.optimize.rewrite.rules import Phase, RewriteRule
from np_cli.progress import Progress, silent
from np_cli.summaries.graph_optimize import OptimizeSummary

OLDEST_OPSET = 11

_Outcome = tuple[tuple[str, ...], int, tuple[str, ...], RewriteCheck]  # history, nodes left, warnings, and the check


@dataclass(frozen=True)
class OptimizeResult:
    summary: OptimizeSummary
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Rewritten:
    model: ir.Model
    history: tuple[str, ...]  # the handler of each rewrite, in order
    warnings: tuple[str, ...]


def optimize_graph(
    source: Path,
    destination: Path,
    handlers: Collection[str],
    samples: Samples | None = None,
    device: str = "cpu",
    progress: Progress = silent,
    program: ProgramReport | None = None,
    check: OutputChecker | None = None,
) -> OptimizeResult:
    """Writes the rewritten model. A handler that changes the outputs is left out, and named in the result.

    `program` says what the PyTorch handlers did when `source` was exported; without it, they do not apply.
    `check` is for a model that random inputs and an SNR cannot judge.
    """
    for name in sorted(set(handlers) - set(HANDLER_NAMES)):
        fix = f"{did_you_mean(name, HANDLER_NAMES)}`np experiments detail` lists them."
        raise SettingError(f"There is no handler '{name}'.", fix, key=("pattern_handlers",))
    if destination.resolve() == source.resolve():
        raise InputError("The optimized model would replace its source.", "Choose another path.", str(destination))
    progress("Running the source model", 0, 0)
    nodes_before, check, warnings = _prepare_check(source, samples, device, check)

    rejected = list(program.rejected_handlers) if program else []
    warnings += program.warnings if program else []
    while True:
        attempt = partial(_attempt, source, destination, set(handlers) - set(rejected), check, progress)
        try:
            history, nodes_after, notes, checked = attempt(None)
            if checked.problem is None:
                break
            raise RuleError(_find_faulty_handler(attempt, history, source, destination), checked.problem)
        except RuleError as error:
            rejected.append(error.handler)
            warnings.append(error.warning)

    summary = OptimizeSummary(
        nodes_before=nodes_before,
        nodes_after=nodes_after,
        fired=dict(sorted((Counter(history) + Counter(program.fired if program else {})).items())),
        rejected_handlers=rejected,
        not_applicable=[name for name in PROGRAM_HANDLERS if name in handlers and not program],
        program_nodes=[program.nodes_before, program.nodes_after] if program else None,
        proof=str(check.basis),
        proof_snr_db=checked.snr,
        proof_input_shapes=check.input_shapes,
    )
    return OptimizeResult(summary, (*warnings, *notes))


def rewrite_graph(model: ir.Model, handlers: Collection[str], limit: int | None = None) -> Rewritten:
    """The rewriting alone, with no output check, stopping after `limit` rewrites. Use the result's model afterwards."""
    rules, warnings = graph_rules(handlers), []
    label_modules(model)
    allow_constants(model)
    if (opset := model.opset_imports.get("", OLDEST_OPSET)) < OLDEST_OPSET:
        if (raised := _try_raising(model, OLDEST_OPSET)) is None:
            problem = f"Nothing was rewritten: opset {opset} is older than {OLDEST_OPSET}, and ONNX cannot convert it."
            return Rewritten(model, (), (problem,))
        model = raised
        warnings.append(f"The opset was raised from {opset} to {OLDEST_OPSET}, the oldest that np rewrites.")

    # In an old opset, GELU is looked for before any other fusion can fold a part of it into the next layer.
    early = [rule for rule in rules if rule.phase in (Phase.NORMALIZE, Phase.FOLD) or "Compose" in rule.name]
    history: list[str] = []

    def simplified(rules: Sequence[RewriteRule]) -> Driver:
        driver = Driver(model, rules, None if limit is None else limit - len(history))
        driver.simplify()
        return driver

    if opset < GELU_OPSET and any(node.op_type in ("Erf", "Tanh") for node in model.graph.all_nodes()):
        driver = simplified(early)
        history += driver.history
        present, wanted = driver.editor.opset, driver.editor.wanted_opset
        if wanted > present and not driver.exhausted:
            if (raised := _try_raising(model, wanted)) is None:
                warnings.append(
                    f"GELU stays written out: Gelu needs opset {wanted}, and the model cannot be converted."
                )
            else:
                keep = "To keep it, leave out the Compose handlers."
                warnings.append(f"The opset was raised from {present} to {wanted} for Gelu. {keep}")
                model = raised
                history += simplified(early).history
    driver = simplified(rules)
    driver.finish()
    history += driver.history
    if history and has_bodies(model):
        store_once(model)  # each branch that shared a weight has folded into a copy of its own
    return Rewritten(model, tuple(history), tuple(warnings))


def _try_raising(model: ir.Model, opset: int) -> ir.Model | None:
    # ONNX's converter drops the batch axis that Scan had in opset 8, which changes the model's inputs.
    if model.opset_imports[""] < 9 and any(node.op_type == "Scan" for node in model.graph.all_nodes()):
        return None
    try:
        return raise_opset(model.clone(), opset)
    except InputError:
        return None


def count_nodes(model: ir.Model) -> int:
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    return sum(len(list(graph.all_nodes())) for graph in graphs)


def _prepare_check(
    source: Path, samples: Samples | None, device: str, check: OutputChecker | None
) -> tuple[int, OutputChecker, list[str]]:
    model = load_graph(source)
    if check is not None:
        return count_nodes(model), check, []
    own = GraphOutputCheck(source, model, samples, device)
    warnings = list(own.warnings)
    defaults = sum(value.is_initializer() for value in model.graph.inputs)
    if defaults and model.ir_version >= FIRST_IR_WITH_CONSTANTS:
        warnings.append(
            f"{defaults} initializers are also inputs, which a caller may replace, so nothing was folded into them."
        )
    return count_nodes(model), own, warnings


def _attempt(
    source: Path,
    destination: Path,
    handlers: Collection[str],
    check: OutputChecker,
    progress: Progress,
    limit: int | None,
) -> _Outcome:
    progress("Rewriting" if limit is None else "Finding the handler that changed the outputs", 0, 0)
    rewritten = rewrite_graph(load_graph(source), handlers, limit)
    save_graph(rewritten.model, destination)
    history, nodes, warnings = rewritten.history, count_nodes(rewritten.model), rewritten.warnings
    del rewritten  # the runtime is about to need the memory
    progress("Comparing outputs", 0, 0)
    return history, nodes, warnings, check.judge(destination)


def _find_faulty_handler(
    attempt: Callable[[int], _Outcome], history: tuple[str, ...], source: Path, destination: Path
) -> str:
    """Bisects over the rewrites themselves, so that a handler that only led up to the fault is not blamed."""

    def problem_after(count: int) -> str | None:
        return attempt(count)[-1].problem

    first_bad = bisect_left(range(len(history)), True, key=lambda count: problem_after(count) is not None)
    if first_bad == 0:
        problem = problem_after(0)
        destination.unlink()
        raise StepError(f"The model changes even with no handler applied: {problem}", where=str(source))
    return history[first_bad - 1]
