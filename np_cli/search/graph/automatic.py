"""Automatic mixed precision, from the settings to a mix. It is the same for every target."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from np_cli.data.samples import Batch, Samples
from np_cli.formats.format import Granularity
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import Scheme
from np_cli.models.layers import AnyLayer, Layer
from np_cli.progress import Progress
from np_cli.quantize.graph.driver import ChosenMix
from np_cli.quantize.graph.precision import candidate_precision, candidates, dynamic, precision_name
from np_cli.quantize.graph.quantizer import Mix, Quantizer
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.quantize.graph.trials import LayerOption
from np_cli.search.graph.budget import UNCONFIRMED, BudgetCheck, fastest_within, promotions, split_samples
from np_cli.summaries.graph_quantize import AutomaticReport

_BUDGET_KEY = ("automatic_mixed_precision", "budget")


@dataclass(frozen=True)
class MixSearch:
    label_names: Sequence[str] = ()
    timed_on: Batch | None = None  # by default a sample

    def __call__(self, quantizer: Quantizer[AnyLayer], samples: Samples, progress: Progress) -> ChosenMix:
        settings, automatic = quantizer.settings, quantizer.settings.automatic
        assert automatic is not None
        fitting, searching, confirming = (
            split_samples(samples, automatic.budget, _BUDGET_KEY) if automatic.budget else (samples, samples, samples)
        )
        precisions = precisions_to_try(settings)
        if static := next((precision for precision in precisions if precision and precision.is_static), None):
            quantizer = quantizer.with_joins_at(static)
        quantizer = quantizer.calibrated(list(map(quantizer.uniform, precisions)), fitting, progress)

        options = dict.fromkeys(quantizer.free_layers, precisions)
        measured = quantizer.measure_errors(options, searching.take(automatic.num_samples), progress)
        errors = {option: error.by(automatic.metric) for option, error in measured.items()}
        budget, warnings = None, []
        if automatic.budget:
            seconds = quantizer.measure_seconds(options, self.timed_on or next(searching.batches()), progress)
            check = partial(BudgetCheck, quantizer.open_source(), automatic.budget, self.label_names)
            search = check(quantizer.open_mix, searching)
            confirmation = check(partial(quantizer.open_lowered, progress=progress), confirming)
            mix, budget = fastest_within(list(promotions(options, errors, seconds)), search, confirmation, progress)
            warnings += [UNCONFIRMED] if budget.met and not budget.confirmed else []
        else:
            ratios = [candidate.ratio or 0 for candidate in candidates(settings)]
            mix = _mix_by_ratio(dict(zip(precisions, ratios, strict=True)), errors)

        if not options:
            warnings.append("Automatic mixed precision had no module to choose for: manual rules come first.")
        calls = _calls(options).items()
        chosen = {name: precision_name(mix[key], settings.kernels) for key, names in calls for name in names}
        report = AutomaticReport(chosen, dict(Counter(chosen.values())), budget)
        return ChosenMix(quantizer, len(fitting), mix, report, warnings)


def precisions_to_try(settings: QuantizeSettings) -> list[Precision | None]:
    assert settings.automatic is not None
    precisions = [candidate_precision(settings, candidate.scheme) for candidate in candidates(settings)]
    if not settings.automatic.budget:
        return precisions
    if not settings.automatic.candidates:  # a range for each token rescues the layers that one range cannot serve
        per_tensor = [each for each in precisions if each and each.scheme is Scheme.W8_A8_DYNAMIC]
        precisions += [dynamic(each, Granularity.TOKEN) for each in per_tensor]
    return list(dict.fromkeys([*precisions, None]))


def reported_mix(quantizer: Quantizer[AnyLayer], modules: Mapping[str, str]) -> Mix:
    """The mix of a finished search, from its report's `modules`."""
    settings = quantizer.settings
    precisions = {precision_name(each, settings.kernels): each for each in precisions_to_try(settings)}
    return {key: precisions[modules[names[0]]] for key, names in _calls(quantizer.free_layers).items()}


def _mix_by_ratio(ratios: Mapping[Precision | None, float], errors: Mapping[LayerOption[AnyLayer], float]) -> Mix:
    """Gives each precision its share of the modules. The most accurate goes first, and takes those that gain most."""
    waiting = list(dict.fromkeys(layer for layer, _ in errors))
    sizes = {layer: len(layer.module_names) for layer in waiting}  # joined q, k and v count as three
    *better, worst = sorted(ratios, key=lambda precision: sum(errors[layer, precision] for layer in waiting))
    modules, mix, owed = sum(sizes.values()), {}, 0.0
    for precision in better:
        owed += ratios[precision] / sum(ratios.values()) * modules
        gains = {layer: (errors[layer, worst] - errors[layer, precision]) / sizes[layer] for layer in waiting}
        for layer in sorted(waiting, key=gains.__getitem__, reverse=True):
            if sizes[layer] <= round(owed + 1e-9):
                mix[layer.key] = precision
                owed -= sizes[layer]
        waiting = [layer for layer in waiting if layer.key not in mix]
    return mix | {layer.key: worst for layer in waiting}


def _calls(layers: Iterable[Layer]) -> dict[str, list[str]]:
    """Each layer's modules. Of a module that is called more than once, the second call is `name#2`."""
    seen, calls = Counter[str](), {}
    for layer in layers:
        seen.update(layer.module_names)
        calls[layer.key] = [name if seen[name] == 1 else f"{name}#{seen[name]}" for name in layer.module_names]
    return calls
