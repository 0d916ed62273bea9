"""The adapters that capture a program and report its handlers. Neither imports ExecuTorch, which is slow to load."""

import shutil
from dataclasses import asdict

from np_cli.data.card import copy_companions, read_card
from np_cli.optimize.handlers.catalog import PROGRAM_HANDLERS
from np_cli.optimize.handlers.program.report import read_program_report
from np_cli.optimize.settings import OptimizeSettings
from np_cli.steps.jobs import CaptureJob, Context, Outcome, StepJob
from np_cli.targets.lookup import unreachable_handlers
from np_cli.targets.xnnpack.backend import PTE_FILE


def capture(job: CaptureJob, context: Context) -> Outcome:
    from np_cli.targets.xnnpack.capture import capture_model  # it imports PyTorch

    handlers, trust_code = job.program_handlers, context.trust_code
    capture_model(job.model, context.output, handlers, job.batch_size, trust_code=trust_code, progress=context.progress)
    return Outcome({"task": read_card(context.output).task})


def optimize(job: StepJob[OptimizeSettings], context: Context) -> Outcome:
    """The handlers acted when the program was captured, and its .pte is proven. This step reports what they did."""
    shutil.copyfile(job.input_model / PTE_FILE, context.output / PTE_FILE)
    copy_companions(job.input_model, context.output)
    handlers, report = job.settings.pattern_handlers, read_program_report(job.input_model)
    warnings = unreachable_handlers(handlers, "xnnpack")
    if report is None:
        warnings.append("This step changed nothing: for xnnpack, handlers act once, before the first step's lowering.")
        return Outcome({"fired": {}, "not_applicable": list(handlers)}, warnings)
    summary = {
        **{key: value for key, value in asdict(report).items() if key != "warnings"},
        "not_applicable": [name for name in handlers if name not in PROGRAM_HANDLERS],
        "proof": "outputs compared on the program's example inputs",
    }
    highlight = f"{report.nodes_before} nodes became {report.nodes_after}; {summary['proof']}"
    return Outcome(summary, [*warnings, *report.warnings], [highlight])
