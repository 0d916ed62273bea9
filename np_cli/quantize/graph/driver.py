"""The stages of quantizing, for every kind of model and every target: calibrate, decide, lower and check."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from np_cli.data.samples import Samples
from np_cli.errors import InputError
from np_cli.progress import Progress, silent
from np_cli.quantize.graph.decide import BY_SCHEME, match_rules
from np_cli.quantize.graph.kernels import Assignment, Assignments
from np_cli.quantize.graph.listing import kernel_counts, left_in_float, module_rows
from np_cli.quantize.graph.precision import needs_calibration
from np_cli.quantize.graph.quantizer import Mix, Quantizer
from np_cli.quantize.graph.sensitivity import likely_cause
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.summaries.graph_quantize import AutomaticReport, Kernel, LayerRow, QuantizeSummary


@dataclass(frozen=True)
class ChosenMix:
    quantizer: Quantizer[Any]  # calibrated
    calibration_samples: int
    mix: Mix
    report: AutomaticReport | None = None
    warnings: Sequence[str] = ()


_LEAST_SAVING = 0.1  # of the file
_SMALLEST_JUDGED = 2**16  # bytes; in a smaller file, the nodes may outweigh the weights

Search = Callable[[Quantizer[Any], Samples, Progress], ChosenMix]


@dataclass(frozen=True)
class QuantizeResult:
    summary: QuantizeSummary
    warnings: list[str]
    ruined: Sequence[str]


def quantize(
    quantizer: Quantizer[Any], destination: Path, samples: Samples, search: Search, progress: Progress = silent
) -> QuantizeResult:
    """`search` calibrates and chooses the mix, if the settings ask for automatic mixed precision."""
    settings = quantizer.settings
    require_data(settings, samples)
    rules = match_rules(quantizer.layers, quantizer.float_modules, settings)
    if settings.automatic:
        chosen = search(quantizer, samples, progress)
    else:
        chosen = ChosenMix(quantizer.calibrated([{}], samples, progress), len(samples), {})
    quantizer, mix = chosen.quantizer, chosen.mix
    lowered, assignments = quantizer.lower(mix, destination, samples, progress), quantizer.assign(mix)
    findings = lowered.findings.explained(lambda: lowered.cause or likely_cause(quantizer, mix, samples, progress))

    snrs = {
        member.id: lowered.output_snrs.get(layer.key)
        for layer in quantizer.layers
        if layer.has_weight
        for member in layer.members
    }
    rows = module_rows(quantizer, mix)
    summary = QuantizeSummary(
        scheme=settings.scheme,
        calibration_samples=chosen.calibration_samples if quantizer.calibration.statistics else 0,
        modules=kernel_counts(quantizer, assignments),
        left_in_float=left_in_float(quantizer, assignments),
        rules=rules,
        check=lowered.check,
        automatic=chosen.report,
        layers=[LayerRow(**vars(row), output_snr_db=snrs.get(row.id) if row.shape else None) for row in rows],
    )
    warnings = [*findings.warnings, *_no_effect(quantizer, assignments, rules), *chosen.warnings]
    summary = replace(summary, no_gain=_no_gain(quantizer, mix, summary, lowered.file_bytes))
    return QuantizeResult(lowered.complete(summary), warnings, findings.ruined)


def require_data(settings: QuantizeSettings, samples: Samples) -> None:
    if samples.is_random and needs_calibration(settings):
        needy = "Automatic mixed precision" if settings.automatic else settings.scheme
        fix = "Give the project a `calibration` set, or use `scheme: W8-A8_dynamic` alone, which needs none."
        raise InputError(f"{needy} needs real samples, and there are none.", fix)


def _no_gain(
    quantizer: Quantizer[Any], mix: Mix, summary: QuantizeSummary, file_bytes: tuple[int, int] | None
) -> str | None:
    """A result that is hardly smaller fails, unless the user's rules or budget chose float, or an earlier step's
    integers were kept."""
    weighted = [layer.key for layer in quantizer.layers if layer.has_weight]
    chose_float = any(mix.get(key, quantizer.decisions[key].precision) is None for key in weighted)
    if file_bytes is None or chose_float or quantizer.kept or quantizer.settings.rules:
        return None
    before, after = file_bytes
    if before < _SMALLEST_JUDGED or after <= (1 - _LEAST_SAVING) * before:
        return None
    outcome = "made the file larger" if after > before else "reached almost none of the weights"
    reasons = "; ".join(f"{len(group.modules)} because {group.reason}" for group in summary.left_in_float)
    cause = f"Layers left in float: {reasons}." if reasons else "Its size lies in operators that np does not quantize."
    return f"Quantizing {outcome}: the result has {after / before:.0%} of its input's size. {cause}"


def _no_effect(quantizer: Quantizer[Any], assignments: Assignments, rules: Mapping[str, list[str]]) -> Iterator[str]:
    """Warnings of a step or a rule that changed nothing."""
    if all(assignments[layer.key].kernel is Kernel.FLOAT for layer in quantizer.layers if layer.has_weight):
        yield "Nothing was quantized, so the model is no smaller or faster. The step's summary gives the reasons."
    by_rule: defaultdict[str, list[Assignment]] = defaultdict(list)
    for key, decision in quantizer.decisions.items():
        if decision.precision is not None and decision.chosen_by != BY_SCHEME:
            by_rule[decision.chosen_by].append(assignments[key])
    for rule, assigned in by_rule.items():
        if all(each.kernel is Kernel.FLOAT for each in assigned):
            yield f"The override under `{rule}` has no effect, as its modules stay in float: {assigned[0].reason}."
    kept = {member.name for member in quantizer.kept}
    for rule, matched in rules.items():
        if count := len(kept.intersection(matched)):
            yield f"`{rule}` cannot change {count} of its modules, which were quantized already."
