"""Where the user's own `require` or budget takes the place of the default requirement, that no result is ruined."""

from collections.abc import Sequence

from np_cli.config.recipe import NamedModel, Recipe, Step
from np_cli.measure.metrics import judge
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.report.model import MetricReport


def is_accepted_in_step(recipe: Recipe, step: Step) -> bool:
    return step.resolved.budget is not None or _is_required(recipe, step.position)


def is_accepted_in_evaluation(
    recipe: Recipe, source: NamedModel, target: NamedModel, metrics: Sequence[MetricReport]
) -> bool:
    """Whether a `require` that spans the later model, or a budget, takes the default requirement's place.

    A budget was judged on calibration samples, so it does not count if the evaluation shows it to be missed.
    """
    first, last = sorted((source.position, target.position))
    if _is_required(recipe, last):
        return True
    return any(step.resolved.budget and not _misses_budget(step, metrics) for step in recipe.steps[first:last])


def _is_required(recipe: Recipe, position: int) -> bool:
    """Whether a `require` compares a model from before the step at this position with one from after it."""
    spans = (sorted((each.source.position, each.target.position)) for each in recipe.evaluations if each.requirements)
    return any(first < position <= last for first, last in spans)


def _misses_budget(step: Step, metrics: Sequence[MetricReport]) -> bool:
    settings = step.resolved.settings
    return any(
        not judge(limit, metric.value, metric.source_value).met
        for limit in (settings.budget if isinstance(settings, QuantizeSettings) else ())
        for metric in metrics
        if metric.name == limit.metric
    )
