"""np run"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer

from np_cli.cli.options import HERE, Assignments, DeviceOption, Folder, Format, FormatOption, TrustCode, with_device
from np_cli.cli.output import say, show, show_json
from np_cli.cli.progress import ProgressDisplay
from np_cli.cli.tables import as_text, show_facts, show_report, show_table
from np_cli.config.problems import not_available, shown
from np_cli.report.page import PAGE_FILE
from np_cli.report.tables import Table
from np_cli.runner.preview import Preview, preview_run
from np_cli.runner.run import RunFailed, run_experiment
from np_cli.workspace.experiment import load_experiment
from np_cli.workspace.layout import find_experiment

_REQUIREMENT_NOT_MET = 3


class Executor(StrEnum):
    LOCAL = "local"
    RAY = "ray"


def command(
    folder: Folder = HERE,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and what would run and why.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Run every task again, cached or not.")] = False,
    assignments: Assignments = None,
    gpu_device: DeviceOption = None,
    wait: Annotated[bool, typer.Option("--wait", help="Run in the foreground, as np does anyway.")] = False,
    trust_code: TrustCode = False,
    detach: Annotated[bool, typer.Option("--detach", hidden=True)] = False,
    executor: Annotated[Executor, typer.Option(case_sensitive=False, hidden=True)] = Executor.LOCAL,
    format: FormatOption = Format.TABLE,
) -> None:
    if detach or executor is Executor.RAY:
        raise not_available("`--detach`" if detach else "`--executor ray`", "Leave it out, to run here and now.")
    overrides = with_device(assignments, gpu_device)
    if dry_run:
        experiment = load_experiment(folder, overrides)
        _show_preview(preview_run(experiment, force=force, trust_code=trust_code), format)
        return
    try:
        with ProgressDisplay() as display:
            report = run_experiment(folder, overrides, force=force, trust_code=trust_code, observer=display)
    except RunFailed as failure:
        show_report(failure.report, format)
        raise
    except KeyboardInterrupt:
        say("Cancelled. What had finished is kept, and `np run` resumes from there.")
        raise
    show_report(report, format)
    if format is Format.TABLE:
        show(f"Details: {shown(find_experiment(folder)[1] / PAGE_FILE)}")
    for text in report.unmet():
        say(f"Error: {text}")
    if report.unmet():
        raise typer.Exit(_REQUIREMENT_NOT_MET)


def _show_preview(preview: Preview, format: Format) -> None:
    facts = asdict(preview)
    if format is Format.JSON:
        show_json(facts)
        return
    show_facts({key: value for key, value in facts.items() if key not in ("steps", "tasks", "notes")}, format)
    rows = [(task.id, "run" if task.would_run else "skip", task.reason) for task in preview.tasks]
    show_table(Table("Plan", ("Task", "Would", "Why"), rows))
    settings = [(task.id, *row) for task in preview.tasks for row in _setting_rows(task.settings)]
    show_table(Table("Settings", ("Task", "Key", "Value"), settings))
    for note in preview.notes:
        show(f"Note: {note}")


def _setting_rows(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _setting_rows(value, f"{prefix}{key}.")
        elif isinstance(value, tuple) and len(value) > 8:
            yield prefix + key, f"{len(value)} items; `--format json` lists them"
        elif text := as_text(value):
            yield prefix + key, text
