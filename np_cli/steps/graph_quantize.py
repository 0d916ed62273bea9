"""The adapter of graph_quantize, and of the commands that look into it."""

from dataclasses import asdict

from np_cli.data.card import MODEL_FILE, copy_companions, read_card
from np_cli.quantize.graph.check import describe_check
from np_cli.quantize.graph.pipeline import (
    analyze_sensitivity,
    check_names,
    list_modules,
    quantize_graph,
)
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.steps.jobs import Context, ModulesJob, Outcome, SensitivityJob, StepJob
from np_cli.steps.quantizing import (
    highlights,
    quantizing_samples,
    refuse_others_settings,
    unmet_budget,
)
from np_cli.steps.samples import random_data, step_samples


def run(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    refuse_others_settings(job.settings)
    source, destination = job.input_model / MODEL_FILE, context.output / MODEL_FILE
    samples, labels = quantizing_samples(job), read_card(job.input_model).labels
    result = quantize_graph(
        source, destination, job.settings, samples, job.device, context.progress, labels, trace_errors=True
    )
    copy_companions(job.input_model, context.output)
    summary = result.summary
    lines = [*highlights(summary), *describe_check(summary.check)]
    return Outcome(asdict(summary), result.warnings, lines, unmet_budget(summary.automatic), result.ruined)


def check_rules(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    refuse_others_settings(job.settings)
    check_names(job.input_model / MODEL_FILE, job.settings)
    return Outcome()


def modules(job: ModulesJob, context: Context) -> Outcome:
    refuse_others_settings(job.settings)
    rows = list_modules(job.input_model / MODEL_FILE, job.settings, job.search_result)
    return Outcome({"modules": [asdict(row) for row in rows]})


def sensitivity(job: SensitivityJob, context: Context) -> Outcome:
    step = job.step
    refuse_others_settings(step.settings)
    samples = step_samples(step) or random_data(step.input_model)
    found = analyze_sensitivity(
        step.input_model / MODEL_FILE, step.settings, samples, job.metric, job.samples, step.device, context.progress
    )
    return Outcome({**asdict(found), "random_inputs": samples.is_random})
