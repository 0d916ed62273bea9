"""Error by layer, and the precision of each module."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, groupby, pairwise

from np_cli.report.charts import Axis, Colour, Mark, Plot, Point, Series
from np_cli.report.model import Report
from np_cli.report.sections.blocks import Beside, Block, Cell, Figure, Heading, PrecisionMap, Strip, Text, long_table
from np_cli.report.summaries import Module, Quantized, Search, last_view, summaries_of, view
from np_cli.report.tables import Table
from np_cli.report.text import counted

_PALETTE = (Colour.BLUE, Colour.ORANGE, Colour.GREEN, Colour.PURPLE, Colour.TEAL, Colour.PINK, Colour.OLIVE, Colour.RED)
_UNQUANTIZED = ("float", "native", "fp32", "float32")
_EXACT_DB = 100  # above this, a layer differs by float rounding alone, and would flatten the plot
_MOST_POINTS = 600
_MOST_STRIPS = 24
_MOST_CELLS = 96  # beyond this, a strip joins neighbours of one precision
_WORST = 8

Measured = Sequence[tuple[Module, float]]


def error_blocks(report: Report) -> Iterator[Block]:
    for title, step in _quantized(report):
        colours = _colours(step.modules)
        outputs = [(each, each.output_snr_db) for each in step.modules if each.output_snr_db is not None]
        weights = [(each, each.weight_snr_db) for each in step.modules if each.weight_snr_db is not None]
        blocks = list[Block]()
        if step.blocks:
            points = [Point(index, each.output_snr_db) for index, each in enumerate(step.blocks)]
            series = [Series("", mark, Colour.BLUE, points) for mark in (Mark.LINE, Mark.SPECK)]
            plot = Plot(Axis("Block", is_count=True), Axis("SNR of its output, dB"), series)
            rows = _falls([(each.name, each.output_snr_db) for each in step.blocks])
            caption = "Each block's output against the float model's, on the calibration data. Higher is better."
            blocks.append(_with_table(Figure(plot, caption), Table("Largest falls", ("Block", "SNR", "Fall"), rows)))
        if outputs := [(each, snr) for each, snr in outputs if snr < _EXACT_DB]:
            caption = (
                "Each layer's output against that of the step's input, on a few samples. It holds the error of the "
                "layers before it, so look for falls; `np analyze sensitivity` measures each module alone."
            )
            if report.configuration.get("target") == "xnnpack":
                caption += " These figures are emulated in PyTorch, with the same integers."
            figure = Figure(_by_precision(outputs, colours, "SNR of its output, dB", joined=True), caption)
            rows = _falls([(each.name, snr) for each, snr in outputs])
            blocks.append(_with_table(figure, Table("Largest falls", ("Layer", "SNR", "Fall"), rows)))
        if weights := [(each, snr) for each, snr in weights if snr < _EXACT_DB]:
            caption = "How far rounding moved each weight. An algorithm may move it further to keep the output."
            figure = Figure(_by_precision(weights, colours, "SNR of its weight, dB", joined=False), caption)
            rows = [(each.name, f"{snr:.1f} dB") for each, snr in sorted(weights, key=lambda pair: pair[1])[:_WORST]]
            blocks.append(_with_table(figure, Table("Most changed weights", ("Layer", "SNR"), rows)))
        yield from [Heading(title), *blocks] if blocks else ()


def precision_blocks(report: Report) -> Iterator[Block]:
    for title, step in _quantized(report):
        yield Heading(title)
        yield _map([each for each in step.modules if each.shape] or step.modules, _colours(step.modules))
        yield from long_table(f"All {counted(len(step.modules), 'module')}", _module_table(step.modules))
    if (search := last_view(Search, report)) and search.best:
        yield Heading("The chosen mix")
        yield Table("", ("Partition", "Mode"), list(search.best.modes.items()))
        if groups := [Module(name=name, precision=mode) for name, mode in search.best.overrides.items()]:
            yield Text("These groups depart from their partition's mode.")
            yield _map(sorted(groups, key=lambda each: _in_order(each.name)), _colours(groups))


def _quantized(report: Report) -> Iterator[tuple[str, Quantized]]:
    for step in report.steps:
        for title, summary in summaries_of(step):
            if found := view(Quantized, summary):
                yield title, found


def _colours(modules: Sequence[Module]) -> dict[str, Colour]:
    """The commonest precision is blue, and float is always grey."""
    ranked = [name for name, _ in Counter(each.precision for each in modules).most_common()]
    quantized = [name for name in ranked if name not in _UNQUANTIZED]
    return dict(zip(quantized, cycle(_PALETTE))) | {name: Colour.GREY for name in ranked if name in _UNQUANTIZED}


def _with_table(figure: Figure, table: Table) -> Block:
    return Beside([figure, table] if table.rows else [figure])


def _falls(snrs: Sequence[tuple[str, float]]) -> list[tuple[str, ...]]:
    falls = [(before - snr, name, snr) for (_, before), (name, snr) in pairwise(snrs) if snr < before - 0.05]
    return [(name, f"{snr:.1f} dB", f"{fall:.1f} dB") for fall, name, snr in sorted(falls, reverse=True)[:_WORST]]


def _by_precision(measured: Measured, colours: Mapping[str, Colour], label: str, *, joined: bool) -> Plot:
    """Of thousands of layers, the worst of each stretch."""
    stretch = math.ceil(len(measured) / _MOST_POINTS)
    places = [
        min(range(start, min(start + stretch, len(measured))), key=lambda index: measured[index][1])
        for start in range(0, len(measured), stretch)
    ]
    points = {index: Point(index, measured[index][1]) for index in places}
    series = [Series("", Mark.LINE, Colour.LINE, list(points.values()))] if joined else []
    mark = Mark.DOT if len(points) < 30 else Mark.SPECK
    for precision, colour in colours.items():
        own = [point for index, point in points.items() if measured[index][0].precision == precision]
        series.append(Series(precision, mark, colour, own))
    order = f"Layer, the worst of each {stretch}" if stretch > 1 else "Layer, in the model's order"
    return Plot(Axis(order, is_count=True), Axis(label), series)


def _map(modules: Sequence[Module], colours: Mapping[str, Colour]) -> PrecisionMap:
    counts, weights = Counter(each.precision for each in modules), Counter[str]()
    for each in modules:
        weights[each.precision] += math.prod(each.shape) if each.shape else 0
    total = weights.total()
    shares = [
        Cell(
            colour,
            weights[name] / total if total else counts[name] / len(modules),
            f"{name}: {counted(counts[name], 'module')}"
            + (f", {weights[name] / total:.1%} of weights" if total else ""),
        )
        for name, colour in colours.items()
        if counts[name]
    ]
    return PrecisionMap(shares, [_strip(name, members, colours) for name, members in _families(modules).items()])


def _families(modules: Sequence[Module]) -> dict[str, list[Module]]:
    """Those whose names differ only in their indices; or in any number, as in `fc1`, if that leaves too many."""
    for number in (re.compile(r"(?<![A-Za-z\d])\d+"), re.compile(r"\d+")):
        families: defaultdict[str, list[Module]] = defaultdict(list)
        for each in modules:
            families[number.sub("*", each.name)].append(each)
        if len(families) <= min(_MOST_STRIPS, len(modules) / 2):
            break
    if len(families) > _MOST_STRIPS:
        rest = set(sorted(families, key=lambda name: -len(families[name]))[_MOST_STRIPS - 1 :])
        others = [each for name in list(families) if name in rest for each in families.pop(name)]
        families[f"{len(others):,} others"] = others
    return families


def _strip(name: str, modules: Sequence[Module], colours: Mapping[str, Colour]) -> Strip:
    runs = [[each] for each in modules]
    if len(modules) > _MOST_CELLS:
        runs = [list(run) for _, run in groupby(modules, key=lambda each: each.precision)]
    if len(runs) > _MOST_CELLS:  # too finely mixed to show in order
        runs = [[each for each in modules if each.precision == precision] for precision in colours]
    cells = [
        Cell(
            colours[run[0].precision],
            len(run),
            f"{run[0].name}{f' and {len(run) - 1:,} more' * (len(run) > 1)}: {run[0].precision}",
        )
        for run in runs
        if run
    ]
    counts = Counter(each.precision for each in modules)
    text = ", ".join(f"{count:,} {precision}" for precision, count in counts.most_common())
    return Strip(modules[0].name if len(modules) == 1 else name, cells, text)


def _module_table(modules: Sequence[Module]) -> Table:
    def decibels(snr: float | None) -> str:
        return "" if snr is None else f"{snr:.1f} dB"

    columns = ("Id", "Module", "Operator", "Weight", "Precision", "Output SNR", "Weight SNR", "Why")
    rows = [
        (
            "" if each.id is None else str(each.id),
            each.name,
            each.operator,
            "\N{MULTIPLICATION SIGN}".join(map(str, each.shape or ())),
            each.precision,
            decibels(each.output_snr_db),
            decibels(each.weight_snr_db),
            each.chosen_by or "",
        )
        for each in modules
    ]
    return Table("", columns, rows).without_empty_columns()


def _in_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)
