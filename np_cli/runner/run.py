"""Running an experiment: one plan, or one for each trial of its sweep."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from np_cli.config.problems import Problems, shown
from np_cli.errors import InputError, NpError, StepError
from np_cli.report.model import REPORT_FILE, Report, Status
from np_cli.report.page import PAGE_FILE, render_page
from np_cli.runner.contest.run import Contest
from np_cli.runner.executors import RunOptions, open_executor
from np_cli.runner.keys import digest
from np_cli.runner.plan import make_plan
from np_cli.runner.preview import remember_ingredients
from np_cli.runner.results import make_report, sweep_report
from np_cli.runner.schedule import Attempt, Schedule
from np_cli.runner.space import explaining_lack_of_space
from np_cli.runner.tasks import Builder, Observer
from np_cli.workspace.experiment import ExperimentSpec
from np_cli.workspace.store import link_artifacts
from np_cli.writing import write_whole

_PICTURES = "pictures-1"


class RunFailed(StepError):
    """A task failed. The report says how far the run came."""

    def __init__(self, cause: NpError, report: Report) -> None:
        super().__init__(cause.problem, cause.fix, cause.where)
        self.report = report
        self.args = (cause, report)  # so that it crosses a process boundary whole


def run_trials(trials: Sequence[ExperimentSpec], options: RunOptions, observer: Observer) -> Report:
    """Writes and returns the report, which records any unmet requirement. Bad input leaves the last report alone."""
    first, workspace = trials[0], trials[0].workspace
    name = workspace.name_of(first.folder)
    builder = Builder(workspace.state, observer, trust_code=options.trust_code, experiment=name)
    hasher = builder.hasher

    def refuse() -> None:
        raise InputError("This experiment is running already.", "Wait for that run, or stop it.", shown(first.folder))

    with explaining_lack_of_space():
        workspace.ensure_state()
        with builder.store.locked(f"experiment-{digest(first.name)}", refuse), closing(builder.claim):
            planned = [_plan(number, trial, builder) for number, trial in enumerate(trials)]
            attempts = [each for each in planned if isinstance(each, Attempt)]
            contest = Contest(trials, planned, builder) if first.recipe.winner else None
            if attempts:
                _carry_out(attempts, builder, options, contest)
            stops = [each.stop if isinstance(each, Attempt) else each for each in planned]
            verdicts = contest.verdicts() if contest else None
            # A trial that was passed over says nothing of the input.
            _refuse_bad_input(list(filter(None, stops)) if verdicts and not verdicts.has_results else stops)
            report = (
                sweep_report(trials, planned, hasher, verdicts) if first.settings else make_report(attempts[0], hasher)
            )
            _publish(first.folder, report, builder)
            if not first.settings:
                remember_ingredients(first, [task for task in attempts[0].plan.tasks if task.id in attempts[0].done])
    _raise_stop(list(filter(None, stops)), report)
    return report


def _plan(number: int, trial: ExperimentSpec, builder: Builder) -> Attempt | InputError:
    try:
        plan, logs = make_plan(trial, builder), trial.folder / "logs"
    except InputError as error:
        if not trial.settings:
            raise
        builder.observer.noted(f"Trial {number} cannot run: {error}")
        return error
    return Attempt(plan, logs / f"trial_{number}", f"trial {number}") if trial.settings else Attempt(plan, logs)


def _carry_out(attempts: Sequence[Attempt], builder: Builder, options: RunOptions, contest: Contest | None) -> None:
    builder.claim.add(task.key for attempt in attempts for task in attempt.plan.tasks)
    for note in dict.fromkeys(note for attempt in attempts for note in attempt.plan.notes):
        builder.observer.noted(note)
    try:
        with open_executor(options, builder) as executor:
            schedule = Schedule(builder, executor, force=options.force)
            if contest:
                contest.hold(schedule)
            else:
                schedule.carry_out(attempts)
    except KeyboardInterrupt as interrupt:
        # With none unfinished, the finalists were being timed or confirmed.
        for attempt in [each for each in attempts if each.next_task()] or (attempts[-1:] if contest else ()):
            attempt.stop = interrupt


def _refuse_bad_input(stops: Sequence[BaseException | None]) -> None:
    """Raises the input errors if every trial has one. Otherwise only the trials that have one fail."""
    errors = [stop for stop in stops if isinstance(stop, InputError)]
    if stops and len(errors) == len(stops):
        Problems(errors).raise_any()


def _publish(folder: Path, report: Report, builder: Builder) -> None:
    """The report goes first: if there is no room for it, the last one and its links stay as they were."""
    for name in (REPORT_FILE, PAGE_FILE):
        for partial in folder.glob(f".{name}.[0-9]*"):  # of a run that was killed while it wrote
            partial.unlink()
    write_whole(folder / REPORT_FILE, report.model_dump_json(indent=2) + "\n")
    builder.claim.drop_keys()
    steps = (step for each in (report, *report.trials) for step in each.steps)
    links = {step.artifacts: builder.store.artifacts(step.key) for step in steps if step.artifacts}
    for moved in link_artifacts(folder, links):
        builder.observer.noted(f"A folder stood where np links a step's result. It is now {shown(moved)}.")
    kept_pictures = builder.store.root / _PICTURES / f"{digest(report.experiment)}.json"
    write_whole(folder / PAGE_FILE, render_page(report, kept_pictures))
    outcomes = [f"trial {trial.trial} {trial.status}" for trial in report.trials]
    outcomes += [f"{task.id} {task.status}" for task in (*report.steps, *report.tasks)]
    with suppress(OSError):
        (folder / "logs").mkdir(exist_ok=True)
        with (folder / "logs" / "run.log").open("a", encoding="utf-8") as log:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), f"{report.status}:", ", ".join(outcomes), file=log)


def _raise_stop(stops: Sequence[BaseException], report: Report) -> None:
    for stop in stops:
        if isinstance(stop, KeyboardInterrupt):
            raise stop
    if report.status is Status.FAILED and isinstance(cause := stops[0], NpError):
        raise RunFailed(StepError(report.error or "") if report.trials else cause, report) from cause
