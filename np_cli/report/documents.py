"""A report as Markdown, to paste, and as CSV, to compute on. Users' text stays text in both."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from np_cli.config.measures import INPUT_MODEL, OUTPUT_MODEL
from np_cli.config.sweep import spell_setting
from np_cli.report.estimates import best_mix
from np_cli.report.model import Report, TrialReport
from np_cli.report.tables import Table
from np_cli.report.text import printable
from np_cli.report.trials import find_trial, result_tables, verdict
from np_cli.report.winner import winner_lines

# `_` inside a word is plain. `www.`, `://` and `@` would become links on GitHub.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)
_FORMULA = re.compile(r"""(^|[;\t\n])(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")  # some locales split cells at `;`


def render_markdown(report: Report) -> str:
    kinds = (("Error", report.problems()), ("Warning", report.every_warning()), ("Note", report.notes))
    remarks = "\n".join(f"- **{kind}:** {_plain(text)}" for kind, texts in kinds for text in texts)
    tables = sorted(result_tables(report), key=lambda table: table.title not in ("Result", "Trials"))
    parts = [
        f"# {_plain(report.title)}",
        _plain(" ".join(winner_lines(report)) or verdict(report)),
        remarks,
        *map(_markdown_table, tables),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _markdown_table(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_plain, cells))} |"

    rule = "|" + "---|" * len(table.columns)
    return "\n".join((f"## {table.title}", "", line(table.columns), rule, *map(line, table.rows)))


def _plain(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", printable(text))
    return "<br>".join(escaped.splitlines()).replace("  ", "&emsp;", text.startswith("  "))


def render_csv(report: Report) -> str:
    """A row for the run, or for each trial."""
    runs: Sequence[Report] = [find_trial(report, each.trial) for each in report.trials] or (report,)
    rows = [dict(_columns(each)) for each in runs]
    for number, row in enumerate(rows if report.names_winner else ()):
        row["winner"] = report.winner is not None and report.winner.trial == number
    columns = list(dict.fromkeys(name for row in rows for name in row))
    columns.sort(key=lambda name: name == "error")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def _columns(report: Report) -> Iterator[tuple[str, object]]:
    yield "experiment", report.experiment
    if isinstance(report, TrialReport):
        yield "trial", report.trial
        yield from report.settings.items()
        yield "pareto", report.pareto
        yield from [("lost", report.lost)] * bool(report.lost)
    yield "status", report.status.value
    for name in (INPUT_MODEL, OUTPUT_MODEL, *(entry.model for entry in report.profile)):
        if model := report.checkpoints.get(name):
            yield f"{name}.size_bytes", model.size_bytes or None
    for entry in report.profile:
        measured = {f"latency_ms.{name}": value for name, value in asdict(entry.latency_ms).items()}
        measured["peak_memory_bytes"] = entry.peak_memory_bytes
        if first := entry.time_to_first_token_ms:
            measured["time_to_first_token_ms"] = first.median
            measured |= {"decode_tokens_per_second": entry.decode_tokens_per_second, "emulated": entry.emulated}
        yield from ((f"{entry.model}.{name}", value) for name, value in measured.items())
    for metric in (metric for entry in report.evaluate for metric in entry.metrics):
        against = "" if metric.source_model == INPUT_MODEL else f" against {metric.source_model}"
        name = f"{metric.target_model}.{metric.label}{against}"
        yield name, metric.value
        if metric.source_value is not None:
            yield f"{name}.source_value", metric.source_value
        for kind, interval in (("difference", metric.difference_interval), ("value", metric.value_interval)):
            yield from zip((f"{name}.{kind}_low", f"{name}.{kind}_high"), interval or (), strict=False)
        yield f"{name}.samples", metric.samples
        if metric.random_inputs:
            yield f"{name}.random_inputs", True
    if mix := best_mix(report):
        yield "best.mix", mix.label
        for name, estimate in (("native", mix.native), ("best", mix.estimate)):
            yield f"{name}.estimated_tokens_per_second", estimate.decode_tokens_per_second
            yield f"{name}.weight_bytes", estimate.weight_bytes
            yield f"{name}.fits", estimate.fits
        if mix.search and (best := mix.search.best):
            names = ("best.drop", "best.drop_low", "best.drop_high")
            yield from zip(names, (best.drop, *best.drop_interval), strict=True)
    yield "error", report.error or "; ".join(report.unmet())


def _cell(value: object) -> str:
    """A spreadsheet would run a text that starts like a formula, unless an apostrophe comes first."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    text = spell_setting(value)
    return text if isinstance(value, int | float) else _FORMULA.sub(r"\1'", printable(text))
