"""Gathering experiments for a comparison, each with the settings of the run that made its result."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from np_cli.errors import InputError
from np_cli.report.comparison import ComparedRun, SideBySide, unlike_conditions
from np_cli.report.model import REPORT_FILE, Report, TrialReport, read_report
from np_cli.report.trials import find_trial
from np_cli.runner.configuration import configuration
from np_cli.runner.freshness import changes
from np_cli.workspace.experiment import load_trials
from np_cli.workspace.layout import experiment_name, find_experiment


def compare_experiments(chosen: Sequence[tuple[Path, int | None]]) -> SideBySide:
    """Each is a folder, with the number of a trial or None. A sweep without one gives its winner or front."""
    compared, warnings = list[ComparedRun](), list[str]()
    for given, number in chosen:
        folder = find_experiment(given)[1]
        name = experiment_name(folder)
        if not (folder / REPORT_FILE).exists():
            trials = load_trials(folder)
            _check_trial(name, number, len(trials) if trials[0].settings else 0)
            label = f"{name}:{number or 0}" if trials[0].settings else name
            compared.append(ComparedRun(label, configuration(trials[number or 0]), None))
            continue
        report = read_report(folder)
        _check_trial(name, number, len(report.trials))
        front: Sequence[Report] = [trial for trial in report.trials if trial.pareto] or report.trials or (report,)
        is_one = number is not None or report.winner
        runs: Sequence[Report] = [find_trial(report, number)] if is_one else front
        if changes(folder, report, of_inputs=False):
            warnings.append(f"The files of {name} have changed since its run. The settings shown are the run's.")
        for run in runs:
            label = f"{name}:{run.trial}" if isinstance(run, TrialReport) else name
            compared.append(ComparedRun(label, run.configuration, run))
    if len(compared) < 2:
        raise InputError("A comparison needs two results or more.", "Name another experiment, or a trial as NAME:N.")
    if len({each.name.partition("/")[0] for each in compared}) == 1:
        compared = [replace(each, name=each.name.partition("/")[2]) for each in compared]
    warnings += unlike_conditions([each.report for each in compared if each.report])
    return SideBySide(compared, list(dict.fromkeys(warnings)))


def _check_trial(name: str, number: int | None, count: int) -> None:
    if number is not None and number >= count:
        fix = f"Choose one from 0 to {count - 1}." if count else f"It is not a sweep, so leave out `:{number}`."
        raise InputError(f"{name} has no trial {number}.", fix)
