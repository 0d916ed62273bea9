"""graph_optimize's first phase: the handlers that act on a torch.export program, checked by running it."""

import copy
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir
import torch
from torch import fx
from torch.export import ExportedProgram

from np_cli.errors import StepError, first_line
from np_cli.models.program.running import operator, run_program
from np_cli.models.program.to_onnx import DynamicAxes, convert
from np_cli.optimize.handlers.program.registry import PROGRAM_RULES
from np_cli.optimize.handlers.program.report import ProgramReport
from np_cli.optimize.handlers.program.rules import Program, ProgramRule
from np_cli.optimize.rewrite.driver import RuleError
from np_cli.optimize.rewrite.nodes import Refused

_ASSERTIONS = "PatternHandlerRemoveGraphAssertsPass"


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
            _check_outputs(program, rewritten, chosen, history)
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


def _check_outputs(
    source: ExportedProgram, rewritten: ExportedProgram, handlers: Collection[str], history: list[str]
) -> None:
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
