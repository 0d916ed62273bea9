"""The adapter of graph_quantize, and of the commands that look into it."""

from dataclasses import asdict
from typing import Protocol

from np_cli.data.card import MODEL_FILE, copy_companions, read_card
from np_cli.data.samples import Samples
from np_cli.engines.graph.quantize.pipeline import (
    LeftInFloat,
    analyze_sensitivity,
    check_names,
    list_modules,
    quantize_graph,
)
from np_cli.engines.graph.quantize.search.automatic import AutomaticReport
from np_cli.engines.graph.quantize.settings import QuantizeSettings
from np_cli.errors import SettingError
from np_cli.steps.jobs import Context, ModulesJob, Outcome, SensitivityJob, StepJob
from np_cli.steps.samples import random_data, step_samples


class Summarized(Protocol):
    @property
    def modules(self) -> dict[str, int]: ...
    @property
    def automatic(self) -> AutomaticReport | None: ...
    @property
    def left_in_float(self) -> list[LeftInFloat]: ...
    @property
    def rules(self) -> dict[str, list[str]]: ...


def run(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    _refuse_others_settings(job.settings)
    source, destination = job.input_model / MODEL_FILE, context.output / MODEL_FILE
    samples, labels = quantizing_samples(job), read_card(job.input_model).labels
    result = quantize_graph(
        source, destination, job.settings, samples, job.device, context.progress, labels, trace_errors=True
    )
    copy_companions(job.input_model, context.output)
    summary = result.summary
    return Outcome(asdict(summary), result.warnings, highlights(summary), unmet_budget(summary.automatic))


def check_rules(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    _refuse_others_settings(job.settings)
    check_names(job.input_model / MODEL_FILE, job.settings)
    return Outcome()


def modules(job: ModulesJob, context: Context) -> Outcome:
    _refuse_others_settings(job.settings)
    rows = list_modules(job.input_model / MODEL_FILE, job.settings, job.search_result)
    return Outcome({"modules": [asdict(row) for row in rows]})


def sensitivity(job: SensitivityJob, context: Context) -> Outcome:
    step = job.step
    _refuse_others_settings(step.settings)
    samples = step_samples(step) or random_data(step.input_model)
    found = analyze_sensitivity(
        step.input_model / MODEL_FILE, step.settings, samples, job.metric, job.samples, step.device, context.progress
    )
    return Outcome({**asdict(found), "random_inputs": samples.is_random})


def quantizing_samples(job: StepJob[QuantizeSettings]) -> Samples:
    """With labels if the budget needs them, and random if there is no data."""
    limits = job.settings.automatic.budget if job.settings.automatic else ()
    samples = step_samples(job, labelled=any(limit.metric.needs_labels for limit in limits))
    return samples or random_data(job.input_model)


def unmet_budget(automatic: AutomaticReport | None) -> list[str]:
    budget = automatic.budget if automatic else None
    return ["; ".join(budget.verdicts)] if budget and not budget.met else []


def refuse_windows(settings: QuantizeSettings) -> None:
    if settings.sequence_length is not None:
        fix = "Remove it. To shorten texts, give the model `preprocess: {max_length: ...}`."
        key = ("parameters", "calibration", "sequence_length")
        raise SettingError("`sequence_length` applies only to a language model.", fix, key=key)


def _refuse_others_settings(settings: QuantizeSettings) -> None:
    refuse_windows(settings)
    refuse_components(settings)


def refuse_components(settings: QuantizeSettings) -> None:
    for component in settings.components:
        problem = f"The model is one graph, so it has no component `{component.name}`."
        raise SettingError(problem, "Move these settings up to the step.", key=("components", component.name))


def highlights(summary: Summarized) -> list[str]:
    def counted(counts: dict[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in counts.items())

    lines = [f"Modules: {counted(summary.modules) or 'none'}"]
    if summary.automatic:
        lines.append(f"The search chose {counted(summary.automatic.shares) or 'nothing'}")
        lines += (f"Budget: {text}" for text in (summary.automatic.budget.verdicts if summary.automatic.budget else ()))
    lines += (f"{len(group.modules)} left in float: {group.reason}" for group in summary.left_in_float)
    return lines + [f"{rule} matched {len(names)}" for rule, names in summary.rules.items()]
