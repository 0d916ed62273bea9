"""The adapters of a target that lowers programs. All its models are lowered from one captured program."""

import shutil

from np_cli.data.card import copy_companions, read_card
from np_cli.optimize.handlers.catalog import PROGRAM_HANDLERS
from np_cli.optimize.handlers.program.report import read_program_report, write_program_report
from np_cli.optimize.settings import OptimizeSettings
from np_cli.steps.jobs import CaptureJob, Context, LowerJob, Outcome, StepJob
from np_cli.summaries.graph_optimize import OptimizedProgram
from np_cli.summaries.graph_quantize import LoweringSummary, QuantizeSummary
from np_cli.summaries.stored import as_stored
from np_cli.targets.graphs import ProgramBackend
from np_cli.targets.lookup import graph_support, graph_target, unreachable_handlers


def capture(job: CaptureJob, context: Context) -> Outcome:
    _backend(job.target).capture(
        job.model, context.output, job.program_handlers, job.batch_size, context.trust_code, context.progress
    )
    return Outcome({"task": read_card(context.output).task})


def lower(job: LowerJob, context: Context) -> Outcome:
    destination = context.output / graph_support(job.target).file
    summary = _backend(job.target).lower_float(job.program, destination, context.progress)
    copy_companions(job.program, context.output)
    if report := read_program_report(job.program):
        write_program_report(report, context.output)
    return Outcome(as_stored(summary), highlights=describe_delegation(summary, job.target))


def optimize(job: StepJob[OptimizeSettings], context: Context) -> Outcome:
    """The handlers acted when the program was captured. This step reports what they did."""
    file = graph_support(job.target).file
    shutil.copyfile(job.input_model / file, context.output / file)
    copy_companions(job.input_model, context.output)
    handlers, report = job.settings.pattern_handlers, read_program_report(job.input_model)
    warnings = unreachable_handlers(handlers, job.target)
    if report is None:
        warnings.append(f"This step changed nothing: for {job.target}, handlers act once, before the first lowering.")
        return Outcome(as_stored(OptimizedProgram({}, list(handlers))), warnings)
    summary = OptimizedProgram(
        report.fired,
        [name for name in handlers if name not in PROGRAM_HANDLERS],
        nodes_before=report.nodes_before,
        nodes_after=report.nodes_after,
        rejected_handlers=report.rejected_handlers,
        proof="outputs compared on the program's example inputs",
    )
    highlight = f"{report.nodes_before} nodes became {report.nodes_after}; {summary.proof}"
    return Outcome(as_stored(summary), [*warnings, *report.warnings], [highlight])


def describe_delegation(summary: QuantizeSummary | LoweringSummary, target: str) -> list[str]:
    if not (delegation := summary.delegation):
        return []
    others = summary.not_delegated or []
    total = delegation.operators + sum(each.count for each in others)
    parts = "one part" if delegation.partitions == 1 else f"{delegation.partitions} parts"
    listed = ", ".join(f"{each.count} {each.operator}" for each in others) or "none"
    title = graph_target(target).title
    return [f"{title} runs {delegation.operators} of {total} operators, in {parts}. Not delegated: {listed}"]


def _backend(target: str) -> ProgramBackend:
    programs = graph_support(target).programs
    assert programs is not None
    return programs
