"""`np run --dry-run`: which tasks would run and why, in an experiment or in each trial of a sweep."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from np_cli.quantize.llm.settings import LlmSettings
from np_cli.runner.configuration import task_settings
from np_cli.runner.keys import Ingredients, digest
from np_cli.runner.plan import Plan, make_plan
from np_cli.runner.tasks import Builder, BuildTask
from np_cli.search.settings import SearchSettings
from np_cli.steps.jobs import CheckpointJob
from np_cli.workspace.experiment import ExperimentSpec
from np_cli.writing import write_whole

_ESTIMATORS = {LlmSettings: "advanced_quantize.estimate", SearchSettings: "mixed_precision_search.estimate"}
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
    estimates: Mapping[str, Mapping[str, float]]  # by step, of those that would run and can tell


def preview_run(experiment: ExperimentSpec, builder: Builder, force: bool) -> Preview:
    plan, history = make_plan(experiment, builder), _history(experiment)
    settings = task_settings(experiment)

    def planned(task: BuildTask) -> ConfiguredTask:
        is_cached = not force and builder.store.find(task.key) is not None
        reason = "cached" if is_cached else "--force" if force else _why(task.ingredients, history.get(task.id))
        return ConfiguredTask(task.id, task.key, not is_cached, reason, settings.get(task.id, {}))

    project, device, batch_size = experiment.project, plan.chain.device, experiment.recipe.batch_size
    steps, tasks = list(map(planned, plan.chain.steps)), list(map(planned, plan.tasks))
    running = [task for task, step in zip(plan.chain.steps, steps, strict=True) if step.would_run]
    estimates = _estimates(plan, running, builder)
    facts = experiment.name, project.model.name, project.target, device, batch_size
    return Preview(*facts, plan.notes, steps, tasks, estimates)


def _estimates(plan: Plan, steps: Sequence[BuildTask], builder: Builder) -> dict[str, Mapping[str, float]]:
    """No step changes a checkpoint's shapes, so none has to run first. An adapter would have to be merged."""
    estimates, model = dict[str, Mapping[str, float]](), plan.inputs["model"].source
    for step in steps:
        if isinstance(step.job, CheckpointJob) and (adapter := _ESTIMATORS.get(type(step.job.settings))):
            if builder.hasher.located(model).needs_conversion:
                break
            job = replace(step.job, model=model)
            task = builder.task(f"estimate_{step.id}", adapter, job, step.locate)
            with tempfile.TemporaryDirectory() as logs:
                estimates[step.id] = builder.build(task, Path(logs)).record.summary
    return estimates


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
    notes = list(dict.fromkeys(note for plan in plans for note in plan.notes))
    notes += ["This is the most that could run: trials that cannot win are passed over."] * bool(
        trials[0].recipe.winner
    )
    return SweepPreview(trials[0].name, notes, rows)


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
