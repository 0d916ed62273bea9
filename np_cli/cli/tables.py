"""Tables in the terminal."""

import sys
import textwrap
from collections.abc import Mapping, Sequence

import rich.box
import rich.table
from rich.console import Console
from rich.segment import Segment, SegmentLines
from rich.text import Text

from np_cli.cli.options import OutputFormat
from np_cli.cli.output import printable, show, show_json
from np_cli.report.model import Report
from np_cli.report.tables import Table
from np_cli.report.trials import result_tables, verdict
from np_cli.report.winner import winner_lines

_UNLIMITED = 10_000  # in a pipe, a row stays on one line


def show_table(table: Table) -> None:
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED)
    grid = _grid(table.columns, table.rows)
    unlimited = console.options.update_width(_UNLIMITED)
    with console.capture() as drawn:
        if table.title:
            console.print(Text(f"\n{table.title}", style="bold"))
        if table.ends_in_prose and console.measure(grid, options=unlimited).maximum > console.width:
            _print_with_prose_below(table, console)
        else:
            console.print(grid)
    print(*map(str.rstrip, drawn.get().splitlines()), sep="\n")


def _grid(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> rich.table.Table:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(columns))
    for column in columns:
        grid.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return grid


def _print_with_prose_below(table: Table, console: Console) -> None:
    grid = _grid(table.columns[:-1], [row[:-1] for row in table.rows])
    lines = console.render_lines(grid, console.options.update_width(_UNLIMITED), pad=False)
    for line, prose in zip(reversed(lines), (row[-1] for row in reversed(table.rows)), strict=False):
        line += [Segment.line(), Segment(_indented(prose, console.width))] if prose else []
    console.print(SegmentLines(lines, new_lines=True), end="", crop=False)


def _indented(prose: str, width: int) -> str:
    wrapper = textwrap.TextWrapper(width, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, printable(prose).splitlines()))


def show_rows(rows: Sequence[Mapping[str, object]], format: OutputFormat, when_empty: str) -> None:
    if format is OutputFormat.JSON:
        show_json(rows)
    elif rows:
        show_table(Table("", list(map(_heading, rows[0])), [list(map(as_text, row.values())) for row in rows]))
    else:
        show(when_empty)


def show_facts(facts: Mapping[str, object], format: OutputFormat) -> None:
    if format is OutputFormat.JSON:
        show_json(facts)
    else:
        show_table(Table("", ("", ""), [(_heading(key), as_text(value)) for key, value in facts.items()]))


def show_report(report: Report, format: OutputFormat) -> None:
    if format is OutputFormat.JSON:
        print(report.model_dump_json(indent=2))
        return
    for table in result_tables(report):
        show_table(table)
    show()
    for kind, texts in (("Note", report.notes), ("Warning", report.every_warning())):
        for text in texts:
            show(f"{kind}: {text}")
    show("\n".join(winner_lines(report)) or verdict(report))


def as_text(value: object) -> str:
    if isinstance(value, Mapping):
        inner = {key: as_text(item) for key, item in value.items() if item not in (None, (), [])}
        nested = {key: f"{{{text}}}" if isinstance(value[key], Mapping) else text for key, text in inner.items()}
        return ", ".join(f"{key}: {text}" for key, text in nested.items() if inner[key])
    if isinstance(value, list | tuple):
        return ("; " if value and isinstance(value[0], Mapping) else ", ").join(map(as_text, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else str(value)


def _heading(key: str) -> str:
    return key.replace("_", " ").capitalize().replace("Gpu", "GPU")
