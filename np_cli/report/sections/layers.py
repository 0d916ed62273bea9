"""Error by layer, and the precision of each module."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby, pairwise

from np_cli.report.charts import Axis, Colour, Mark, Plot, Point, Series
from np_cli.report.estimates import best_mix
from np_cli.report.model import Report
from np_cli.report.sections.blocks import (
    Beside,
    Block,
    Cell,
    Figure,
    Heading,
    Paragraph,
    PrecisionStrips,
    Strip,
    long_table,
)
from np_cli.report.step_summaries import read_summary
from np_cli.report.tables import Table
from np_cli.report.text import counted
from np_cli.summaries.advanced_quantize import AdvancedQuantizeSummary, BlockError
from np_cli.summaries.ffn_quantize import FfnSummary
from np_cli.summaries.graph_quantize import ComponentsSummary, QuantizeSummary

_PALETTE = (
    Colour.BLUE,
    Colour.ORANGE,
    Colour.GREEN,
    Colour.PURPLE,
    Colour.TEAL,
    Colour.PINK,
    Colour.OLIVE,
    Colour.RED,
    Colour.YELLOW,
    Colour.BROWN,
    Colour.LIME,
    Colour.INDIGO,
)
_UNQUANTIZED = ("float", "native", "fp32", "float32")
_EXACT_DB = 100  # above this, a layer differs by float rounding alone, and would flatten the plot
_MOST_POINTS = 600
_MOST_STRIPS = 24
_MOST_CELLS = 96  # beyond this, a strip joins neighbours of one precision
_WORST = 8


@dataclass(frozen=True)
class ShownModule:
    """A module of any quantizing step."""

    name: str
    precision: str
    shape: tuple[int, ...] | None = None  # of its weight
    operator: str = "LINEAR"
    id: int | None = None
    chosen_by: str | None = None
    output_snr_db: float | None = None
    weight_snr_db: float | None = None


@dataclass(frozen=True)
class QuantizedModel:
    """What a step made, or one component of that."""

    title: str
    modules: Sequence[ShownModule]
    blocks: Sequence[BlockError] = ()
    is_emulated: bool = False  # its errors were measured in PyTorch, since a delegate's inner values are hidden


Measured = Sequence[tuple[ShownModule, float]]


def error_blocks(report: Report) -> Iterator[Block]:
    for step in _quantized(report):
        colours = _colours(step.modules)
        outputs = [(each, each.output_snr_db) for each in step.modules if each.output_snr_db is not None]
        weights = [(each, each.weight_snr_db) for each in step.modules if each.weight_snr_db is not None]
        blocks = list[Block]()
        if step.blocks:
            points = [Point(index, each.output_snr_db) for index, each in enumerate(step.blocks)]
            series = [Series("", mark, Colour.BLUE, points) for mark in (Mark.LINE, Mark.SPECK)]
            plot = Plot(Axis("Block", is_count=True), Axis("SNR of its output, dB"), series)
            rows = _largest_drops([(each.name, each.output_snr_db) for each in step.blocks])
            caption = "Each block's output against the float model's, on the calibration data. Higher is better."
            blocks.append(_with_table(Figure(plot, caption), Table("Largest drops", ("Block", "SNR", "Drop"), rows)))
        if outputs := [(each, snr) for each, snr in outputs if snr < _EXACT_DB]:
            caption = (
                "Each layer's output against that of the step's input, on a few samples. It holds the error of the "
                "layers before it, so look for drops; `np analyze sensitivity` measures each module alone."
            )
            if step.is_emulated:
                caption += " These figures are emulated in PyTorch, with the same integers."
            figure = Figure(_by_precision(outputs, colours, "SNR of its output, dB", joined=True), caption)
            rows = _largest_drops([(each.name, snr) for each, snr in outputs])
            blocks.append(_with_table(figure, Table("Largest drops", ("Layer", "SNR", "Drop"), rows)))
        if weights := [(each, snr) for each, snr in weights if snr < _EXACT_DB]:
            caption = "How far rounding moved each weight. An algorithm may move it further to keep the output."
            figure = Figure(_by_precision(weights, colours, "SNR of its weight, dB", joined=False), caption)
            rows = [(each.name, f"{snr:.1f} dB") for each, snr in sorted(weights, key=lambda pair: pair[1])[:_WORST]]
            blocks.append(_with_table(figure, Table("Most changed weights", ("Layer", "SNR"), rows)))
        yield from [Heading(step.title), *blocks] if blocks else ()


def precision_blocks(report: Report) -> Iterator[Block]:
    for step in _quantized(report):
        yield Heading(step.title)
        yield _map([each for each in step.modules if each.shape] or step.modules, _colours(step.modules))
        yield from long_table(f"All {counted(len(step.modules), 'module')}", _module_table(step.modules))
    if (mix := best_mix(report)) and mix.search and (best := mix.search.best):
        yield Heading("The chosen mix")
        yield Table("", ("Partition", "Mode"), list(best.modes.items()))
        if groups := [ShownModule(name, mode) for name, mode in (best.overrides or {}).items()]:
            yield Paragraph("These groups depart from their partition's mode.")
            yield _map(sorted(groups, key=lambda each: _in_order(each.name)), _colours(groups))


def _quantized(report: Report) -> list[QuantizedModel]:
    return [model for step in report.steps for model in _models(step.id, read_summary(step)) if model.modules]


def _models(title: str, summary: object) -> Iterator[QuantizedModel]:
    match summary:
        case ComponentsSummary():
            for name, component in summary.components.items():
                yield from _models(f"{title}, {name}", component)
        case QuantizeSummary() | FfnSummary():
            is_emulated = isinstance(summary, QuantizeSummary) and summary.delegation is not None
            yield QuantizedModel(title, [ShownModule(**vars(row)) for row in summary.layers or ()], (), is_emulated)
        case AdvancedQuantizeSummary():
            modules = [
                ShownModule(row.name, row.precision, row.shape, chosen_by=row.reason, weight_snr_db=row.weight_snr_db)
                for row in summary.modules
            ]
            yield QuantizedModel(title, modules, [row for row in summary.blocks if math.isfinite(row.output_snr_db)])


def _colours(modules: Sequence[ShownModule]) -> dict[str, Colour]:
    """The commonest precision is blue, and float is always grey."""
    ranked = [name for name, _ in Counter(each.precision for each in modules).most_common()]
    quantized = [name for name in ranked if name not in _UNQUANTIZED]
    return dict(zip(quantized, cycle(_PALETTE))) | {name: Colour.GREY for name in ranked if name in _UNQUANTIZED}


def _with_table(figure: Figure, table: Table) -> Block:
    return Beside([figure, table] if table.rows else [figure])


def _largest_drops(snrs: Sequence[tuple[str, float]]) -> list[tuple[str, ...]]:
    drops = [(before - snr, name, snr) for (_, before), (name, snr) in pairwise(snrs) if snr < before - 0.05]
    return [(name, f"{snr:.1f} dB", f"{drop:.1f} dB") for drop, name, snr in sorted(drops, reverse=True)[:_WORST]]


def _by_precision(measured: Measured, colours: Mapping[str, Colour], label: str, *, joined: bool) -> Plot:
    """A plot of each layer's SNR. If there are too many, only the worst of each segment is drawn."""
    segment = math.ceil(len(measured) / _MOST_POINTS)
    places = [
        min(range(start, min(start + segment, len(measured))), key=lambda index: measured[index][1])
        for start in range(0, len(measured), segment)
    ]
    points = {index: Point(index, measured[index][1]) for index in places}
    series = [Series("", Mark.LINE, Colour.LINE, list(points.values()))] if joined else []
    mark = Mark.DOT if len(points) < 30 else Mark.SPECK
    for precision, colour in colours.items():
        own = [point for index, point in points.items() if measured[index][0].precision == precision]
        series.append(Series(precision, mark, colour, own))
    order = f"Layer, the worst of each {segment}" if segment > 1 else "Layer, in the model's order"
    return Plot(Axis(order, is_count=True), Axis(label), series)


def _map(modules: Sequence[ShownModule], colours: Mapping[str, Colour]) -> PrecisionStrips:
    counts, weights = Counter(each.precision for each in modules), Counter[str]()
    for each in modules:
        weights[each.precision] += math.prod(each.shape) if each.shape else 0
    total = weights.total()
    shares = []
    for name in (name for name in colours if counts[name]):
        share = weights[name] / total if total else counts[name] / len(modules)
        of_weights = f", {share:.1%} of weights" if total else ""
        shares.append(Cell(colours[name], share, f"{name}: {counted(counts[name], 'module')}{of_weights}"))
    return PrecisionStrips(shares, [_strip(name, members, colours) for name, members in _families(modules).items()])


def _families(modules: Sequence[ShownModule]) -> dict[str, list[ShownModule]]:
    """Groups the modules whose names differ only in an index, or in any number if that leaves too many groups."""
    for number in (re.compile(r"(?<![A-Za-z\d])\d+"), re.compile(r"\d+")):
        families: defaultdict[str, list[ShownModule]] = defaultdict(list)
        for each in modules:
            families[number.sub("*", each.name)].append(each)
        if len(families) <= min(_MOST_STRIPS, len(modules) / 2):
            break
    if len(families) > _MOST_STRIPS:
        rest = set(sorted(families, key=lambda name: -len(families[name]))[_MOST_STRIPS - 1 :])
        others = [each for name in list(families) if name in rest for each in families.pop(name)]
        families[f"{len(others):,} others"] = others
    return families


def _strip(name: str, modules: Sequence[ShownModule], colours: Mapping[str, Colour]) -> Strip:
    runs = [[each] for each in modules]
    if len(modules) > _MOST_CELLS:
        runs = [list(run) for _, run in groupby(modules, key=lambda each: each.precision)]
    if len(runs) > _MOST_CELLS:  # too finely mixed to show in order
        runs = [[each for each in modules if each.precision == precision] for precision in colours]
    cells = []
    for first, *others in filter(None, runs):
        more = f" and {len(others):,} more" if others else ""
        cells.append(Cell(colours[first.precision], 1 + len(others), f"{first.name}{more}: {first.precision}"))
    counts = Counter(each.precision for each in modules)
    text = ", ".join(f"{count:,} {precision}" for precision, count in counts.most_common())
    return Strip(modules[0].name if len(modules) == 1 else name, cells, text)


def _module_table(modules: Sequence[ShownModule]) -> Table:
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
