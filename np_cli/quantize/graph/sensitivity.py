"""Ranking modules by the damage that quantizing each does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from np_cli.data.samples import Samples
from np_cli.errors import InputError
from np_cli.models.fidelity import Fidelity
from np_cli.models.quality import RUINED_BELOW_DB
from np_cli.models.session import Runnable
from np_cli.progress import Progress
from np_cli.quantize.graph.kernels import Assignments
from np_cli.quantize.graph.observe import open_session
from np_cli.quantize.graph.precision import precision_name
from np_cli.quantize.graph.quantizer import Quantizer
from np_cli.quantize.graph.settings import DamageMetric, KernelSupport
from np_cli.quantize.graph.trials import AnyUnit, Damage, Options, Trial, measure_damage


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
    share: float  # of all modules' damage


@dataclass(frozen=True)
class Sensitivity:
    snr: float  # with every module quantized
    samples: int
    culprit: str | None  # the module that does more damage than all the others together
    verdict: str
    modules: list[SensitivityRow]


def rank_modules(
    quantizer: Quantizer, samples: Samples, metric: DamageMetric, device: str, progress: Progress
) -> Sensitivity:
    damages = measure_damage(
        quantizer, own_precisions(quantizer.layers, quantizer.assign({})), samples, device, progress
    )
    original, whole = open_session(quantizer.model, device), open_session(quantizer.build({}), device)
    return rank_damages(damages, metric, original, whole, samples)


def own_precisions(layers: Sequence[AnyUnit], assigned: Assignments) -> Options[AnyUnit]:
    options = {each: [assigned[each.key].precision] for each in layers if each.weight and assigned[each.key].precision}
    if not options:
        raise NothingQuantized("These settings quantize no module.", "`np modules ls` shows why.")
    return options


def rank_damages(
    damages: Mapping[Trial[AnyUnit], Damage],
    metric: DamageMetric,
    original: Runnable,
    whole: Runnable,
    samples: Samples,
) -> Sensitivity:
    """`whole` has every module quantized."""
    total = sum(damage.by(metric) for damage in damages.values()) or 1.0
    rows = [
        SensitivityRow(
            layer.members[0].id if layer.members else -1,
            " + ".join(layer.module_names),
            layer.operator,
            precision_name(precision, KernelSupport()),
            damage.snr,
            damage.mse,
            damage.kld,
            damage.by(metric) / total,
        )
        for (layer, precision), damage in damages.items()
    ]
    rows.sort(key=lambda row: -row.share)

    fidelity = Fidelity()
    for batch in samples.batches():
        fidelity.update(batch.judged(original.run(batch.inputs)), batch.judged(whole.run(batch.inputs)), batch)
    snr, worst = Damage.of(fidelity).snr, rows[0]
    state = f"The quantized model is {'badly damaged, ' * (snr < RUINED_BELOW_DB)}at {snr:.1f} dB."
    if worst.share > 0.5 and len(rows) > 1:
        advice = f'Leave it in float with `by_module: {{"{worst.id}": null}}`.'
        return Sensitivity(
            snr, len(samples), worst.name, f"{state} {worst.name} does {worst.share:.0%} of the damage. {advice}", rows
        )
    return Sensitivity(
        snr, len(samples), None, f"{state} No module does more than {worst.share:.0%} of the damage.", rows
    )
