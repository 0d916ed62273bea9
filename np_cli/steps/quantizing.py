"""What graph_quantize's adapters share, whichever kind of model they serve."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from np_cli.data.samples import Samples
from np_cli.errors import SettingError
from np_cli.models.quality import describe_kld
from np_cli.quantize.graph.check import describe_check
from np_cli.quantize.graph.decide import match_rules
from np_cli.quantize.graph.driver import QuantizeResult
from np_cli.quantize.graph.listing import module_rows
from np_cli.quantize.graph.quantizer import Quantizer
from np_cli.quantize.graph.settings import QuantizeSettings, RuleKind
from np_cli.search.graph.automatic import reported_mix
from np_cli.steps.jobs import StepJob
from np_cli.steps.samples import random_data, step_samples
from np_cli.summaries.graph_quantize import (
    AutomaticReport,
    LogitsCheck,
    LoweringSummary,
    ModuleRow,
    QuantizeSummary,
    kernel_label,
)
from np_cli.targets.lookup import graph_target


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
    lines += describe_delegation(summary, target)
    if isinstance(check := summary.check, LogitsCheck):
        return [*lines, f"Against its input: {check}, which is {describe_kld(check.kld)}"]
    return lines + describe_check(check)


def describe_delegation(summary: QuantizeSummary | LoweringSummary, target: str) -> list[str]:
    if not (delegation := summary.delegation):
        return []
    others = summary.not_delegated or []
    total = delegation.operators + sum(each.count for each in others)
    parts = "one part" if delegation.partitions == 1 else f"{delegation.partitions} parts"
    listed = ", ".join(f"{each.count} {each.operator}" for each in others) or "none"
    title = graph_target(target).title
    return [f"{title} runs {delegation.operators} of {total} operators, in {parts}. Not delegated: {listed}"]
