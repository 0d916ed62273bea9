"""The adapter of graph_optimize."""

from np_cli.data.card import MODEL_FILE, copy_companions
from np_cli.optimize.graph import optimize_graph
from np_cli.optimize.handlers.program.report import read_program_report
from np_cli.optimize.settings import OptimizeSettings
from np_cli.steps.jobs import Context, Outcome, StepJob
from np_cli.steps.samples import step_samples
from np_cli.summaries.stored import as_stored


def run(job: StepJob[OptimizeSettings], context: Context) -> Outcome:
    source, destination = job.input_model / MODEL_FILE, context.output / MODEL_FILE
    handlers, program = job.settings.pattern_handlers, read_program_report(job.input_model)
    result = optimize_graph(source, destination, handlers, step_samples(job), job.device, context.progress, program)
    copy_companions(job.input_model, context.output)
    return Outcome(as_stored(result.summary), result.warnings, [result.summary.highlight()])
