"""What each layer kept, and the curve of accuracy against speed."""

from collections.abc import Iterator

from np_cli.report.charts import Axis, Colour, Mark, Plot, Point, Series
from np_cli.report.model import Report
from np_cli.report.sections.blocks import Beside, Block, Figure, Heading, long_table
from np_cli.report.step_summaries import read_summary
from np_cli.report.tables import Table
from np_cli.report.text import counted
from np_cli.summaries.graph_prune import PruneSummary

_METHODS = {
    "neurons": ("Neurons", Colour.BLUE),
    "heads": ("Heads", Colour.ORANGE),
    "channels": ("Channels", Colour.BLUE),
    "low_rank": ("Rank", Colour.PURPLE),
    "tokens": ("Tokens", Colour.GREEN),
}


def pruning_blocks(report: Report) -> Iterator[Block]:
    for step in report.steps:
        if isinstance(summary := read_summary(step), PruneSummary):
            yield Heading(step.id)
            yield _kept(summary)
            rows = [(each.name, each.method, f"{each.before:,}", f"{each.after:,}") for each in summary.layers]
            table = Table("", ("Layer", "Method", "Before", "After"), rows)
            yield from long_table(f"All {counted(len(rows), 'choice')}", table)
            yield from (Beside([_curve(summary, metric) for metric in first.metrics]) for first in summary.curve[:1])


def _kept(summary: PruneSummary) -> Figure:
    places = {name: at for at, name in enumerate(dict.fromkeys(each.name for each in summary.layers))}
    series = []
    for method, (label, colour) in _METHODS.items():
        own = [each for each in summary.layers if each.method == method]
        if method == "low_rank":  # most layers stay whole, and would hide the others
            own = [each for each in own if each.after < each.before]
        points = [Point(places[each.name], 100 * each.after / each.before) for each in own]
        series += [Series("", Mark.LINE, colour, points)] * (method != "low_rank")
        series.append(Series(label, Mark.DOT, colour, points))
    plot = Plot(Axis("Layer, from the input on", is_count=True), Axis("Kept, %", limits=(-5, 105)), series, True)
    return Figure(plot, f"The model keeps {summary.kept:.1%} of its multiply-adds.", "What each layer kept")


def _curve(summary: PruneSummary, metric: str) -> Figure:
    known = [(each, value) for each in summary.curve if (value := each.metrics.get(metric)) is not None]
    known = [(each, value) for each, value in known if each.kept < 1 or summary.scheme or metric != "SNR"]  # exact
    points = [Point(each.speedup, value, f"{each.kept:.0%}") for each, value in known]
    chosen = [Point(each.speedup, value) for each, value in known if each.chosen]
    series = [
        Series("", Mark.LINE, Colour.BLUE, [Point(each.x, each.y) for each in points]),
        Series("Tried, with the share kept", Mark.DOT, Colour.BLUE, points),
        Series("Chosen", Mark.RING, Colour.ORANGE, chosen),
    ]
    plot = Plot(Axis("Speed over the unpruned model"), Axis(metric + ", dB" * (metric == "SNR")), series)
    samples = counted(summary.curve_samples, "calibration sample")
    return Figure(plot, f"Measured in {summary.scheme or 'float'}, on {samples} that no layer was fitted to.")
