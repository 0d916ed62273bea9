"""The adapter of graph_optimize."""

from dataclasses import asdict

from np_cli.config.steps.graph_optimize import OptimizeSettings
from np_cli.data.card import MODEL_FILE, copy_companions
from np_cli.engines.graph.optimize import optimize_graph
from np_cli.steps.jobs import Context, Outcome, StepJob
from np_cli.steps.samples import step_samples


def run(job: StepJob[OptimizeSettings], context: Context) -> Outcome:
    source, destination = job.input_model / MODEL_FILE, context.output / MODEL_FILE
    handlers = job.settings.pattern_handlers
    result = optimize_graph(source, destination, handlers, step_samples(job), job.device, context.progress)
    copy_companions(job.input_model, context.output)
    summary = result.summary
    return Outcome(asdict(summary), result.warnings, [f"{summary.nodes_before} nodes became {summary.nodes_after}"])
