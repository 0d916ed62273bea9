"""np report"""

from enum import StrEnum
from typing import Annotated

import typer

from np_cli.api.experiment import Experiment
from np_cli.cli.options import HERE, Folder, OutputFormat, TrialOption
from np_cli.cli.output import say, show_document, warn
from np_cli.cli.tables import show_report
from np_cli.report.documents import render_csv, render_markdown
from np_cli.report.page import render_page
from np_cli.report.trials import find_trial
from np_cli.runner.freshness import caveats


class ReportFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    MARKDOWN = "markdown"
    CSV = "csv"
    HTML = "html"


def command(
    folder: Folder = HERE,
    trial: TrialOption = None,
    format: Annotated[ReportFormat, typer.Option(case_sensitive=False, help="How to show it.")] = ReportFormat.TABLE,
) -> None:
    experiment = Experiment(folder)
    whole = experiment.report()
    chosen = whole if trial is None else find_trial(whole, trial)
    match format:
        case ReportFormat.MARKDOWN:
            show_document(render_markdown(chosen))
        case ReportFormat.CSV:
            show_document(render_csv(chosen))
        case ReportFormat.HTML:
            show_document(render_page(chosen))
        case _:
            show_report(chosen, OutputFormat(format))
    if chosen.error:
        say(f"The run ended with: {chosen.error}")
    warn(*caveats(experiment.folder, whole))
