"""What the FFN quantizer returns, and its main points in words."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from np_cli.quantize.graph.check import describe_check
from np_cli.summaries.ffn_quantize import FfnSummary


@dataclass(frozen=True)
class FfnResult:
    summary: FfnSummary
    warnings: list[str]
    ruined: Sequence[str]

    def highlights(self) -> list[str]:
        summary = self.summary
        lines = [
            f"FFNs: {_counted(summary.ffns)} ({summary.converted} converted)",
            f"Their inputs: {_counted(summary.inputs)}",
        ]
        if summary.residual_adds:
            carries = Counter(row.carry for row in summary.residual_adds if row.carry)
            norms = Counter(row.norm for row in summary.residual_adds if row.norm)
            lines.append(f"Residual stream: {_counted(carries)}; into its norms: {_counted(norms)}")
        lines += [f"{rule} matched {len(names)}" for rule, names in summary.rules.items()]
        return lines + (describe_check(summary.check) if summary.check else [])


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"
