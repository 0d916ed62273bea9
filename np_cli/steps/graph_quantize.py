"""The adapters of graph_quantize and of the commands that look into it, for one graph, a program or a decoder."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from np_cli.data.card import MODEL_FILE, copy_companions, read_card
from np_cli.data.descriptions import ALL_SAMPLES, Task
from np_cli.data.samples import Samples
from np_cli.errors import SettingError, first_names
from np_cli.machine.devices import CPU
from np_cli.models.decoder import LENGTH, TokenSamples
from np_cli.models.quality import describe_kld
from np_cli.quantize.graph.check import describe_check
from np_cli.quantize.graph.decide import match_rules
from np_cli.quantize.graph.driver import QuantizeResult, quantize, require_data
from np_cli.quantize.graph.listing import module_rows
from np_cli.quantize.graph.quantizer import Quantizer
from np_cli.quantize.graph.sensitivity import analyze_sensitivity
from np_cli.quantize.graph.settings import QuantizeSettings, RuleKind
from np_cli.search.graph.automatic import MixSearch, reported_mix
from np_cli.steps.jobs import Context, ModulesJob, Outcome, SensitivityJob, StepJob
from np_cli.steps.program import describe_delegation
from np_cli.steps.samples import random_data, step_samples, step_windows
from np_cli.summaries.graph_quantize import AutomaticReport, LogitsCheck, ModuleRow, kernel_label
from np_cli.summaries.stored import as_stored
from np_cli.targets.graphs import PROGRAM_FILE
from np_cli.targets.lookup import decoder_backend, graph_support

MOST_WINDOWS = 64  # when `num_samples` is -1: a text has no natural number of samples


def run(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    context.progress("Reading the model", 0, 0)
    quantizer, samples = _open(job.input_model, job.settings, job.target, job.device), _samples(job)
    timed_on = samples.one_token() if isinstance(samples, TokenSamples) and len(samples) else None
    search = MixSearch(read_card(job.input_model).labels, timed_on)
    destination = context.output / graph_support(job.target).step_file
    result = quantize(quantizer, destination, samples, search, context.progress)
    copy_companions(job.input_model, context.output)
    lines = highlights(result, job.target)
    if isinstance(samples, TokenSamples) and job.num_samples == ALL_SAMPLES and len(samples) == MOST_WINDOWS:
        lines.append(f"Read the text's first {MOST_WINDOWS} windows; `num_samples` asks for more")
    unmet = [*unmet_budget(result.summary.automatic), *filter(None, [result.summary.no_gain])]
    return Outcome(as_stored(result.summary), result.warnings, lines, unmet, result.ruined)


def check_rules(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    """Refuses what this model cannot honour, before any heavy work."""
    check_names(lambda settings: _open(job.input_model, settings, job.target), job.settings)
    return Outcome()


def modules(job: ModulesJob, context: Context) -> Outcome:
    rows = list_modules(_open(job.input_model, job.settings, job.target), job.search_result)
    return Outcome({"modules": [asdict(row) for row in rows]})


def sensitivity(job: SensitivityJob, context: Context) -> Outcome:
    context.progress("Reading the model", 0, 0)
    step = replace(job.step, settings=replace(job.step.settings, automatic=None))
    quantizer, samples = _open(step.input_model, step.settings, step.target, step.device), _samples(step)
    require_data(step.settings, samples)
    found = analyze_sensitivity(quantizer, samples, job.metric, job.samples, context.progress)
    return Outcome({**asdict(found), "random_inputs": samples.is_random})


def list_modules(quantizer: Quantizer[Any], searched: Mapping[str, str] | None = None) -> list[ModuleRow]:
    """As far as it is known before calibration. `searched` is what a finished search reported."""
    match_rules(quantizer.layers, quantizer.float_modules, quantizer.settings)
    mix = {} if searched is None else reported_mix(quantizer, searched)
    return module_rows(quantizer, mix, search_pending=quantizer.settings.automatic is not None and searched is None)


def check_names(open_quantizer: Callable[[QuantizeSettings], Quantizer[Any]], settings: QuantizeSettings) -> None:
    """Finds the names and ids that no module has. What a module is, and so can be, waits for the earlier steps."""
    rules = [replace(rule, override=None) for rule in settings.rules if rule.kind is not RuleKind.BY_OPERATOR]
    list_modules(open_quantizer(replace(settings, rules=tuple(rules))))


def quantizing_samples(job: StepJob[QuantizeSettings]) -> Samples:
    """With labels if the budget needs them, and random if there is no data."""
    samples = step_samples(job, labelled=any(limit.metric.needs_labels for limit in job.settings.budget))
    return samples or random_data(job.input_model)


def unmet_budget(automatic: AutomaticReport | None) -> list[str]:
    budget = automatic.budget if automatic else None
    return ["; ".join(budget.verdicts)] if budget and not budget.met else []


def refuse_windows(settings: QuantizeSettings) -> None:
    if settings.sequence_length is not None:
        fix = "Remove it. To shorten texts, give the model `preprocess: {max_length: ...}`."
        key = ("parameters", "calibration", "sequence_length")
        raise SettingError("`sequence_length` applies only to a language model.", fix, key=key)


def highlights(result: QuantizeResult, target: str) -> list[str]:
    def counted(counts: Mapping[str, int]) -> str:
        return ", ".join(f"{count} {kernel_label(name)}" for name, count in counts.items())

    summary, automatic = result.summary, result.summary.automatic
    lines = [f"Modules: {counted(summary.modules) or 'none'}"]
    if automatic:
        lines.append(f"The search chose {counted(automatic.shares) or 'nothing'}")
        lines += (f"Budget: {text}" for text in (automatic.budget.verdicts if automatic.budget else ()))
    lines += (f"{len(group.modules)} left in float: {group.reason}" for group in summary.left_in_float)
    lines += (f"{rule} matched {len(names)}" for rule, names in summary.rules.items())
    lines += (f"Kept {count} modules as they were, in {scheme}" for scheme, count in (summary.kept or {}).items())
    if removed := summary.removed_inputs:
        lines.append(f"{len(removed)} weights were also inputs, and no longer are: {first_names(removed, 3)}")
    if choice := summary.float_type:
        lines.append(f"The float parts run in {choice.name}: {choice.reason}")
    lines += describe_delegation(summary, target)
    if isinstance(check := summary.check, LogitsCheck):
        return [*lines, f"Against its input: {check}, which is {describe_kld(check.kld)}"]
    return lines + describe_check(check)


def _open(folder: Path, settings: QuantizeSettings, target: str, device: str = CPU) -> Quantizer[Any]:
    for component in settings.components:
        problem = f"The model is one graph, so it has no component `{component.name}`."
        raise SettingError(problem, "Move these settings up to the step.", key=("components", component.name))
    if _is_decoder(folder):
        return decoder_backend(target).open_quantizer(folder / MODEL_FILE, settings, device)
    refuse_windows(settings)
    graphs = graph_support(target)
    return graphs.runtime.open_quantizer(folder / (PROGRAM_FILE if graphs.programs else MODEL_FILE), settings, device)


def _samples(job: StepJob[QuantizeSettings]) -> Samples:
    if not _is_decoder(job.input_model):
        return quantizing_samples(job)
    count = MOST_WINDOWS if job.num_samples == ALL_SAMPLES else job.num_samples
    return TokenSamples.of(job.input_model, step_windows(job, job.settings.sequence_length or LENGTH, count))


def _is_decoder(folder: Path) -> bool:
    return read_card(folder).task is Task.TEXT_GENERATION
