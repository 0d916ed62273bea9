"""np report"""

from np_cli.cli.options import HERE, Folder, Format, FormatOption
from np_cli.cli.output import say
from np_cli.cli.tables import show_report
from np_cli.report.model import read_report
from np_cli.runner.freshness import OUT_OF_DATE, is_out_of_date
from np_cli.workspace.layout import find_experiment


def command(folder: Folder = HERE, format: FormatOption = Format.TABLE) -> None:
    _, folder = find_experiment(folder)
    report = read_report(folder)
    show_report(report, format)
    if report.error:
        say(f"The run ended with: {report.error}")
    if is_out_of_date(folder, report):
        say(f"Warning: {OUT_OF_DATE}")
