"""Automatic mixed precision, from the settings to a mix."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from np_cli.data.samples import Batch, Samples
from np_cli.engines.graph.quantize.precision import Precision, candidate_precision, candidates, is_blocked
from np_cli.engines.graph.quantize.quantizer import Mix, Quantizer
from np_cli.engines.graph.quantize.search.budget import BudgetReport, Examiner, fastest_within, promotions
from np_cli.engines.graph.quantize.search.ratios import mix_by_ratio
from np_cli.engines.graph.quantize.search.trials import measure_damage, measure_time
from np_cli.engines.graph.quantize.settings import QuantizeSettings
from np_cli.engines.measure.metrics import Metric
from np_cli.errors import SettingError
from np_cli.numerics.schemes import ActivationGranularity, Scheme
from np_cli.progress import Progress
from np_cli.runtimes.onnx_session import OnnxSession

FEWEST_BUDGET_SAMPLES = 8
MOST_JUDGING_SAMPLES = 256  # for the search, and as many again for the confirmation


@dataclass(frozen=True)
class AutomaticReport:
    modules: dict[str, str]  # the precision of each module that the search chose for
    shares: dict[str, int]
    budget: BudgetReport | None


@dataclass(frozen=True)
class Found:
    quantizer: Quantizer  # calibrated
    calibration_samples: int
    mix: Mix
    report: AutomaticReport
    warnings: list[str]


def precisions_to_try(settings: QuantizeSettings) -> list[Precision | None]:
    assert settings.automatic is not None
    precisions = [candidate_precision(settings, candidate.scheme) for candidate in candidates(settings)]
    if not settings.automatic.budget:
        return precisions
    if not settings.automatic.candidates:  # a range for each token rescues the layers that one range cannot serve
        dynamic = [each for each in precisions if each and each.scheme is Scheme.W8_A8_DYNAMIC and not is_blocked(each)]
        precisions += [replace(each, activation_granularity=ActivationGranularity.TOKEN) for each in dynamic]
    return list(dict.fromkeys([*precisions, None]))


def search_mix(
    source: Path,
    quantizer: Quantizer,
    settings: QuantizeSettings,
    samples: Samples,
    label_names: Sequence[str],
    device: str,
    progress: Progress,
    timed_on: Batch | None = None,
) -> Found:
    automatic, precisions = settings.automatic, precisions_to_try(settings)
    assert automatic is not None
    fitting = searching = confirming = samples
    if automatic.budget:
        if len(samples) < FEWEST_BUDGET_SAMPLES:
            problem = f"A budget needs at least {FEWEST_BUDGET_SAMPLES} calibration samples, and has {len(samples)}."
            raise SettingError(problem, "Add samples.", key=("automatic_mixed_precision", "budget"))
        fitting, unseen = samples.deal(2)
        searching, confirming = (hand.take(MOST_JUDGING_SAMPLES) for hand in unseen.deal(2))
    if static := next((precision for precision in precisions if precision and precision.is_static), None):
        quantizer = quantizer.joining_at(static)
    quantizer = quantizer.calibrated(list(map(quantizer.uniform, precisions)), fitting, device, progress)

    options = dict.fromkeys(quantizer.free_layers, precisions)
    measured = measure_damage(quantizer, options, searching.take(automatic.num_samples), device, progress)
    damage = {trial: each.by(automatic.metric) for trial, each in measured.items()}
    budget = None
    if automatic.budget:
        seconds = measure_time(quantizer, options, timed_on or next(searching.batches()), device, progress)
        original = OnnxSession(source, device)
        search, confirmation = (
            Examiner(original, hand, automatic.budget, label_names) for hand in (searching, confirming)
        )
        mixes = list(promotions(options, damage, seconds))
        mix, budget = fastest_within(quantizer, mixes, search, confirmation, device, progress)
    else:
        ratios = [candidate.ratio or 0 for candidate in candidates(settings)]
        mix = mix_by_ratio(dict(zip(precisions, ratios, strict=True)), damage)

    chosen = {name: precision_name(mix[layer.key]) for layer in options for name in layer.module_names}
    report = AutomaticReport(chosen, dict(Counter(chosen.values())), budget)
    warnings = _budget_warnings(settings, budget) if budget else []
    if not options:
        warnings.append("Automatic mixed precision had no module to choose for: manual rules come first.")
    return Found(quantizer, len(fitting), mix, report, warnings)


def precision_name(precision: Precision | None) -> str:
    return "float" if precision is None else str(precision)


def _budget_warnings(settings: QuantizeSettings, budget: BudgetReport) -> list[str]:
    assert settings.automatic is not None
    warnings = []
    if budget.met and not budget.confirmed:
        warnings.append(
            "The first mix missed the budget on the confirmation samples, which then helped to choose this one. "
            "So no unseen sample has confirmed it: check it under `evaluate`."
        )
    for requirement in settings.automatic.budget:
        is_agreement = requirement.metric is Metric.AGREEMENT and requirement.bound is not None
        allowed = 1 - (requirement.bound or 0) if is_agreement else requirement.max_drop
        if allowed and allowed * budget.confirmation_samples < 1:
            warnings.append(
                f"{budget.confirmation_samples} confirmation samples cannot show a loss of {allowed:.1%} in "
                f"{requirement.metric}. Give more calibration samples, or add an SNR to the budget."
            )
    return warnings
