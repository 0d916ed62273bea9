"""Charts as data. Equal charts give equal pictures, so a picture can be kept under its chart's digest."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class Colour(StrEnum):
    """Each is a variable of the page's style sheet, of the same name, which a dark screen changes."""

    INK = "#1c2430"
    MUTED = "#5f6b7a"
    LINE = "#dfe3e9"
    GREY = "#9aa5b4"
    BLUE = "#2563c9"
    ORANGE = "#d9730d"
    GREEN = "#17845a"
    PURPLE = "#8a56c9"
    RED = "#c93636"
    TEAL = "#2aa5b8"
    PINK = "#d45a9e"
    OLIVE = "#8f8a1e"
    BROWN = "#96603f"
    YELLOW = "#e3b505"
    LIME = "#86c440"
    INDIGO = "#4a3f9e"


class Mark(StrEnum):
    LINE = "line"
    DASHES = "dashes"
    STAIRS = "stairs"
    ARROWS = "arrows"  # from each point to the next
    SPECK = "speck"
    DOT = "dot"
    CROSS = "cross"
    SQUARE = "square"
    RING = "ring"


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    note: str = ""
    span: tuple[float, float] | None = None  # of y


@dataclass(frozen=True)
class Series:
    label: str  # one without a label is left out of the legend
    mark: Mark
    colour: Colour
    points: Sequence[Point]


@dataclass(frozen=True)
class Axis:
    label: str
    is_log: bool = False
    is_count: bool = False
    limits: tuple[float, float] | None = None


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    series: Sequence[Series]
    is_wide: bool = False


@dataclass(frozen=True)
class Bars:
    axis: str
    bars: Sequence[tuple[str, float]]
    colour: Colour
    longest: float  # of all the charts that share a scale
    is_wide: bool = False


Chart = Plot | Bars
