"""Time by operator, before and after."""

from collections.abc import Iterator, Mapping, Sequence

from np_cli.config.measures import INPUT_MODEL
from np_cli.models.session import OperatorTime
from np_cli.report.charts import Bars, Colour
from np_cli.report.model import Report, target_of
from np_cli.report.sections.blocks import Beside, Block, Figure, Folded, Heading, Paragraph
from np_cli.report.tables import Table, show_milliseconds

_MOST_BARS = 8


def operator_blocks(report: Report) -> Iterator[Block]:
    traced = {entry.model: entry.operators for entry in report.profile if entry.operators}
    if traced:
        yield Paragraph(
            "The runtime's own kernels, after its fusions, on one scale. They are traced apart from the timed runs, "
            "so their sum is not the latency."
        )
    elif report.profile and (target := target_of(report)) and target.graphs and target.graphs.programs:
        yield Paragraph(
            f"The runtime does not time single operators inside the parts that it delegates to {target.title}."
        )
    for part in dict.fromkeys(each.part for times in traced.values() for each in times):
        own = {model: [each for each in times if each.part == part] for model, times in traced.items()}
        yield from [Heading(part[:1].upper() + part[1:])] if part else ()
        yield from _part_blocks({model: times for model, times in own.items() if times})


def _part_blocks(traced: Mapping[str, Sequence[OperatorTime]]) -> Iterator[Block]:
    bars = {model: _bars(times) for model, times in traced.items()}
    longest, count = max(value for own in bars.values() for _, value in own), max(map(len, bars.values()))
    figures, tables = list[Block](), list[Block]()
    for model, times in traced.items():
        total = sum(each.milliseconds for each in times)
        colour = Colour.GREY if model == INPUT_MODEL and len(traced) > 1 else Colour.BLUE
        chart = Bars("Milliseconds", [*bars[model], *[("", 0)] * (count - len(bars[model]))], colour, longest)
        figures.append(Figure(chart, "", f"{model}: {show_milliseconds(total)}"))
        rows = []
        for each in times:
            share = each.milliseconds / (total or 1)
            rows.append((each.operator, f"{each.calls:,}", show_milliseconds(each.milliseconds), f"{share:.1%}"))
        tables.append(Table(model, ("Operator", "Calls", "Time", "Share"), rows))
    yield Beside(figures)
    yield Folded("Every operator, with its calls", [Beside(tables)])


def _bars(times: Sequence[OperatorTime]) -> list[tuple[str, float]]:
    bars = sorted(((each.operator, each.milliseconds) for each in times), key=lambda bar: -bar[1])
    if len(bars) <= _MOST_BARS:
        return bars
    rest = bars[_MOST_BARS - 1 :]
    return [*bars[: _MOST_BARS - 1], (f"{len(rest)} others", sum(value for _, value in rest))]
