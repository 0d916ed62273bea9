"""A sweep: its Pareto front, and each trial."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from np_cli.config.measures import INPUT_MODEL
from np_cli.report.cards import leading_metric
from np_cli.report.charts import Axis, Colour, Mark, Plot, Point, Series
from np_cli.report.model import Report, Status, TrialReport
from np_cli.report.sections.blocks import Beside, Block, Figure, Folded, Paragraph, StatusBox
from np_cli.report.tables import headline, measurement_tables, report_tables
from np_cli.report.trials import LATENCY, SIZE, Objective, contest_tables, objectives, show_settings, trial_table
from np_cli.report.winner import winner_lines

_COSTS = {LATENCY: ("Median latency, ms", 1), SIZE: ("Size, MB", 1e-6)}
_GROUPS = (
    ("Dominated", Mark.DOT, Colour.GREY),
    ("Not met", Mark.CROSS, Colour.RED),
    ("Front", Mark.DOT, Colour.BLUE),
    ("Winner", Mark.RING, Colour.ORANGE),
    ("Input model", Mark.SQUARE, Colour.INK),
)
_MOST_NUMBERED = 24  # beyond this, only the trials on a plot's own edge have their numbers
_MOST_FIGURES = 4
_MOST_UNFOLDED = 12

Measured = Sequence[tuple[TrialReport, Mapping[str, Objective]]]


def winner_blocks(report: Report) -> Iterator[Block]:
    if winner := report.winning_trial():
        yield from map(Paragraph, winner_lines(report))
        yield from measurement_tables(winner)


def front_blocks(report: Report) -> Iterator[Block]:
    if not report.trials:
        return
    measured = [(trial, objectives(trial)) for trial in report.trials]
    winner = report.winner.trial if report.winner else None
    figures = list(filter(None, (_figure(measured, x, y, winner) for x, y in _pairs(measured))))[:_MOST_FIGURES]
    if figures:
        yield Paragraph(
            "A trial is on the front if no other is as good in every measure of the table, and better in one. "
            "A plot shows two of the measures, so a trial of the front may look dominated in it."
        )
        yield Beside(figures)
    if report.names_winner:
        yield from contest_tables(report)
        return
    table, front = replace(trial_table(report.trials), title=""), [trial for trial in report.trials if trial.pareto]
    if front and len(report.trials) > _MOST_NUMBERED:
        yield replace(trial_table(front), title="On the front")
        yield Folded(f"All {len(report.trials)} trials", [table])
    else:
        yield table


def trial_blocks(report: Report) -> Iterator[Block]:
    if report.trials:
        yield Paragraph("For one trial's whole page: `np report --trial N --format html > trial.html`")
    boxes = list(map(_status_box, report.trials))
    yield from boxes if len(boxes) <= _MOST_UNFOLDED else [Folded(f"All {len(boxes)} trials", boxes)]


def _status_box(trial: TrialReport) -> StatusBox:
    lines = [show_settings(trial), trial.lost or trial.error or headline(trial), *(() if trial.lost else trial.unmet())]
    details = [Folded("Steps and results", report_tables(trial))]
    return StatusBox(f"Trial {trial.trial}", trial.status, "on the Pareto front" * trial.pareto, lines, details)


def _pairs(measured: Measured) -> list[tuple[str, str]]:
    """Each cost against the leading metric and then the others; with no metric, against each other."""
    names = list(dict.fromkeys(name for _, own in measured for name in own))
    costs, metrics = [name for name in _COSTS if name in names], [name for name in names if name not in _COSTS]
    leading = leading_metric([metric for trial, _ in measured for metric in trial.overall_metrics()])
    metrics.sort(key=lambda name: (name != (leading and leading.label), name not in ("SNR", "KLD")))
    pairs = [(cost, metric) for metric in metrics for cost in costs]
    return pairs or list(pairwise(costs or metrics))


def _figure(measured: Measured, x: str, y: str, winner: int | None) -> Figure | None:
    drawn = [(trial, own[x], own[y]) for trial, own in measured if _has_place(own.get(x)) and _has_place(own.get(y))]
    if not drawn:
        return None
    (x_label, x_scale), (y_label, y_scale) = _axis(x), _axis(y)
    edge, groups = list[Point](), defaultdict[str, list[Point]](list)
    is_few, best = len(drawn) <= _MOST_NUMBERED, math.inf
    for trial, across, up in sorted(drawn, key=lambda each: (each[1].cost, each[2].cost)):
        point = Point((across.value or 0) * x_scale, (up.value or 0) * y_scale)
        if is_on_edge := trial.pareto and (up.cost or 0) < best:
            edge, best = [*edge, point], up.cost or 0
        group = "Front" if trial.pareto else "Dominated" if trial.status is Status.SUCCEEDED else "Not met"
        note = str(trial.trial) * (is_few or is_on_edge)
        groups[group].append(replace(point, note=note, span=up.span if is_few else None))
        groups["Winner"] += [point] * (trial.trial == winner)
    _, across, up = drawn[0]
    shares_input = len({trial.checkpoints[INPUT_MODEL].key for trial, _, _ in drawn}) == 1
    if shares_input and across.source is not None and up.source is not None:
        groups["Input model"].append(Point(across.source * x_scale, up.source * y_scale))
    series = [Series("", Mark.STAIRS, Colour.BLUE, edge), *(Series(*each, groups[each[0]]) for each in _GROUPS)]
    better = f"{'right' if across.higher_is_better else 'left'} and {'up' if up.higher_is_better else 'down'}"
    bars = " Bars are 95% intervals of the change." * bool(is_few and up.span)
    return Figure(Plot(Axis(x_label), Axis(y_label), series), f"Better is {better}.{bars}")


def _has_place(objective: Objective | None) -> bool:
    return objective is not None and objective.cost is not None and math.isfinite(objective.cost)


def _axis(name: str) -> tuple[str, float]:
    """Its label, and the factor into the label's unit."""
    return _COSTS.get(name, (name + ", dB" * name.endswith("SNR"), 1))
