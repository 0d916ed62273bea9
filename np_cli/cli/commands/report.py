"""np report and np export, which hand over the last run's result."""

from collections.abc import Callable
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from np_cli.api.experiment import Experiment
from np_cli.cli.options import HERE, Folder, ForceExport, FormatOption, OutputFormat, TrialOption, TrustCode
from np_cli.cli.output import say, show, show_document, show_json, warn
from np_cli.cli.progress import ProgressDisplay
from np_cli.cli.tables import show_report
from np_cli.config.measures import INPUT_MODEL, OUTPUT_MODEL
from np_cli.config.steps import STEP_KINDS
from np_cli.report.documents import render_csv, render_markdown
from np_cli.report.model import Report
from np_cli.report.page import render_page
from np_cli.report.trials import find_trial
from np_cli.runner.freshness import caveats

_RENDERERS: dict[str, Callable[[Report], str]] = {"markdown": render_markdown, "csv": render_csv, "html": render_page}
_CHECKPOINTS = (INPUT_MODEL, OUTPUT_MODEL, *map(str.upper, STEP_KINDS))


class ReportFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    MARKDOWN = "markdown"
    CSV = "csv"
    HTML = "html"


def report(
    folder: Folder = HERE,
    trial: TrialOption = None,
    format: Annotated[ReportFormat, typer.Option(case_sensitive=False, help="How to show it.")] = ReportFormat.TABLE,
) -> None:
    experiment = Experiment(folder)
    whole = experiment.report()
    chosen = whole if trial is None else find_trial(whole, trial)
    if format in _RENDERERS:
        show_document(_RENDERERS[format](chosen))
    else:
        show_report(chosen, OutputFormat(format))
    if chosen.error:
        say(f"The run ended with: {chosen.error}")
    warn(*caveats(experiment.folder, whole))


def export(
    output: Annotated[Path, typer.Option(help="The folder to write.")],
    folder: Folder = HERE,
    checkpoint: Annotated[
        str, typer.Option(help="INPUT_MODEL, OUTPUT_MODEL or a step's name.", autocompletion=lambda: _CHECKPOINTS)
    ] = OUTPUT_MODEL,
    trial: TrialOption = None,
    force: ForceExport = False,
    anyway: Annotated[
        bool, typer.Option("--anyway", help="Export a result that is unfinished, out of date or misses a requirement.")
    ] = False,
    trust_code: TrustCode = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    with ProgressDisplay() as display:
        progress = partial(display.progressed, "export")
        exported = Experiment(folder).export(
            output,
            checkpoint=checkpoint,
            trial=trial,
            force=force,
            anyway=anyway,
            trust_code=trust_code,
            progress=progress,
        )
    warn(*exported.warnings)
    if format is OutputFormat.JSON:
        show_json(asdict(exported))
    else:
        show(f"Exported {exported.checkpoint} to {exported.output}: {', '.join(exported.files)}")
