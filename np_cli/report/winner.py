"""A sweep's winner in a few plain lines."""

import math
from collections.abc import Iterator

from np_cli.measure.metrics import Metric
from np_cli.report.cards import leading_metric
from np_cli.report.model import MetricReport, Report, TrialReport
from np_cli.report.tables import (
    show_bytes,
    show_change,
    show_interval,
    show_metric,
    show_milliseconds,
    show_ratio,
    show_samples,
)
from np_cli.report.trials import short_settings

_SHARES = (Metric.AGREEMENT, Metric.TEXT_AGREEMENT)
_Z = 1.96


def winner_lines(report: Report) -> Iterator[str]:
    if not (report.winner and (winner := report.winning_trial())):
        return
    yield f"Chose trial {winner.trial}: {short_settings(winner)}."
    if gains := list(_gains(winner)):
        yield f"It is {' and '.join(gains)}."
    metrics = winner.overall_metrics()
    required = {each.name for entry in winner.evaluate for each in entry.requirements}
    unseen = " that played no part in the choice" * report.winner.confirmed
    for metric in [each for each in metrics if each.name in required] or filter(None, [leading_metric(metrics)]):
        samples = show_samples([metric])
        yield f"{_loss(metric)}, on {samples}{' samples' * samples.isdecimal()}{unseen}."
    yield from report.winner.notes


def _gains(winner: TrialReport) -> Iterator[str]:
    if (pair := winner.before_and_after()) and not pair[1].emulated:
        before, after = (each.latency_ms.median for each in pair)
        times = f"{show_milliseconds(after)}, against {show_milliseconds(before)} in {pair[0].runtime}"
        yield f"{_ratio(before, after, 'faster', 'slower', 'as fast')} ({times})"
    if sizes := winner.sizes():
        old, new = map(show_bytes, sizes)
        yield f"{_ratio(*sizes, 'smaller', 'larger', 'as large')} ({new}, against {old})"


def _ratio(before: float, after: float, less: str, more: str, same: str) -> str:
    return show_ratio(before, after, less, more).replace("the same", same)


def _loss(metric: MetricReport) -> str:
    value = show_metric(metric, metric.value)
    if metric.value is not None and metric.source_value is not None:
        return (
            f"{metric.label} goes from {show_metric(metric, metric.source_value)} to {value}, by {show_change(metric)}"
        )
    ends = metric.value_interval
    if not ends and metric.name in _SHARES and metric.value is not None:
        ends = wilson_interval(metric.value, metric.samples)
    return f"{metric.label} against the input model is {value} {show_interval(metric, ends) if ends else ''}".rstrip()


def wilson_interval(share: float, samples: int) -> tuple[float, float]:
    """A sample of many decisions counts as one, which errs on the wide side."""
    weight = _Z**2 / samples
    middle = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return max(middle - reach, 0.0), min(middle + reach, 1.0)
