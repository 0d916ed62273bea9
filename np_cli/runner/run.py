"""Running an experiment."""

import time
from collections.abc import Sequence
from pathlib import Path

from np_cli.config.problems import shown
from np_cli.errors import InputError, StepError
from np_cli.report.model import REPORT_FILE, Report
from np_cli.report.page import PAGE_FILE, render_page
from np_cli.runner.keys import digest
from np_cli.runner.plan import make_plan
from np_cli.runner.preview import remember_ingredients
from np_cli.runner.results import make_report
from np_cli.runner.tasks import Builder, Done, Observer, Quiet
from np_cli.workspace.experiment import file_digests, load_experiment
from np_cli.workspace.layout import write_whole
from np_cli.workspace.store import link_artifacts


class RunFailed(StepError):
    """A task failed. The report says how far the run came."""

    def __init__(self, cause: StepError, report: Report) -> None:
        super().__init__(cause.problem, cause.fix, cause.where)
        self.report = report


def run_experiment(
    folder: Path,
    assignments: Sequence[str] = (),
    *,
    force: bool = False,
    trust_code: bool = False,
    observer: Observer | None = None,
) -> Report:
    """Bad input leaves the last report as it is. A requirement that is not met is in the report, and is not raised."""
    experiment = load_experiment(folder, assignments)
    folder, files = experiment.folder, file_digests(experiment.folder)
    experiment.workspace.ensure_state()
    builder = Builder(experiment.workspace.state, observer or Quiet(), trust_code=trust_code)

    def refuse() -> None:
        raise InputError("This experiment is running already.", "Wait for that run, or stop it.", shown(folder))

    with builder.store.locked(f"experiment-{digest(experiment.name)}", refuse):
        plan = make_plan(experiment, builder)
        for note in plan.notes:
            builder.observer.noted(note)
        done: dict[str, Done] = {}
        stop: StepError | KeyboardInterrupt | None = None
        try:
            for task in plan.tasks:
                done[task.id] = builder.build(task, folder / "logs", force=force)
        except (StepError, KeyboardInterrupt) as error:
            stop = error
        report = make_report(plan, done, builder.hasher, files, stop)
        links = {step.artifacts: builder.store.artifacts(step.key) for step in report.steps if step.artifacts}
        for moved in link_artifacts(folder, links):
            builder.observer.noted(f"A folder stood where np links a step's result. It is now {shown(moved)}.")
        write_whole(folder / REPORT_FILE, report.model_dump_json(indent=2) + "\n")
        write_whole(folder / PAGE_FILE, render_page(report))
        remember_ingredients(experiment, [task for task in plan.tasks if task.id in done])
        _log(folder, report)
    if isinstance(stop, StepError):
        raise RunFailed(stop, report) from stop
    if stop:
        raise stop
    return report


def _log(folder: Path, report: Report) -> None:
    (folder / "logs").mkdir(exist_ok=True)
    tasks = ", ".join(f"{task.id} {task.status}" for task in (*report.steps, *report.tasks))
    with (folder / "logs" / "run.log").open("a", encoding="utf-8") as log:
        print(time.strftime("%Y-%m-%d %H:%M:%S"), f"{report.status}:", tasks, file=log)
