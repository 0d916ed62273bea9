"""The summary of graph_prune."""

from dataclasses import dataclass

from np_cli.summaries.graph_quantize import BudgetReport, OutputCheck


@dataclass(frozen=True)
class PrunedLayer:
    id: int | None  # of the module that reads the units, is factored, or ends the attention before a merge
    name: str
    method: str
    before: int  # neurons, heads, channels or tokens; for `low_rank`, the highest rank that the layer can have
    after: int


@dataclass(frozen=True)
class CurvePoint:
    """One plan, as it was measured on samples that it was not fitted to, after any quantizing that follows."""

    kept: float  # the share of the multiply-adds
    speedup: float  # over the unpruned model
    metrics: dict[str, float | None]  # against the step's input
    chosen: bool


@dataclass(frozen=True)
class PruneSummary:
    kept: float
    multiply_adds: int  # of the step's input, on an average calibration sample
    fitted_samples: int
    curve_samples: int
    scheme: str | None  # of the quantizing that follows
    layers: list[PrunedLayer]
    curve: list[CurvePoint]
    budget: BudgetReport | None
    check: OutputCheck
