"""np report"""

from np_cli.cli.options import HERE, Folder, Format, FormatOption, TrialOption
from np_cli.cli.output import say
from np_cli.cli.tables import show_report
from np_cli.report.model import read_report
from np_cli.report.trials import find_trial
from np_cli.runner.freshness import OUT_OF_DATE, is_out_of_date
from np_cli.workspace.layout import find_experiment


def command(folder: Folder = HERE, trial: TrialOption = None, format: FormatOption = Format.TABLE) -> None:
    _, folder = find_experiment(folder)
    report = read_report(folder)
    chosen = report if trial is None else find_trial(report, trial)
    show_report(chosen, format)
    if chosen.error:
        say(f"The run ended with: {chosen.error}")
    if is_out_of_date(folder, report):
        say(f"Warning: {OUT_OF_DATE}")
