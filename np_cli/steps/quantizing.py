"""What graph_quantize's adapters share, whichever kind of model they serve."""

from typing import Protocol

from np_cli.data.samples import Samples
from np_cli.errors import SettingError
from np_cli.quantize.graph.pipeline import (
    LeftInFloat,
)
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.search.graph.automatic import AutomaticReport
from np_cli.steps.jobs import StepJob
from np_cli.steps.samples import random_data, step_samples


class Summarized(Protocol):
    @property
    def modules(self) -> dict[str, int]: ...
    @property
    def automatic(self) -> AutomaticReport | None: ...
    @property
    def left_in_float(self) -> list[LeftInFloat]: ...
    @property
    def rules(self) -> dict[str, list[str]]: ...


def quantizing_samples(job: StepJob[QuantizeSettings]) -> Samples:
    """With labels if the budget needs them, and random if there is no data."""
    samples = step_samples(job, labelled=any(limit.metric.needs_labels for limit in job.settings.budget))
    return samples or random_data(job.input_model)


def unmet_budget(automatic: AutomaticReport | None) -> list[str]:
    budget = automatic.budget if automatic else None
    return ["; ".join(budget.verdicts)] if budget and not budget.met else []


def refuse_windows(settings: QuantizeSettings) -> None:
    if settings.sequence_length is not None:
        fix = "Remove it. To shorten texts, give the model `preprocess: {max_length: ...}`."
        key = ("parameters", "calibration", "sequence_length")
        raise SettingError("`sequence_length` applies only to a language model.", fix, key=key)


def refuse_others_settings(settings: QuantizeSettings) -> None:
    """For one graph or program that is no language model."""
    refuse_windows(settings)
    refuse_components(settings)


def refuse_components(settings: QuantizeSettings) -> None:
    for component in settings.components:
        problem = f"The model is one graph, so it has no component `{component.name}`."
        raise SettingError(problem, "Move these settings up to the step.", key=("components", component.name))


def highlights(summary: Summarized) -> list[str]:
    def counted(counts: dict[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in counts.items())

    lines = [f"Modules: {counted(summary.modules) or 'none'}"]
    if summary.automatic:
        lines.append(f"The search chose {counted(summary.automatic.shares) or 'nothing'}")
        lines += (f"Budget: {text}" for text in (summary.automatic.budget.verdicts if summary.automatic.budget else ()))
    lines += (f"{len(group.modules)} left in float: {group.reason}" for group in summary.left_in_float)
    return lines + [f"{rule} matched {len(names)}" for rule, names in summary.rules.items()]
