"""np cache"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import typer

from np_cli.cli.options import FormatOption, OutputFormat
from np_cli.cli.output import show, show_json
from np_cli.cli.tables import show_table
from np_cli.report.tables import Table, show_bytes
from np_cli.workspace import cache
from np_cli.workspace.layout import current_workspace

app = typer.Typer()


@app.command()
def ls(format: FormatOption = OutputFormat.TABLE) -> None:
    """List the store's entries, the largest first, and what uses each."""
    entries = cache.list_entries(current_workspace())
    if format is OutputFormat.JSON:
        show_json(list(map(asdict, entries)))
    elif not entries:
        show("The store is empty.")
    else:
        _show_entries(entries)
        unused = [entry for entry in entries if not entry.used_by]
        show(f"\nThe store holds {_total(entries)}. `np cache prune` would remove {_total(unused)}.")


@app.command()
def prune(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would go, and remove nothing.")] = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """Remove what no experiment's last result uses, and no job needs."""
    workspace = current_workspace()
    if dry_run:
        unused = [entry for entry in cache.list_entries(workspace) if not entry.used_by]
    else:
        unused = cache.prune(workspace)
    if format is OutputFormat.JSON:
        size = sum(entry.size_bytes for entry in unused)
        show_json({"dry_run": dry_run, "size_bytes": size, "entries": list(map(asdict, unused))})
        return
    if dry_run and unused:
        _show_entries(unused)
    show(f"{'Would remove' if dry_run else 'Removed'} {_total(unused)}.")


def _show_entries(entries: Sequence[cache.CacheEntry]) -> None:
    rows = [
        (entry.key, entry.kind, entry.task, show_bytes(entry.size_bytes), entry.made[:10], ", ".join(entry.used_by))
        for entry in entries
    ]
    show_table(Table("", ("Key", "Kind", "Task", "Size", "Made", "Used by"), rows))


def _total(entries: Sequence[cache.CacheEntry]) -> str:
    size = show_bytes(sum(entry.size_bytes for entry in entries))
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'} ({size})" if entries else "nothing"
