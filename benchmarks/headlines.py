"""Each benchmark's headline figures: saved in benchmarks/results/, and shown as tables in docs/benchmarks.md."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

VERSION = 1
FOLDER_VARIABLE = "NP_BENCHMARK_RESULTS"
_WIDE = ("graph_quantize", "optimize", "openvino")  # these cover many models, and give each one line
_START, _END = "<!-- python -m benchmarks writes {} from here -->", "<!-- to here -->"


@dataclass(frozen=True)
class Comparison:
    """One figure of np's and the same figure of a peer's, from one run."""

    subject: str  # the model and the recipe, such as "ViT-base, W8-A8"
    measure: str  # with its unit, such as "Latency, ms"
    np: float
    peer: float
    peer_name: str
    better: Literal["lower", "higher"]
    ratio: bool = True  # False for decibels and accuracies, which are compared by their difference
    machine: str = ""
    original: float | None = None  # the same figure of the model that both tools were given
    note: str = ""

    def advantage(self) -> str:
        """Above 1, or above 0 for a difference, np is ahead."""
        ahead, behind = (self.np, self.peer) if self.better == "higher" else (self.peer, self.np)
        return f"{ahead / behind:.2f}x" if self.ratio and behind else f"{round(ahead - behind, 6):+.3g}"


def results_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or Path(__file__).parent / "results")


def read(file: Path) -> list[Comparison]:
    stored = json.loads(file.read_text())
    if stored["version"] != VERSION:
        raise ValueError(f"{file} has version {stored['version']}, not {VERSION}. Delete it, and measure again.")
    return [Comparison(**row) for row in stored["rows"]]


def save(file: Path, rows: Iterable[Comparison]) -> None:
    """A row replaces the saved one of the same subject and measure, so a benchmark can be run in parts.

    Other peers' rows stay. A wide table has one peer for each subject, and there other machines' rows stay.
    """
    saved, is_wide = read(file) if file.exists() else (), file.stem in _WIDE
    merged = {(row.subject, row.measure, row.machine if is_wide else row.peer_name): row for row in (*saved, *rows)}
    lines = ",\n".join(f"  {json.dumps(asdict(row), allow_nan=False, default=float)}" for row in merged.values())
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f'{{"version": {VERSION}, "rows": [\n{lines}\n]}}\n')


def with_tables(page: str, files: Sequence[Path]) -> str:
    """The page, with what lies between each benchmark's two marks rewritten from its results."""
    for file in files:
        start = _START.format(file.stem)
        marked = re.search(f"{start}\n(.*?){_END}", page, re.DOTALL)
        if not marked:
            raise ValueError(f"The page needs a line `{start}`, and after it a line `{_END}`.")
        table = "".join(f"{line}\n" for line in _tables(read(file), _wide if file.stem in _WIDE else _long))
        page = page[: marked.start(1)] + table + page[marked.end(1) :]
    return page


def _tables(rows: Sequence[Comparison], layout: Callable[[Sequence[Comparison]], Iterator[str]]) -> Iterator[str]:
    """Each machine's rows form a table of their own, which names it."""
    for machine in dict.fromkeys(row.machine for row in rows):
        yield ""
        yield from layout([row for row in rows if row.machine == machine])
        yield ""
        yield f"Measured on {machine}."
    yield ""


def _long(rows: Sequence[Comparison]) -> Iterator[str]:
    yield "| Subject | Measure | Original | np | Peer | np's advantage | Which peer |"
    yield "|---|---|--:|--:|--:|--:|---|"
    above = None
    for row in rows:
        subject = row.subject if row.subject != above else ""
        figures = map(_figure, (row.original, row.np, row.peer))
        yield f"| {' | '.join((subject, row.measure, *figures, row.advantage(), row.peer_name))} |"
        above = row.subject


def _wide(rows: Sequence[Comparison]) -> Iterator[str]:
    """A line for each subject. Its first row is a metric of its own, and its last is the latency."""
    subjects = {row.subject: [each for each in rows if each.subject == row.subject] for row in rows}
    shared = [row.measure for row in next(iter(subjects.values()))[1:]]
    last = ["Fastest peer", *["np chose"] * any(row.note for row in rows)]
    yield f"| Model | Metric | Its value | {' | '.join((*shared, 'Speed over the peer', *last))} |"
    yield f"|---|---|{'--:|' * (len(shared) + 2)}{'---|' * len(last)}"
    for subject, own in subjects.items():
        figures = ((row.original, row.np, row.peer) for row in own)
        cells = (" / ".join(_figure(each, digits=3) for each in three if each is not None) for three in figures)
        words = (own[-1].peer_name, own[-1].note)[: len(last)]
        yield f"| {' | '.join((subject, own[0].measure, *cells, own[-1].advantage(), *words))} |"


def _figure(value: float | None, digits: int = 4) -> str:
    """That many significant digits, with no exponent."""
    if value is None:
        return ""
    if value == int(value):
        return str(int(value))
    return f"{value:.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"
