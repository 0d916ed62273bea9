"""graph_optimize's first phase: the handlers that act on a torch.export program, each rewrite proved by running it."""

import copy
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree

from np_cli.engines.graph.export import DynamicAxes, convert
from np_cli.engines.graph.files import save_graph
from np_cli.engines.graph.handlers.program.registry import PROGRAM_RULES
from np_cli.engines.graph.handlers.program.report import ProgramReport, write_program_report
from np_cli.engines.graph.handlers.program.rules import Program, ProgramRule, operator
from np_cli.engines.graph.rewrite.driver import RuleError
from np_cli.engines.graph.rewrite.nodes import Refused
from np_cli.errors import StepError, first_line

_ASSERTIONS = "PatternHandlerRemoveGraphAssertsPass"


def save_as_onnx(
    program: ExportedProgram, handlers: Collection[str], output_names: Sequence[str], axes: DynamicAxes, path: Path
) -> None:
    """Applies the handlers and converts. What they did is left beside the file, for graph_optimize to report."""
    model, report = optimize_and_convert(program, handlers, output_names, axes)
    save_graph(model, path)
    write_program_report(report, path.parent)


def optimize_and_convert(
    program: ExportedProgram, handlers: Collection[str], output_names: Sequence[str], dynamic_axes: DynamicAxes
) -> tuple[ir.Model, ProgramReport]:
    rewritten, report = optimize_program(program, handlers)
    if _ASSERTIONS in report.fired:
        with suppress(StepError):
            return convert(rewritten, output_names, dynamic_axes), report
        rewritten, report = optimize_program(program, set(handlers) - {_ASSERTIONS})
        note = "The program's assertions were kept, because PyTorch cannot convert it without them."
        report = replace(report, warnings=[*report.warnings, note])
    return convert(rewritten, output_names, dynamic_axes), report


def optimize_program(program: ExportedProgram, handlers: Collection[str]) -> tuple[ExportedProgram, ProgramReport]:
    """A rewritten copy that shares the weights. A handler that changes the outputs is left out, and reported."""
    rejected: list[str] = []
    warnings: list[str] = []
    while True:
        chosen = set(handlers) - set(rejected)
        try:
            rewritten, history = rewrite_program(program, chosen)
            _prove(program, rewritten, chosen, history)
        except RuleError as error:
            rejected.append(error.handler)
            warnings.append(error.warning)
            continue
        fired = dict(sorted(Counter(history).items()))
        return rewritten, ProgramReport(_count(program), _count(rewritten), fired, rejected, warnings)


def rewrite_program(
    source: ExportedProgram, handlers: Collection[str], limit: int | None = None
) -> tuple[ExportedProgram, list[str]]:
    """The rewriting alone, and the handler of each rewrite. It stops after `limit` of them."""
    module = copy.deepcopy(source.graph_module)
    for original, twin in zip(source.graph.nodes, module.graph.nodes, strict=True):
        twin.name = original.name  # copying renames one that shadows a builtin, such as `input`
    program = Program(module, copy.deepcopy(source.graph_signature), dict(source.state_dict), dict(source.constants))
    rules, history = [rule for rule in PROGRAM_RULES if rule.name in handlers], list[str]()
    while True:
        before = len(history)
        for node in _nodes(module):
            if len(history) != limit and (name := _try_rules(program, node, rules)):
                history.append(name)
        if len(history) == before:
            return (_assembled(source, program) if history else source), history


def run_program(program: ExportedProgram) -> list[Any]:
    """The outputs on the program's example inputs, leaving its buffers and the random state as they are."""
    examples, stored = iter(example_inputs(program)), {**program.state_dict, **program.constants}
    arguments = []
    for spec in program.graph_signature.input_specs:
        value = next(examples) if spec.kind is InputKind.USER_INPUT else stored[spec.target]
        may_change = isinstance(value, torch.Tensor) and spec.kind is not InputKind.PARAMETER
        arguments.append(value.clone() if may_change else value)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        outputs = fx.Interpreter(program.graph_module).run(*arguments, enable_io_processing=False)
    specs = program.graph_signature.output_specs
    return [value for value, spec in zip(outputs, specs, strict=True) if spec.kind is OutputKind.USER_OUTPUT]


def example_inputs(program: ExportedProgram) -> list[Any]:
    """One for each of the user's inputs. A program saved without any gets ones, at its traced sizes."""
    if program.example_inputs:
        return _pytree.tree_leaves(program.example_inputs)
    placeholders = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    traced = [node.meta["val"] for node, spec in placeholders if spec.kind is InputKind.USER_INPUT]

    def concrete(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.ones(list(map(concrete, value.shape)), dtype=value.dtype)
        return value.node.hint if isinstance(value, torch.SymInt) else value

    return list(map(concrete, traced))


def _nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """All nodes but those under autocast, where an operator and its twin may compute in different types."""
    for node in module.graph.nodes:
        if node.op == "get_attr" and isinstance(inner := getattr(module, node.target), fx.GraphModule):
            if not any(operator(user) == "wrap_with_autocast" and user.args[2] for user in node.users):
                yield from _nodes(inner)
        else:
            yield node


def _try_rules(program: Program, node: fx.Node, rules: Sequence[ProgramRule]) -> str | None:
    name = operator(node)
    for rule in rules:
        if name in rule.roots:
            try:
                rule.rewrite(program, node)
            except Refused:
                continue
            except Exception as error:
                raise RuleError(rule.name, f"it failed on node {node.name}: {error!r}") from error
            return rule.name
    return None


def _assembled(source: ExportedProgram, program: Program) -> ExportedProgram:
    graph = program.module.graph
    for spec, value in zip(program.signature.output_specs, graph.output_node().args[0], strict=True):
        if isinstance(value, fx.Node):
            spec.arg = replace(spec.arg, name=value.name)
    for module in program.module.modules():
        module.recompile()
    return ExportedProgram(
        root=program.module,
        graph=graph,
        graph_signature=program.signature,
        state_dict=program.state,
        range_constraints=source.range_constraints,
        module_call_graph=copy.deepcopy(source.module_call_graph),
        example_inputs=source.example_inputs,
        constants=program.constants,
        verifiers=source.verifiers,
    )


def _prove(source: ExportedProgram, rewritten: ExportedProgram, handlers: Collection[str], history: list[str]) -> None:
    if not history:
        return
    try:
        expected = run_program(source)
    except Exception as error:
        cause = first_line(error)
        raise StepError(f"The program fails on its own example inputs: {cause}", "Export it again.") from error

    def differs(candidate: ExportedProgram) -> bool:
        try:
            torch.testing.assert_close(run_program(candidate), expected, equal_nan=True)
        except (AssertionError, RuntimeError):
            return True
        return False

    if differs(rewritten):
        counts = range(1, len(history))
        first_bad = bisect_left(counts, True, key=lambda count: differs(rewrite_program(source, handlers, count)[0]))
        raise RuleError(history[first_bad], "it changed the program's outputs")


def _count(program: ExportedProgram) -> int:
    return sum(node.op == "call_function" for module in program.graph_module.modules() for node in module.graph.nodes)
