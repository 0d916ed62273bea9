"""Automatic mixed precision, from the settings to a mix."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from np_cli.data.samples import Batch, Samples
from np_cli.errors import SettingError
from np_cli.formats.format import Granularity
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import Scheme
from np_cli.measure.metrics import Metric
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.session import Runnable
from np_cli.progress import Progress
from np_cli.quantize.graph.observe import open_session
from np_cli.quantize.graph.precision import candidate_precision, candidates, dynamic, precision_name
from np_cli.quantize.graph.quantizer import Mix, Quantizer
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.quantize.graph.trials import AnyUnit, Damage, Options, Trial, measure_damage, measure_time
from np_cli.search.graph.budget import BudgetReport, Examiner, fastest_within, promotions
from np_cli.search.graph.ratios import mix_by_ratio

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


@dataclass(frozen=True)
class Hands:
    """The calibration samples, by use. Under a budget no two uses share a sample."""

    fitting: Samples
    searching: Samples
    confirming: Samples

    @classmethod
    def of(cls, samples: Samples, settings: QuantizeSettings) -> "Hands":
        if not settings.budget:
            return cls(samples, samples, samples)
        if len(samples) < FEWEST_BUDGET_SAMPLES:
            problem = f"A budget needs at least {FEWEST_BUDGET_SAMPLES} calibration samples, and has {len(samples)}."
            raise SettingError(problem, "Add samples.", key=("automatic_mixed_precision", "budget"))
        fitting, unseen = samples.deal(2)
        return cls(fitting, *(hand.take(MOST_JUDGING_SAMPLES) for hand in unseen.deal(2)))


@dataclass(frozen=True)
class Bench(Generic[AnyUnit]):
    """How a target measures its layers and builds a mix. The choice is the same for every target."""

    layers: Sequence[AnyUnit]  # those that the search chooses for
    damage: Callable[[Options[AnyUnit], Samples], Mapping[Trial[AnyUnit], Damage]]
    seconds: Callable[[Options[AnyUnit], Batch], Mapping[Trial[AnyUnit], float]]
    open_source: Callable[[], Runnable]
    open_trial: Callable[[Mix], Runnable]  # it may emulate the target, where building for it is slow
    open_result: Callable[[Mix], Runnable]


def precisions_to_try(settings: QuantizeSettings) -> list[Precision | None]:
    assert settings.automatic is not None
    precisions = [candidate_precision(settings, candidate.scheme) for candidate in candidates(settings)]
    if not settings.automatic.budget:
        return precisions
    if not settings.automatic.candidates:  # a range for each token rescues the layers that one range cannot serve
        per_tensor = [each for each in precisions if each and each.scheme is Scheme.W8_A8_DYNAMIC]
        precisions += [dynamic(each, Granularity.TOKEN) for each in per_tensor]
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
    hands, precisions = Hands.of(samples, settings), precisions_to_try(settings)
    if static := next((precision for precision in precisions if precision and precision.is_static), None):
        quantizer = quantizer.joining_at(static)
    quantizer = quantizer.calibrated(list(map(quantizer.uniform, precisions)), hands.fitting, device, progress)

    def open_mix(mix: Mix) -> Runnable:
        return open_session(quantizer.build(mix), device)

    bench = Bench(
        quantizer.free_layers,
        lambda options, tried_on: measure_damage(quantizer, options, tried_on, device, progress),
        lambda options, batch: measure_time(quantizer, options, timed_on or batch, device, progress),
        lambda: OnnxSession(source, device),
        open_mix,
        open_mix,
    )
    return Found(quantizer, len(hands.fitting), *choose_mix(bench, settings, hands, label_names, progress))


def choose_mix(
    bench: Bench[AnyUnit], settings: QuantizeSettings, hands: Hands, label_names: Sequence[str], progress: Progress
) -> tuple[Mix, AutomaticReport, list[str]]:
    """The mix, its report and any warnings."""
    automatic, precisions = settings.automatic, precisions_to_try(settings)
    assert automatic is not None
    options = dict.fromkeys(bench.layers, precisions)
    measured = bench.damage(options, hands.searching.take(automatic.num_samples))
    damage = {trial: each.by(automatic.metric) for trial, each in measured.items()}
    budget = None
    if automatic.budget:
        seconds, original = bench.seconds(options, next(hands.searching.batches())), bench.open_source()
        search = Examiner(original, bench.open_trial, hands.searching, automatic.budget, label_names)
        confirmation = Examiner(original, bench.open_result, hands.confirming, automatic.budget, label_names)
        mix, budget = fastest_within(list(promotions(options, damage, seconds)), search, confirmation, progress)
    else:
        ratios = [candidate.ratio or 0 for candidate in candidates(settings)]
        mix = mix_by_ratio(dict(zip(precisions, ratios, strict=True)), damage)

    chosen = {
        name: precision_name(mix[key], settings.kernels) for key, names in _calls(options).items() for name in names
    }
    warnings = _budget_warnings(settings, budget) if budget else []
    if not options:
        warnings.append("Automatic mixed precision had no module to choose for: manual rules come first.")
    return mix, AutomaticReport(chosen, dict(Counter(chosen.values())), budget), warnings


def reported_mix(layers: Iterable[AnyUnit], settings: QuantizeSettings, modules: Mapping[str, str]) -> Mix:
    """The mix of a finished search, from its report's `modules`."""
    precisions = {precision_name(precision, settings.kernels): precision for precision in precisions_to_try(settings)}
    return {key: precisions[modules[names[0]]] for key, names in _calls(layers).items()}


def _calls(layers: Iterable[AnyUnit]) -> dict[str, list[str]]:
    """Each layer's modules. Of a module that is called more than once, the second call is `name#2`."""
    seen, calls = Counter[str](), {}
    for layer in layers:
        seen.update(layer.module_names)
        calls[layer.key] = [name if seen[name] == 1 else f"{name}#{seen[name]}" for name in layer.module_names]
    return calls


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
