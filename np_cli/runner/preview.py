"""`np run --dry-run`: which tasks would run and why, in an experiment or in each trial of a sweep."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from np_cli.runner.configuration import task_settings
from np_cli.runner.keys import Ingredients, digest
from np_cli.runner.plan import make_plan
from np_cli.runner.tasks import Builder, BuildTask
from np_cli.workspace.experiment import ExperimentSpec
from np_cli.writing import write_whole

_IN_WORDS = {
    "input_model": "its input model",
    "entries": "its models or settings",
    "calibration": "the calibration data or batch size",
    "evaluation": "the evaluation data or batch size",
    "data": "the data or batch size",
    "labels": "the use of labels",
    "calibration_labels": "the use of calibration labels",
    "num_samples": "num_samples",
    "np": "np itself",
    "libraries": "a library",
}


@dataclass(frozen=True)
class PlannedTask:
    id: str
    key: str
    would_run: bool
    reason: str


@dataclass(frozen=True)
class ConfiguredTask(PlannedTask):
    settings: Mapping[str, object]


@dataclass(frozen=True)
class Preview:
    experiment: str
    model: str
    target: str
    gpu_device: str
    batch_size: int
    notes: Sequence[str]
    steps: Sequence[ConfiguredTask]
    tasks: Sequence[ConfiguredTask]  # all of them in order, the steps too


def preview_run(experiment: ExperimentSpec, builder: Builder, force: bool) -> Preview:
    plan, history = make_plan(experiment, builder), _history(experiment)
    settings = task_settings(experiment)

    def planned(task: BuildTask) -> ConfiguredTask:
        is_cached = not force and builder.store.find(task.key) is not None
        reason = "cached" if is_cached else "--force" if force else _why(task.ingredients, history.get(task.id))
        return ConfiguredTask(task.id, task.key, not is_cached, reason, settings.get(task.id, {}))

    project, device, batch_size = experiment.project, plan.chain.device, experiment.recipe.batch_size
    steps, tasks = list(map(planned, plan.chain.steps)), list(map(planned, plan.tasks))
    return Preview(experiment.name, project.model.name, project.target, device, batch_size, plan.notes, steps, tasks)


@dataclass(frozen=True)
class PlannedTrial:
    trial: int
    settings: Mapping[str, object]
    tasks: Sequence[PlannedTask]


@dataclass(frozen=True)
class SweepPreview:
    experiment: str
    notes: Sequence[str]
    trials: Sequence[PlannedTrial]


def preview_sweep(trials: Sequence[ExperimentSpec], builder: Builder, force: bool) -> SweepPreview:
    plans = [make_plan(trial, builder) for trial in trials]
    makers: dict[str, int] = {}

    def planned(task: BuildTask, number: int) -> PlannedTask:
        if task.key in makers:
            return PlannedTask(task.id, task.key, False, f"shared with trial {makers[task.key]}")
        if not force and builder.store.find(task.key):
            return PlannedTask(task.id, task.key, False, "cached")
        makers[task.key] = number
        return PlannedTask(task.id, task.key, True, "--force" if force else "it is not in the store")

    rows = [
        PlannedTrial(number, plan.experiment.settings, [planned(task, number) for task in plan.tasks])
        for number, plan in enumerate(plans)
    ]
    return SweepPreview(trials[0].name, list(dict.fromkeys(note for plan in plans for note in plan.notes)), rows)


def remember_ingredients(experiment: ExperimentSpec, tasks: Sequence[BuildTask]) -> None:
    path = _history_file(experiment)
    path.parent.mkdir(exist_ok=True)
    write_whole(path, json.dumps(_history(experiment) | {task.id: task.ingredients for task in tasks}))


def _history_file(experiment: ExperimentSpec) -> Path:
    return experiment.workspace.state / "history-1" / f"{digest(experiment.name)}.json"


def _history(experiment: ExperimentSpec) -> dict[str, Ingredients]:
    try:
        return TypeAdapter(dict[str, Ingredients]).validate_json(_history_file(experiment).read_bytes())
    except (OSError, ValueError):
        return {}


def _why(now: Ingredients, before: Ingredients | None) -> str:
    if before is None:
        return "it has not run here yet"
    changed = [_IN_WORDS.get(name, f"the {name}") for name in now if now[name] != before.get(name)]
    return f"changed: {', '.join(changed)}" if changed else "its result is missing from the store"
