"""What a section is made of. The template has a macro for each kind of block, named after its class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from np_cli.report.charts import Chart, Colour
from np_cli.report.model import Status
from np_cli.report.tables import Table

MOST_ROWS = 5000  # of a table on the page; report.json has them all


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Figure:
    chart: Chart
    caption: str
    title: str = ""


@dataclass(frozen=True)
class Beside:
    """Side by side, where there is room."""

    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Folded:
    title: str
    blocks: Sequence["Block"]


@dataclass(frozen=True)
class JsonTable:
    """Any JSON."""

    facts: Mapping[str, Any]


@dataclass(frozen=True)
class StatusBox:
    """A step, or a sweep's trial."""

    title: str
    status: Status
    cost: str
    lines: Sequence[str]
    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Cell:
    colour: Colour
    size: float
    text: str


@dataclass(frozen=True)
class Strip:
    name: str
    cells: Sequence[Cell]
    text: str


@dataclass(frozen=True)
class PrecisionStrips:
    shares: Sequence[Cell]
    strips: Sequence[Strip]


Block = Heading | Paragraph | Figure | Beside | Folded | JsonTable | StatusBox | PrecisionStrips | Table


@dataclass(frozen=True)
class PageSection:
    anchor: str
    title: str
    blocks: Sequence[Block]


def long_table(title: str, table: Table, shown_open: int = 16) -> list[Block]:
    """Folded away unless it is short."""
    if len(table.rows) <= shown_open:
        return [table]
    rest = [Paragraph(f"report.json has the other {len(table.rows) - MOST_ROWS:,}.")] * (len(table.rows) > MOST_ROWS)
    return [Folded(title, [Table(table.title, table.columns, table.rows[:MOST_ROWS]), *rest])]
