"""What the FFN quantizer reports."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from np_cli.machine.instruction_set import InstructionSet
from np_cli.quantize.graph.check import describe_check
from np_cli.summaries.graph_quantize import OutputCheck


@dataclass(frozen=True)
class ResidualRow:
    name: str
    largest: float | None  # magnitude, measured or recorded
    carry: str | None  # the precision of each branch that it has
    norm: str | None


@dataclass(frozen=True)
class FfnSummary:
    ffns: dict[str, int]  # how many of those chosen have each precision
    converted: int  # the others had it already
    inputs: dict[str, int]  # the same for the activations that enter them
    residual_adds: list[ResidualRow]
    without_bias: int
    excluded_products: int
    rules: dict[str, list[str]]  # the FFNs that each rule matched
    calibration_samples: int
    instruction_set: InstructionSet
    external_data: bool
    check: OutputCheck | None

    def highlights(self) -> list[str]:
        lines = [
            f"FFNs: {_counted(self.ffns)} ({self.converted} converted)",
            f"Their inputs: {_counted(self.inputs)}",
        ]
        if self.residual_adds:
            carries = Counter(row.carry for row in self.residual_adds if row.carry)
            norms = Counter(row.norm for row in self.residual_adds if row.norm)
            lines.append(f"Residual stream: {_counted(carries)}; into its norms: {_counted(norms)}")
        lines += [f"{rule} matched {len(names)}" for rule, names in self.rules.items()]
        return lines + (describe_check(self.check) if self.check else [])


@dataclass(frozen=True)
class FfnResult:
    summary: FfnSummary
    warnings: list[str]
    ruined: Sequence[str]


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"
