"""The modules of all components in one ranking."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from np_cli.quantize.graph.sensitivity import Sensitivity, SensitivityRow
from np_cli.quantize.graph.settings import DamageMetric
from np_cli.quantize.graph.trials import Damage


@dataclass(frozen=True)
class ComponentRow(SensitivityRow):
    component: str


def rank_together(found: Mapping[str, Sensitivity], metric: DamageMetric) -> Sensitivity:
    """Its `snr` is that of the component that does most damage, with the others in float."""

    def damage(row: SensitivityRow) -> float:
        return Damage(10 ** (-row.snr / 10), row.mse, row.kld).by(metric)

    total = sum(damage(row) for each in found.values() for row in each.modules) or 1.0
    rows = [
        ComponentRow(**vars(replace(row, share=damage(row) / total)), component=name)
        for name, each in found.items()
        for row in each.modules
    ]
    rows.sort(key=lambda row: -row.share)
    worst, weakest = rows[0], min(found.values(), key=lambda each: each.snr)
    alone = ", ".join(f"{each.snr:.1f} dB with {name}" for name, each in found.items())
    verdict = f"With one component quantized, the pipeline's output is at {alone}. "
    if is_culprit := worst.share > 0.5 and len(rows) > 1:
        verdict += f"{worst.name} does {worst.share:.0%} of the damage. Leave it in float under "
        verdict += f'`components.{worst.component}.mixed_precision`, with `by_module: {{"{worst.id}": null}}`.'
    else:
        verdict += f"No module does more than {worst.share:.0%} of the damage."
    return Sensitivity(weakest.snr, weakest.samples, worst.name if is_culprit else None, verdict, list(rows))
