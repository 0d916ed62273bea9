"""The modules of all components in one ranking."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from np_cli.quantize.graph.sensitivity import Sensitivity, SensitivityRow, describe_culprit
from np_cli.quantize.graph.settings import ErrorMetric
from np_cli.quantize.graph.trials import OutputError


@dataclass(frozen=True)
class ComponentRow(SensitivityRow):
    component: str


def rank_together(found: Mapping[str, Sensitivity], metric: ErrorMetric) -> Sensitivity:
    """Its `snr` is that of the component that causes most error, with the others in float."""

    def error(row: SensitivityRow) -> float:
        return OutputError(10 ** (-row.snr / 10), row.mse, row.kld).by(metric)

    total = sum(error(row) for each in found.values() for row in each.modules) or 1.0
    rows = [
        ComponentRow(**vars(replace(row, share=error(row) / total)), component=name)
        for name, each in found.items()
        for row in each.modules
    ]
    rows.sort(key=lambda row: -row.share)
    worst, weakest = rows[0], min(found.values(), key=lambda each: each.snr)
    alone = ", ".join(f"{each.snr:.1f} dB with {name}" for name, each in found.items())
    verdict = f"With one component quantized, the pipeline's output is at {alone}. "
    culprit, finding = describe_culprit(rows, f" under `components.{worst.component}.mixed_precision`")
    return Sensitivity(weakest.snr, weakest.samples, culprit, verdict + finding, list(rows))
