"""`np run --dry-run` of a sweep: its trials, and the tasks that each would add to the work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from np_cli.runner.plan import make_plan
from np_cli.runner.tasks import Builder, BuildTask, Quiet
from np_cli.workspace.experiment import ExperimentSpec


@dataclass(frozen=True)
class TrialTask:
    id: str
    key: str
    would_run: bool
    reason: str


@dataclass(frozen=True)
class PlannedTrial:
    trial: int
    settings: Mapping[str, object]
    tasks: Sequence[TrialTask]


@dataclass(frozen=True)
class SweepPreview:
    experiment: str
    notes: Sequence[str]
    trials: Sequence[PlannedTrial]


def preview_sweep(trials: Sequence[ExperimentSpec], *, force: bool = False, trust_code: bool = False) -> SweepPreview:
    builder = Builder(trials[0].workspace.state, Quiet(), trust_code=trust_code)
    plans = [make_plan(trial, builder) for trial in trials]
    makers: dict[str, int] = {}

    def planned(task: BuildTask, number: int) -> TrialTask:
        if task.key in makers:
            return TrialTask(task.id, task.key, False, f"shared with trial {makers[task.key]}")
        if not force and builder.store.find(task.key):
            return TrialTask(task.id, task.key, False, "cached")
        makers[task.key] = number
        return TrialTask(task.id, task.key, True, "--force" if force else "it is not in the store")

    rows = [
        PlannedTrial(number, plan.experiment.settings, [planned(task, number) for task in plan.tasks])
        for number, plan in enumerate(plans)
    ]
    return SweepPreview(trials[0].name, list(dict.fromkeys(note for plan in plans for note in plan.notes)), rows)
