"""Running an experiment: one plan, or one for each trial of its sweep."""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from np_cli.config.problems import Problems, shown
from np_cli.errors import InputError, NpError, StepError
from np_cli.report.comparison import unlike_conditions
from np_cli.report.model import REPORT_FILE, Report, Status, TrialReport
from np_cli.report.page import PAGE_FILE, render_page
from np_cli.report.trials import pareto_flags, sweep_status, trial_warnings
from np_cli.runner.executors import ExecutorChoice, open_executor
from np_cli.runner.keys import digest
from np_cli.runner.plan import make_plan
from np_cli.runner.preview import remember_ingredients
from np_cli.runner.results import make_report, refused_report
from np_cli.runner.schedule import Attempt, Schedule
from np_cli.runner.settings_digest import settings_digest
from np_cli.runner.space import explaining_lack_of_space
from np_cli.runner.tasks import Builder, Observer, Quiet
from np_cli.workspace.experiment import ExperimentSpec
from np_cli.workspace.store import TRIALS_FOLDER, link_artifacts
from np_cli.writing import write_whole

_PICTURES = "pictures-1"


class RunFailed(StepError):
    """A task failed. The report says how far the run came."""

    def __init__(self, cause: NpError, report: Report) -> None:
        super().__init__(cause.problem, cause.fix, cause.where)
        self.report = report


def run_trials(
    trials: Sequence[ExperimentSpec],
    *,
    force: bool = False,
    trust_code: bool = False,
    observer: Observer | None = None,
    executor: ExecutorChoice | None = None,
) -> Report:
    """Writes and returns the report, which records any unmet requirement. Bad input leaves the last report alone."""
    first, workspace = trials[0], trials[0].workspace
    name = workspace.name_of(first.folder)
    builder = Builder(workspace.state, observer or Quiet(), trust_code=trust_code, experiment=name)

    def refuse() -> None:
        raise InputError("This experiment is running already.", "Wait for that run, or stop it.", shown(first.folder))

    with explaining_lack_of_space():
        workspace.ensure_state()
        with builder.store.locked(f"experiment-{digest(first.name)}", refuse), closing(builder.claim):
            planned = [_plan(number, trial, builder) for number, trial in enumerate(trials)]
            attempts = [each for each in planned if isinstance(each, Attempt)]
            if attempts:
                _carry_out(attempts, builder, executor or ExecutorChoice(), force)
            stops = [each.stop if isinstance(each, Attempt) else each for each in planned]
            _refuse_bad_input(stops)
            reports = _reports(trials, planned, builder)
            report = _sweep_report(trials, reports) if first.settings else reports[0]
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


def _carry_out(attempts: Sequence[Attempt], builder: Builder, choice: ExecutorChoice, force: bool) -> None:
    builder.claim.add(task.key for attempt in attempts for task in attempt.plan.tasks)
    for note in dict.fromkeys(note for attempt in attempts for note in attempt.plan.notes):
        builder.observer.noted(note)
    try:
        with open_executor(choice, builder) as executor:
            Schedule(builder, executor, force=force).carry_out(attempts)
    except KeyboardInterrupt as interrupt:
        for attempt in attempts:
            if attempt.next_task():
                attempt.stop = interrupt


def _refuse_bad_input(stops: Sequence[BaseException | None]) -> None:
    """Input that only some trials cannot take fails those trials alone."""
    errors = [stop for stop in stops if isinstance(stop, InputError)]
    if len(errors) == len(stops):
        problems = Problems()
        for error in errors:
            problems.add(error)
        problems.raise_any()


def _reports(
    trials: Sequence[ExperimentSpec], planned: Sequence[Attempt | InputError], builder: Builder
) -> list[Report]:
    made = [
        make_report(each.plan, each.done, builder.hasher, trial.files, each.stop) if isinstance(each, Attempt) else each
        for trial, each in zip(trials, planned, strict=True)
    ]
    environment = next(each.environment for each in made if isinstance(each, Report))
    return [
        each if isinstance(each, Report) else refused_report(trial, each, environment)
        for trial, each in zip(trials, made, strict=True)
    ]


def _sweep_report(trials: Sequence[ExperimentSpec], reports: Sequence[Report]) -> Report:
    entries = []
    for number, (trial, report, pareto) in enumerate(zip(trials, reports, pareto_flags(reports), strict=True)):
        steps = [
            step.model_copy(update={"artifacts": step.artifacts and f"{TRIALS_FOLDER}/{number}/{step.artifacts}"})
            for step in report.steps
        ]
        fields: dict[str, Any] = dict(report) | {"steps": steps}
        entries.append(TrialReport(**fields, trial=number, settings=dict(trial.settings), pareto=pareto))
    status, failed = sweep_status(reports), [entry for entry in entries if entry.status is Status.FAILED]
    first_failure = (
        failed and f"{len(failed)} of {len(entries)} trials failed. Trial {failed[0].trial}: {failed[0].error}"
    )
    return Report(
        status=status,
        experiment=reports[0].experiment,
        error=first_failure or None,
        notes=list(dict.fromkeys(note for report in reports for note in report.notes)),
        warnings=trial_warnings(entries) + [f"The trials are not alike. {text}" for text in unlike_conditions(reports)],
        steps=[],
        profile=[],
        evaluate=[],
        tasks=[],
        checkpoints={},
        environment=reports[0].environment.model_copy(update={"settings_sha256": settings_digest(*trials)}),
        configuration={},
        trials=entries,
    )


def _publish(folder: Path, report: Report, builder: Builder) -> None:
    """The report goes first: if there is no room for it, the last one and its links stay as they were."""
    for name in (REPORT_FILE, PAGE_FILE):
        for partial in folder.glob(f".{name}.[0-9]*"):  # of a run that was killed while it wrote
            partial.unlink()
    write_whole(folder / REPORT_FILE, report.model_dump_json(indent=2) + "\n")
    builder.claim.drop_keys()
    for moved in link_artifacts(folder, _links(report, builder)):
        builder.observer.noted(f"A folder stood where np links a step's result. It is now {shown(moved)}.")
    write_whole(
        folder / PAGE_FILE,
        render_page(report, builder.store.root / _PICTURES / f"{digest(report.experiment)}.json"),
    )
    outcomes = [f"trial {trial.trial} {trial.status}" for trial in report.trials]
    outcomes += [f"{task.id} {task.status}" for task in (*report.steps, *report.tasks)]
    with suppress(OSError):
        (folder / "logs").mkdir(exist_ok=True)
        with (folder / "logs" / "run.log").open("a", encoding="utf-8") as log:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), f"{report.status}:", ", ".join(outcomes), file=log)


def _links(report: Report, builder: Builder) -> Mapping[str, Path]:
    steps = (step for each in (report, *report.trials) for step in each.steps)
    return {step.artifacts: builder.store.artifacts(step.key) for step in steps if step.artifacts}


def _raise_stop(stops: Sequence[BaseException], report: Report) -> None:
    for stop in stops:
        if isinstance(stop, KeyboardInterrupt):
            raise stop
    if stops and isinstance(cause := stops[0], NpError):
        raise RunFailed(StepError(report.error or "") if report.trials else cause, report) from cause
