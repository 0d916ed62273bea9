"""Showing a dry run."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from np_cli.cli.options import OutputFormat
from np_cli.cli.output import show, show_json
from np_cli.cli.tables import as_text, show_facts, show_table
from np_cli.config.sweep import spell_setting
from np_cli.report.tables import Table
from np_cli.runner.executors import RunOptions
from np_cli.runner.preview import Preview, SweepPreview, preview_run, preview_sweep
from np_cli.runner.tasks import Builder, Logged
from np_cli.workspace.experiment import load_trials


def show_plan(folder: Path, options: RunOptions, format: OutputFormat) -> None:
    trials = load_trials(folder, options.assignments)
    builder, force = Builder(trials[0].workspace.state, Logged(), trust_code=options.trust_code), options.force
    preview = preview_sweep(trials, builder, force) if trials[0].settings else preview_run(trials[0], builder, force)
    if format is OutputFormat.JSON:
        show_json(asdict(preview))
        return
    if isinstance(preview, SweepPreview):
        _show_trials(preview)
    else:
        _show_tasks(preview)
    for note in preview.notes:
        show(f"Note: {note}")


def _show_trials(preview: SweepPreview) -> None:
    work = [[task.id for task in trial.tasks if task.would_run] for trial in preview.trials]
    rows = [
        (str(trial.trial), *map(spell_setting, trial.settings.values()), ", ".join(ids) or "nothing")
        for trial, ids in zip(preview.trials, work, strict=True)
    ]
    show_table(Table(f"Trials of {preview.experiment}", ("Trial", *preview.trials[0].settings, "Would run"), rows))
    total = sum(len(trial.tasks) for trial in preview.trials)
    show(f"\n{sum(map(len, work))} of {total} tasks would run. The others are cached, or shared with an earlier trial.")


def _show_tasks(preview: Preview) -> None:
    facts = {key: value for key, value in vars(preview).items() if key not in ("steps", "tasks", "notes")}
    show_facts(facts, OutputFormat.TABLE)
    rows = [(task.id, "run" if task.would_run else "skip", task.reason) for task in preview.tasks]
    show_table(Table("Plan", ("Task", "Would", "Why"), rows))
    settings = [(task.id, *row) for task in preview.tasks for row in _setting_rows(task.settings)]
    show_table(Table("Settings", ("Task", "Key", "Value"), settings))


def _setting_rows(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _setting_rows(value, f"{prefix}{key}.")
        elif isinstance(value, tuple) and len(value) > 8:
            yield prefix + key, f"{len(value)} items; `--format json` lists them"
        elif text := as_text(value):
            yield prefix + key, text
