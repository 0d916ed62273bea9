"""The adapter of graph_quantize."""

from dataclasses import asdict, replace

from np_cli.data.card import MODEL_FILE, copy_companions
from np_cli.engines.graph.quantize.pipeline import list_modules, quantize_graph
from np_cli.engines.graph.quantize.settings import QuantizeSettings, RuleKind
from np_cli.steps.jobs import Context, Outcome, StepJob
from np_cli.steps.samples import random_data, step_samples


def run(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    source, destination = job.input_model / MODEL_FILE, context.output / MODEL_FILE
    samples = step_samples(job) or random_data(job.input_model)
    result = quantize_graph(source, destination, job.settings, samples, job.device, context.progress)
    copy_companions(job.input_model, context.output)
    summary = result.summary
    highlights = [
        f"{summary.scheme} modules: {', '.join(f'{count} {kernel}' for kernel, count in summary.modules.items())}",
        *(f"{len(group.modules)} left in float: {group.reason}" for group in summary.left_in_float),
        *(f"{rule} matched {len(names)}" for rule, names in summary.rules.items()),
    ]
    return Outcome(asdict(summary), result.warnings, highlights)


def check(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    """Finds the names and ids that no module has. What a module is, and so can be, may change in earlier steps."""
    rules = [replace(rule, override=None) for rule in job.settings.rules if rule.kind is not RuleKind.BY_OPERATOR]
    list_modules(job.input_model / MODEL_FILE, replace(job.settings, rules=tuple(rules)))
    return Outcome()


def modules(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    return Outcome({"modules": [asdict(row) for row in list_modules(job.input_model / MODEL_FILE, job.settings)]})
