"""The settings of graph_prune."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from np_cli.config.declaration import Settings
from np_cli.config.measures import Limits, limit_errors
from np_cli.config.steps.kind import Budget, CalibrationNeed, Resolved, StepKind
from np_cli.config.values import SampleCount
from np_cli.data.descriptions import ALL_SAMPLES
from np_cli.errors import SettingError
from np_cli.optimize.settings import OptimizeSettings
from np_cli.prune.settings import Method, PruneSettings, Quantizing
from np_cli.quantize.graph.settings import QuantizeSettings

_SAY_HOW_MUCH = "Write `keep: 0.7` for that share of the multiply-adds, or `budget: {AGREEMENT: 0.98}`."


class PruneChoices(Settings):
    keep: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="The share of the multiply-adds that stays, unless a `budget` takes its place.",
    )
    budget: Limits | None = Field(
        default=None, description="In place of `keep`, the fastest model within limits such as {AGREEMENT: 0.98}."
    )


class Methods(Settings):
    neurons: bool = Field(default=True, description="Removes the neurons of FFNs.")
    heads: bool = Field(default=True, description="Removes attention heads.")
    channels: bool = Field(default=True, description="Removes the channels between two convolutions.")
    low_rank: bool = Field(default=True, description="Replaces a convolution or a linear layer by two thinner ones.")
    tokens: bool = Field(default=True, description="Merges similar tokens, where their number is fixed.")


class PruneCalibration(Settings):
    num_samples: SampleCount = Field(default=ALL_SAMPLES, description="Calibration samples to use; -1 is all.")


class PruneParameters(Settings):
    calibration: PruneCalibration = Field(default_factory=PruneCalibration)


class PruneDetail(Settings):
    methods: Methods = Field(default_factory=Methods)
    parameters: PruneParameters = Field(default_factory=PruneParameters)


def _resolve(choices: PruneChoices, detail: PruneDetail, target: str) -> Resolved[PruneSettings]:
    limits = tuple(limit.on(metric) for metric, limit in (choices.budget or {}).items())
    methods = tuple(method for method in Method if getattr(detail.methods, method))
    errors = [error for limit in limits for error in limit_errors(limit, ("budget", limit.metric))]
    if choices.keep is None and not limits:
        errors.append(SettingError("`graph_prune` does not say how much to prune.", _SAY_HOW_MUCH, key=("keep",)))
    if choices.keep is not None and limits:
        errors.append(SettingError("Both `keep` and `budget` say how much to prune.", "Remove one.", key=("keep",)))
    if not methods:
        errors.append(SettingError("Every method is switched off.", "Switch one on.", key=("methods",)))
    return Resolved(
        PruneSettings(choices.keep, limits, methods),
        CalibrationNeed("budget" if limits else "keep", "remove the step"),
        detail.parameters.calibration.num_samples,
        errors=errors,
        budget=Budget(("budget",), any(limit.metric.needs_labels for limit in limits)) if limits else None,
    )


def _before(settings: PruneSettings, later: Sequence[Resolved[Any]]) -> PruneSettings:
    """Plans are timed and judged as the quantizing that follows will leave them."""
    lossy = [each for each in later if not isinstance(each.settings, OptimizeSettings)]
    first = lossy[0] if lossy and isinstance(lossy[0].settings, QuantizeSettings) else None
    if settings.budget and lossy and (first is None or first.settings.automatic or lossy[1:]):
        problem = "A budget covers what follows it only if that is one `graph_quantize`, with no search of its own."
        raise SettingError(
            problem, "Write `keep` in its place, and `require` the metric under `evaluate`.", key=("budget",)
        )
    return replace(settings, quantizing=Quantizing(first.settings, first.num_samples) if first else None)


GRAPH_PRUNE = StepKind(
    name="graph_prune",
    short_name="gp",
    about="Removes the work that matters least, with no training. It changes what the model computes.",
    choices=PruneChoices,
    detail=PruneDetail,
    resolve=_resolve,
    defaults=lambda choices, target: {},
    before=_before,
    is_timed=True,
    depends_on_target=True,
    uses_batch_size=False,
    first_choices=lambda has_data, target: {"keep": "0.7"},
)
