"""What a few samples can tell apart."""

import math
from collections.abc import Iterator

from np_cli.config.recipe import Recipe
from np_cli.measure.metrics import Metric, judge
from np_cli.report.model import MetricReport, Report


def doubts(recipe: Recipe, report: Report) -> Iterator[str]:
    """Where a trial meets a requirement by what may be luck. Of many trials on few samples, some will."""
    for asked, found in zip(recipe.evaluations, report.evaluate, strict=True):
        divergence = next((each.value for each in found.metrics if each.name == Metric.KLD), None)
        for required in asked.requirements:
            for metric in (each for each in found.metrics if each.name == required.metric):
                expected = _expected(metric, divergence)
                if not judge(required.limit.on(required.metric), expected, metric.source_value, metric.is_score).met:
                    yield (
                        f"Its {metric.label} of {metric.value:.4g} on {metric.samples} samples may be luck: "
                        f"on others, np estimates {expected:.4g}."
                    )


def lack_of_samples(report: Report) -> str | None:
    """Advice, if every requirement that a trial missed lies inside the interval of its measurement."""
    missed = [
        (metric, verdict.threshold)
        for entry in report.evaluate
        for verdict in entry.requirements
        for metric in entry.metrics
        if not verdict.met and metric.name == verdict.name
    ]

    def is_within_reach(metric: MetricReport, threshold: float | None) -> bool:
        ends, source = metric.difference_interval, metric.source_value
        return bool(ends and source is not None and threshold is not None and ends[0] <= threshold - source <= ends[1])

    if not missed or not all(is_within_reach(*each) and not each[0].near_chance for each in missed):
        return None
    return f"On {missed[0][0].samples} samples, its miss may be chance. Give more data, or allow a larger drop."


def _expected(metric: MetricReport, divergence: float | None) -> float | None:
    if metric.estimate is not None:
        return metric.estimate
    if metric.value is not None and metric.value_interval and not metric.difference_interval:
        return (metric.value + metric.value_interval[not metric.is_score]) / 2
    if metric.value is None or metric.source_value is None or not metric.difference_interval:
        return metric.value
    worst = metric.source_value + metric.difference_interval[not metric.is_score]
    if Metric(metric.name).counts_decisions and divergence is not None:
        # Under small noise, a calibrated classifier loses half of the KLD in accuracy. Few samples measure that well.
        return min(metric.value, max(worst, metric.source_value - divergence / 2))
    return (metric.value + worst) / 2  # about one standard error


def error_of(report: Report) -> float:
    """Less is more faithful. Accuracy comes last, since on a few samples it is mostly chance."""
    rank = {Metric.KLD: 0, Metric.SNR: 1}
    metrics = sorted(report.overall_metrics(), key=lambda each: rank.get(Metric(each.name), len(rank)))
    if not metrics or metrics[0].value is None:
        return math.inf
    return -metrics[0].value if metrics[0].is_score else metrics[0].value
