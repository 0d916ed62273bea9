"""A sweep: its Pareto front, and each trial."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from np_cli.config.measures import INPUT_MODEL
from np_cli.report.cards import leading_metric
from np_cli.report.charts import Axis, Colour, Mark, Plot, Point, Series
from np_cli.report.model import Report, Status, TrialReport
from np_cli.report.sections.blocks import Beside, Block, Figure, Folded, Stage, Text
from np_cli.report.tables import headline, report_tables
from np_cli.report.trials import LATENCY, SIZE, Objective, objectives, show_settings, trial_table

_COSTS = {LATENCY: ("Median latency, ms", 1), SIZE: ("Size, MB", 1e-6)}
_MOST_NUMBERED = 24  # beyond this, only the front's trials have their numbers
_MOST_FIGURES = 4
_MOST_UNFOLDED = 12

Measured = Sequence[tuple[TrialReport, Mapping[str, Objective]]]


def front_blocks(report: Report) -> Iterator[Block]:
    if not report.trials:
        return
    measured = [(trial, objectives(trial)) for trial in report.trials]
    figures = list(filter(None, (_figure(measured, x, y) for x, y in _pairs(measured))))[:_MOST_FIGURES]
    if figures:
        yield Text(
            "A trial is on the front if no other is as good in every measure of the table, and better in one. "
            "A plot shows two of the measures, so a trial of the front may look beaten in it."
        )
        yield Beside(figures)
    yield replace(trial_table(report.trials), title="")


def trial_blocks(report: Report) -> Iterator[Block]:
    if report.trials:
        yield Text("For one trial's whole page: `np report --trial N --format html > trial.html`")
    stages = list(map(_stage, report.trials))
    yield from stages if len(stages) <= _MOST_UNFOLDED else [Folded(f"All {len(stages)} trials", stages)]


def _stage(trial: TrialReport) -> Stage:
    lines = [show_settings(trial), trial.error or headline(trial), *trial.unmet()]
    details = [Folded("Steps and results", report_tables(trial))]
    return Stage(f"Trial {trial.trial}", trial.status, "on the Pareto front" * trial.pareto, lines, details)


def _pairs(measured: Measured) -> list[tuple[str, str]]:
    """Each cost against the leading metric and then the others; with no metric, against each other."""
    names = list(dict.fromkeys(name for _, own in measured for name in own))
    costs, metrics = [name for name in _COSTS if name in names], [name for name in names if name not in _COSTS]
    leading = leading_metric([metric for trial, _ in measured for metric in trial.overall_metrics()])
    metrics.sort(key=lambda name: (name != (leading and leading.label), name not in ("SNR", "KLD")))
    pairs = [(cost, metric) for metric in metrics for cost in costs]
    return pairs or [(first, second) for first, second in zip(costs or metrics, (costs or metrics)[1:], strict=False)]


def _figure(measured: Measured, x: str, y: str) -> Figure | None:
    def place(name: str, objective: Objective) -> float:
        return (objective.value or 0) * _COSTS.get(name, ("", 1))[1]

    def is_drawn(objective: Objective | None) -> bool:
        return objective is not None and objective.cost is not None and math.isfinite(objective.cost)

    drawn = [(trial, own) for trial, own in measured if is_drawn(own.get(x)) and is_drawn(own.get(y))]
    if not drawn:
        return None
    points = {
        trial.trial: Point(
            place(x, own[x]), place(y, own[y]), span=own[y].span if len(drawn) <= _MOST_NUMBERED else None
        )
        for trial, own in drawn
    }

    def numbered(trials: Iterator[TrialReport]) -> list[Point]:
        return [
            replace(points[each.trial], note=str(each.trial) * (each.pareto or len(drawn) <= _MOST_NUMBERED))
            for each in trials
        ]

    edge, best = [], math.inf
    for trial, own in sorted(drawn, key=lambda pair: (pair[1][x].cost, pair[1][y].cost)):
        if trial.pareto and (cost := own[y].cost or 0) < best:
            edge, best = [*edge, replace(points[trial.trial], span=None)], cost
    others = [trial for trial, _ in drawn if not trial.pareto]
    series = [
        Series("", Mark.STAIRS, Colour.BLUE, edge),
        Series("Front", Mark.DOT, Colour.BLUE, numbered(trial for trial, _ in drawn if trial.pareto)),
        Series("Beaten", Mark.DOT, Colour.GREY, numbered(t for t in others if t.status is Status.SUCCEEDED)),
        Series("Not met", Mark.CROSS, Colour.RED, numbered(t for t in others if t.status is not Status.SUCCEEDED)),
        Series("Input model", Mark.SQUARE, Colour.INK, _input_point(measured, x, y)),
    ]
    axes = [Axis(_COSTS[name][0] if name in _COSTS else name + ", dB" * name.endswith("SNR")) for name in (x, y)]
    better = "up" if drawn[0][1][y].higher_is_better else "down"
    intervals = " Bars are 95% intervals." * any(point.span for point in points.values())
    side = "right" if drawn[0][1][x].higher_is_better else "left"
    return Figure(Plot(axes[0], axes[1], series), f"Better is {side} and {better}.{intervals}")


def _input_point(measured: Measured, x: str, y: str) -> list[Point]:
    """Only where the trials share one input."""
    trials = [trial for trial, own in measured if x in own and y in own]
    if len({trial.checkpoints[INPUT_MODEL].key for trial in trials}) > 1:
        return []
    own = next(own for trial, own in measured if trial is trials[0])
    before = [own[name].source and (own[name].source or 0) * _COSTS.get(name, ("", 1))[1] for name in (x, y)]
    return [Point(before[0], before[1])] if before[0] is not None and before[1] is not None else []
