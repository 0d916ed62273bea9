"""Charts as inline SVG. matplotlib takes half a second to import, so only a chart that has changed comes here."""

import io
import re
import warnings
from itertools import pairwise
from typing import Any
from xml.etree import ElementTree

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis as DrawnAxis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from np_cli.report.charts import Axis, Bars, Chart, Colour, Mark, Plot, Series
from np_cli.report.text import printable, shortened

_POINTS_AN_INCH = 72
_WIDTH, _WIDE, _HEIGHT = 380, 790, 200  # in points; the height is that of the axes alone
_TOP, _RIGHT, _BOTTOM, _LEFT = 8, 16, 40, 27
_LEGEND_ROW, _BAR, _BAR_NAMES, _LETTER = 16, 19, 138, 6.1
_TICK_DIGITS = 5
_STYLE = {
    "text.parse_math": False,  # `$` in a name is a dollar
    "svg.fonttype": "none",  # text stays text, which the browser sets in any script
    "font.size": 10,
    "text.color": Colour.INK,
    "axes.labelcolor": Colour.MUTED,
    "axes.edgecolor": Colour.GREY,
    "axes.facecolor": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.xmargin": 0.07,
    "axes.ymargin": 0.12,
    "figure.facecolor": "none",
    "grid.color": Colour.LINE,
    "xtick.color": Colour.MUTED,
    "ytick.color": Colour.MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "legend.handletextpad": 0.4,
    "legend.handlelength": 1.4,
    "legend.columnspacing": 1.1,
    "legend.borderaxespad": 0.1,
}
_MARKS: dict[Mark, dict[str, Any]] = {
    Mark.LINE: {"linewidth": 1.4},
    Mark.DASHES: {"linewidth": 1.1, "linestyle": "--"},
    Mark.STAIRS: {"linewidth": 1.2, "drawstyle": "steps-post"},
    Mark.ARROWS: {"linewidth": 1, "alpha": 0},
    Mark.SPECK: {"linestyle": "", "marker": "o", "markersize": 3.5, "markeredgewidth": 0},
    Mark.DOT: {"linestyle": "", "marker": "o", "markersize": 6.5, "markeredgewidth": 0},
    Mark.CROSS: {"linestyle": "", "marker": "X", "markersize": 7.5, "markeredgewidth": 0},
    Mark.SQUARE: {"linestyle": "", "marker": "s", "markersize": 6.5, "markeredgewidth": 0},
    Mark.RING: {"linestyle": "", "marker": "o", "markersize": 12, "markerfacecolor": "none", "markeredgewidth": 1.3},
}
_VARIABLES = {colour.value: f"var(--{colour.name.lower()})" for colour in Colour}


def draw(chart: Chart, salt: str) -> str:
    """`salt` keeps one picture's ids apart from those of the others on a page."""
    svg = io.StringIO()
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": salt}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = _plot(chart) if isinstance(chart, Plot) else _bars(chart)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return _inline(svg.getvalue())


def _plot(plot: Plot) -> Figure:
    shown = [series for series in plot.series if series.points]
    labels = [_label(series.label) for series in shown if series.label]
    figure, axes, columns = _frame(plot.is_wide, _LEFT, _HEIGHT, labels)
    axes.grid(True)
    axes.set(xscale="log" if plot.x.is_log else "linear", yscale="log" if plot.y.is_log else "linear")
    lines = [_series(axes, series) for series in shown]
    axes.set(xlim=plot.x.limits, ylim=plot.y.limits)
    _ticks(axes.xaxis, plot.x)
    _ticks(axes.yaxis, plot.y)
    longest = max(len(_number(tick, _TICK_DIGITS)) for tick in axes.get_yticks())
    _, bottom, _, height = axes.get_position().bounds
    width, left = figure.get_figwidth() * _POINTS_AN_INCH, _LEFT + _LETTER * longest
    axes.set_position((left / width, bottom, (width - left - _RIGHT) / width, height))
    _notes(axes, shown)
    if labels:
        handles = [line for line, series in zip(lines, shown, strict=True) if series.label]
        figure.legend(handles, labels, loc="upper left", ncols=columns)
    return figure


def _series(axes: Axes, series: Series) -> Any:
    places = [(point.x, point.y) for point in series.points]
    if spans := [(point.x, *point.span) for point in series.points if point.span]:
        axes.vlines(*zip(*spans, strict=True), color=series.colour.value, linewidth=1.2, alpha=0.55)
    for start, end in pairwise(places) if series.mark is Mark.ARROWS else ():
        arrow = {"arrowstyle": "->", "color": series.colour.value, "shrinkA": 4, "shrinkB": 4, "linewidth": 0.9}
        # Bent, since a search goes back and forth along one line.
        axes.annotate("", end, start, arrowprops=arrow | {"connectionstyle": "arc3,rad=0.35"})
    return axes.plot(*zip(*places, strict=True), color=series.colour.value, **_MARKS[series.mark])[0]


def _notes(axes: Axes, shown: list[Series]) -> None:
    """Each takes the first corner of its point that is free and inside the axes, and is dropped if there is none."""
    scale = _POINTS_AN_INCH / axes.figure.dpi
    left, bottom, right, top = (edge * scale for edge in axes.bbox.extents)
    taken: list[tuple[float, float, float]] = []
    for point in (point for series in shown for point in series.points if point.note):
        text = _label(point.note)
        (x, y), width = axes.transData.transform((point.x, point.y)) * scale, len(text) * _LETTER * 0.9
        for dx, dy in ((5, 5), (5, -13), (-5 - width, 5), (-5 - width, -13)):
            is_inside = left <= x + dx <= right + _RIGHT - width and bottom <= y + dy <= top
            if is_inside and not any(abs(y + dy - row) < 9 and a - width < x + dx < b for a, b, row in taken):
                taken.append((x + dx, x + dx + width + 2, y + dy))
                offset, side = (5, "left") if dx > 0 else (-5, "right")
                axes.annotate(text, (point.x, point.y), (offset, dy), textcoords="offset points", size=9, ha=side)
                break


def _ticks(drawn: DrawnAxis, axis: Axis) -> None:
    drawn.set_label_text(_label(axis.label, 48))
    low, high = drawn.get_view_interval()
    if axis.is_log and high > 8 * low:
        drawn.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
    else:
        drawn.set_major_locator(MaxNLocator(6, steps=(1, 2, 5, 10), integer=axis.is_count, min_n_ticks=1))
    drawn.set_minor_locator(NullLocator())
    drawn.set_major_formatter(FuncFormatter(lambda value, _: _number(value, _TICK_DIGITS)))


def _bars(chart: Bars) -> Figure:
    names, values = zip(*chart.bars, strict=True)
    figure, axes, _ = _frame(chart.is_wide, _BAR_NAMES, _BAR * len(names), [])
    bars = axes.barh(range(len(names)), values, 0.62, color=chart.colour.value, linewidth=0)
    axes.bar_label(bars, [_number(value, 3) if name else "" for name, value in chart.bars], padding=3, size=9)
    axes.set_yticks(range(len(names)), [_label(name, 22) for name in names], color=Colour.INK.value)
    axes.set(xlim=(0, 1.18 * chart.longest or 1), ylim=(len(names) - 0.5, -0.5))
    axes.grid(True, axis="x")
    _ticks(axes.xaxis, Axis(chart.axis))
    axes.locator_params("x", nbins=4)
    return figure


def _frame(is_wide: bool, left: float, height: float, labels: list[str]) -> tuple[Figure, Axes, int]:
    """With fixed margins, since a layout engine would draw everything twice. Also the legend's columns."""
    width = _WIDE if is_wide else _WIDTH
    entries = [28 + _LETTER * 0.92 * len(label) for label in labels]
    columns = max(1, len(entries) if sum(entries) <= width else int(width // max(entries)))
    whole = _BOTTOM + height + _TOP + _LEGEND_ROW * -(-len(labels) // columns)
    figure = Figure((width / _POINTS_AN_INCH, whole / _POINTS_AN_INCH))
    axes = figure.add_axes((left / width, _BOTTOM / whole, (width - left - _RIGHT) / width, height / whole))
    return figure, axes, columns


def _label(text: str, most: int = 32) -> str:
    return printable(shortened(text, most))


def _number(value: float, digits: int) -> str:
    if 1e6 <= abs(value) < 1e12:
        return f"{_number(value / 1e6, digits)}M"
    text = f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e6 else f"{value + 0.0:,.{digits}g}"
    return text.replace("-", "\N{MINUS SIGN}")


def _inline(svg: str) -> str:
    """For a place among other pictures, in the page's own colours and font."""
    root = ElementTree.fromstring(svg)
    del root.attrib["width"], root.attrib["height"]
    for element in list(root.iter()):
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        element[:] = [child for child in element if not child.tag.endswith("style")]
        if element.tag == "g":
            element.attrib.pop("id", None)
        if style := element.get("style"):
            style = re.sub(r"font-family: [^;]*;? ?", "", style)
            element.set("style", re.sub(r"#[0-9a-f]{6}", lambda match: _VARIABLES.get(match[0], match[0]), style))
        element.tail = None
    return ElementTree.tostring(root, encoding="unicode")
