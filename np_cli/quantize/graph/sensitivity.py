"""Ranking modules by the error that quantizing each one alone causes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from np_cli.data.samples import Samples
from np_cli.errors import InputError
from np_cli.measure.causes import outlier_sample
from np_cli.models.fidelity import Fidelity
from np_cli.models.layers import AnyLayer
from np_cli.models.quality import RUINED_BELOW_DB
from np_cli.progress import Progress, silent
from np_cli.quantize.graph.check import CURE
from np_cli.quantize.graph.precision import precision_name
from np_cli.quantize.graph.quantizer import Mix, Quantizer
from np_cli.quantize.graph.settings import ErrorMetric
from np_cli.quantize.graph.trials import LayerOption, OutputError

_TRIED_SAMPLES = 4  # each runs once for every layer
_MOST_NAMED = 3
_MOST_OF_THE_ERROR = 0.8


class NothingQuantized(InputError):
    pass


@dataclass(frozen=True)
class SensitivityRow:
    id: int
    name: str
    operator: str
    precision: str
    snr: float  # of the outputs, with this module alone quantized
    mse: float
    kld: float
    share: float  # of all modules' error


@dataclass(frozen=True)
class Sensitivity:
    snr: float  # with every module quantized
    samples: int
    culprit: str | None  # the module that causes more error than all the others together
    verdict: str
    modules: list[SensitivityRow]


def layer_errors(
    quantizer: Quantizer[AnyLayer], mix: Mix, samples: Samples, progress: Progress
) -> Mapping[LayerOption[AnyLayer], OutputError]:
    """The error that each layer causes alone, at the precision that it has in the mix."""
    assigned = quantizer.assign(mix)
    quantized = [layer for layer in quantizer.layers if layer.has_weight and assigned[layer.key].precision]
    if not quantized:
        raise NothingQuantized("These settings quantize no module.", "`np modules ls` shows why.")
    return quantizer.measure_errors({layer: [assigned[layer.key].precision] for layer in quantized}, samples, progress)


def analyze_sensitivity(
    quantizer: Quantizer[AnyLayer], samples: Samples, metric: ErrorMetric, count: int, progress: Progress = silent
) -> Sensitivity:
    """On `count` samples, at the precisions that the scheme and the manual rules give."""
    tried_on = quantizer.sensitivity_samples(samples, count)
    if not samples.is_random:
        quantizer = quantizer.calibrated([{}], samples, progress)
    errors = layer_errors(quantizer, {}, tried_on, progress)
    total = sum(error.by(metric) for error in errors.values()) or 1.0
    rows = [
        SensitivityRow(
            layer.members[0].id if layer.members else -1,
            " + ".join(layer.module_names),
            layer.operator,
            precision_name(precision, quantizer.settings.kernels),
            error.snr,
            error.mse,
            error.kld,
            error.by(metric) / total,
        )
        for (layer, precision), error in errors.items()
    ]
    rows.sort(key=lambda row: -row.share)

    source = quantizer.open_source()
    expected = ((batch, source.run(batch.inputs)) for batch in tried_on.batches())
    snr = OutputError.of(Fidelity.of(quantizer.open_mix({}), expected)).snr
    state = f"The quantized model is {'ruined, ' if snr < RUINED_BELOW_DB else ''}at {snr:.1f} dB."
    culprit, finding = describe_culprit(rows)
    return Sensitivity(snr, len(tried_on), culprit, f"{state} {finding}", rows)


def describe_culprit(ranked: Sequence[SensitivityRow], place: str = "") -> tuple[str | None, str]:
    """The module that causes most of the error, if one does, and a sentence about it. `place` is where rules go."""
    worst = ranked[0]
    if worst.share <= 0.5 or len(ranked) == 1:
        return None, f"No module causes more than {worst.share:.0%} of the error."
    advice = f'Leave it in float with `by_module: {{"{worst.id}": null}}`{place}.'
    return worst.name, f"{worst.name} causes {worst.share:.0%} of the error. {advice}"


def likely_cause(quantizer: Quantizer[AnyLayer], mix: Mix, samples: Samples, progress: Progress) -> str:
    """Why quantizing ruined a model on its own calibration samples, and what to try."""
    if cause := outlier_sample(samples):
        return cause
    try:
        errors = layer_errors(quantizer, mix, samples.take(_TRIED_SAMPLES), progress)
    except NothingQuantized:
        return CURE
    ranked = sorted(((error.noise, layer) for (layer, _), error in errors.items()), key=lambda each: -each[0])
    total = sum(noise for noise, _ in ranked)
    for count in range(1, _MOST_NAMED + 1):
        share = sum(noise for noise, _ in ranked[:count]) / (total or 1.0)
        layers = [layer for _, layer in ranked[:count]]
        if share >= _MOST_OF_THE_ERROR and all(layer.members for layer in layers):
            # Both factors of a pruned layer belong to one module.
            names = ", ".join(dict.fromkeys(name for layer in layers for name in layer.module_names))
            rules = ", ".join(dict.fromkeys(f'"{layer.members[0].id}": null' for layer in layers))
            return (
                f"The likely cause: {share:.0%} of the error comes from {names}. To leave that in float, write "
                f"`mixed_precision: {{by_module: {{{rules}}}}}` in this step's block of run.detail.yaml."
            )
    return f"The error is spread over many layers. {CURE}"
