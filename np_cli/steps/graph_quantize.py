"""The adapter of graph_quantize, and of the commands that look into it."""

from dataclasses import asdict, replace

from np_cli.data.card import MODEL_FILE, copy_companions, read_card
from np_cli.engines.graph.quantize.pipeline import QuantizeSummary, analyze_sensitivity, list_modules, quantize_graph
from np_cli.engines.graph.quantize.settings import QuantizeSettings, RuleKind
from np_cli.steps.jobs import Context, ModulesJob, Outcome, SensitivityJob, StepJob
from np_cli.steps.samples import random_data, step_samples


def run(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    source, destination = job.input_model / MODEL_FILE, context.output / MODEL_FILE
    limits = job.settings.automatic.budget if job.settings.automatic else ()
    samples = step_samples(job, labelled=any(limit.metric.needs_labels for limit in limits))
    samples, labels = samples or random_data(job.input_model), read_card(job.input_model).labels
    result = quantize_graph(source, destination, job.settings, samples, job.device, context.progress, labels)
    copy_companions(job.input_model, context.output)
    budget = result.summary.automatic.budget if result.summary.automatic else None
    unmet = ["; ".join(budget.verdicts)] if budget and not budget.met else []
    return Outcome(asdict(result.summary), result.warnings, _highlights(result.summary), unmet)


def check(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    """Finds the names and ids that no module has. What a module is, and so can be, may change in earlier steps."""
    rules = [replace(rule, override=None) for rule in job.settings.rules if rule.kind is not RuleKind.BY_OPERATOR]
    list_modules(job.input_model / MODEL_FILE, replace(job.settings, rules=tuple(rules), automatic=None))
    return Outcome()


def modules(job: ModulesJob, context: Context) -> Outcome:
    rows = list_modules(job.input_model / MODEL_FILE, job.settings, job.search_result)
    return Outcome({"modules": [asdict(row) for row in rows]})


def sensitivity(job: SensitivityJob, context: Context) -> Outcome:
    step = job.step
    samples = step_samples(step) or random_data(step.input_model)
    found = analyze_sensitivity(
        step.input_model / MODEL_FILE, step.settings, samples, job.metric, job.samples, step.device, context.progress
    )
    return Outcome({**asdict(found), "random_inputs": samples.is_random})


def _highlights(summary: QuantizeSummary) -> list[str]:
    def counted(counts: dict[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in counts.items())

    lines = [f"Modules: {counted(summary.modules) or 'none'}"]
    if summary.automatic:
        lines.append(f"The search chose {counted(summary.automatic.shares) or 'nothing'}")
        lines += (f"Budget: {text}" for text in (summary.automatic.budget.verdicts if summary.automatic.budget else ()))
    lines += (f"{len(group.modules)} left in float: {group.reason}" for group in summary.left_in_float)
    return lines + [f"{rule} matched {len(names)}" for rule, names in summary.rules.items()]
