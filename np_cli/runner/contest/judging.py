"""What a few samples can tell apart."""

import math
from collections.abc import Iterator

from np_cli.config.recipe import Recipe
from np_cli.measure.metrics import Metric, judge
from np_cli.report.model import EvaluationReport, MetricReport, Report

_ACCURACY_A_NAT = 0.5  # that a calibrated classifier loses under small noise
_SPREAD = 2.0  # of one sample's KLD, as a multiple of the mean; a few samples' own spread would understate it
_ONE = 1 + 1e-9  # in spite of rounding


def doubts(recipe: Recipe, report: Report) -> Iterator[str]:
    """Where a trial meets a requirement by what may be luck. Of many trials on few samples, some will."""
    for asked, found in zip(recipe.evaluations, report.evaluate, strict=True):
        for required in asked.requirements:
            limit = required.limit.on(required.metric)
            for metric in (each for each in found.metrics if each.name == required.metric):
                expected = _expected(metric, _divergence(found))
                verdicts = (
                    judge(limit, each, metric.source_value, metric.is_score) for each in (metric.value, expected)
                )
                if [each.met for each in verdicts] == [True, False]:
                    yield (
                        f"Its {metric.label} of {metric.value:.4g} on {metric.samples} samples may be luck: "
                        f"on others, np estimates {expected:.4g}."
                    )


def lack_of_samples(report: Report) -> str | None:
    """Advice, if every requirement that a trial missed lies inside the interval of its measurement."""
    missed = list(_misses(report))
    if not missed or not all(_is_within_reach(metric, allowed) for _, metric, allowed in missed):
        return None
    return f"On {missed[0][1].samples} samples, its miss may be chance. Give more data, or allow a larger drop."


def is_unlucky(report: Report) -> bool:
    """Whether it missed only by a few changed answers, where its KLD says that it loses less than is allowed."""

    def is_excused(entry: EvaluationReport, metric: MetricReport, allowed: float | None) -> bool:
        divergence = _divergence(entry)
        if allowed is None or divergence is None or not Metric(metric.name).counts_decisions:
            return False
        return _is_within_reach(metric, allowed) and allowed <= -_likely_loss(divergence, metric.samples)

    missed = list(_misses(report))
    return 0 < len(missed) == len(report.unmet()) and all(is_excused(*each) for each in missed)


def misses_by_one_sample(report: Report) -> bool:
    """Whether one more right sample would meet each requirement that it missed."""
    return all(
        allowed is not None and (metric.value or 0) - (metric.source_value or 0) + _ONE / metric.samples >= allowed
        for _, metric, allowed in _misses(report)
    )


def _misses(report: Report) -> Iterator[tuple[EvaluationReport, MetricReport, float | None]]:
    """Each with the change from the source's value that was allowed."""
    for entry in report.evaluate:
        for verdict in (each for each in entry.requirements if not each.met):
            for metric in (each for each in entry.metrics if each.name == verdict.name):
                limit, source = verdict.threshold, metric.source_value
                yield entry, metric, None if limit is None or source is None else limit - source


def _is_within_reach(metric: MetricReport, allowed: float | None) -> bool:
    ends = metric.difference_interval
    return bool(ends and allowed is not None and ends[0] <= allowed <= ends[1] and not metric.near_chance)


def _divergence(entry: EvaluationReport) -> float | None:
    return next((each.value for each in entry.metrics if each.name == Metric.KLD), None)


def _likely_loss(divergence: float, samples: int) -> float:
    """Of accuracy, with one standard error of the KLD to spare."""
    return _ACCURACY_A_NAT * divergence * (1 + _SPREAD / math.sqrt(samples))


def _expected(metric: MetricReport, divergence: float | None) -> float | None:
    if metric.estimate is not None:
        return metric.estimate
    if metric.value is not None and metric.value_interval and not metric.difference_interval:
        return (metric.value + metric.value_interval[not metric.is_score]) / 2
    if metric.value is None or metric.source_value is None or not metric.difference_interval:
        return metric.value
    worst = metric.source_value + metric.difference_interval[not metric.is_score]
    if Metric(metric.name).counts_decisions and divergence is not None:
        return min(metric.value, max(worst, metric.source_value - _likely_loss(divergence, metric.samples)))
    return (metric.value + worst) / 2  # about one standard error


def error_of(report: Report) -> float:
    """Less is more faithful. Accuracy comes last, since on a few samples it is mostly chance."""
    rank = {Metric.KLD: 0, Metric.SNR: 1}
    metrics = sorted(report.overall_metrics(), key=lambda each: rank.get(Metric(each.name), len(rank)))
    if not metrics or metrics[0].value is None:
        return math.inf
    return -metrics[0].value if metrics[0].is_score else metrics[0].value


def faults(report: Report) -> str:
    """Without the places in run.yaml, which are the same for every trial."""
    verdicts = [f"{each.message}." for entry in report.evaluate for each in entry.requirements if not each.met]
    return " ".join(verdicts or report.unmet()[:1])
