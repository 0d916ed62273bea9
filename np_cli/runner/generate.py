"""Giving one prompt to an experiment's models. The steps that make them run if they must."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from np_cli.config.recipe import find_model
from np_cli.data.descriptions import GENERATING_TASKS
from np_cli.errors import InputError
from np_cli.machine.devices import CPU
from np_cli.models.source import guess_task
from np_cli.runner.plan import Plan, make_plan
from np_cli.runner.tasks import Builder
from np_cli.steps.jobs import ExportJob, GenerateJob, Mixed, ModelInput, PrepareJob
from np_cli.workspace.experiment import ExperimentSpec


def generate_answers(
    builder: Builder, experiment: ExperimentSpec, names: Sequence[str], prompt: str, max_tokens: int, *, chat: bool
) -> list[dict[str, Any]]:
    """An answer from each model that is named."""
    checkpoints = [find_model(name, experiment.recipe.checkpoints, "--checkpoint") for name in names]
    plan, logs = make_plan(experiment, builder), experiment.folder / "logs"
    if plan.route.generate is None or guess_task(experiment.project.model.source) not in GENERATING_TASKS:
        fix = "`np generate` takes a language, translation or speech model."
        raise InputError("This project's model does not generate text.", fix, experiment.project.model.where)
    wanted = [plan.models[checkpoint.position] for checkpoint in checkpoints]
    last = max((plan.tasks.index(model.task) for model in wanted if model.task), default=-1)
    for task in plan.tasks[: last + 1]:
        is_search = any(model.task is task and isinstance(model.input, Mixed) for model in wanted)
        if builder.build(task, logs).record.unmet and is_search:
            raise InputError("The search found no mix inside its budget.", "Raise `max_drop`.", task.id)
    models = tuple(_runnable(builder, plan, model.input, logs) for model in wanted)
    task = builder.task("generate", plan.route.generate, GenerateJob(models, prompt, max_tokens, chat, plan.device))
    answers = builder.build(task, logs, force=True).record.summary["answers"]
    return [{"model": checkpoint.name, **answer} for checkpoint, answer in zip(checkpoints, answers, strict=True)]


def _runnable(builder: Builder, plan: Plan, model: ModelInput, logs: Path) -> ModelInput:
    """Some families run only as graphs, which an experiment with no graph step has not made."""
    route, source = plan.route, plan.inputs["model"].source
    if route.measures_checkpoints or plan.models[0].task:
        return model
    assert route.prepare and route.export and not isinstance(model, Mixed)
    if model == source:
        task = builder.task("prepare_model", route.prepare, PrepareJob(source, CPU))
    else:
        task = builder.task("export", route.export, ExportJob(model, source, CPU))
    builder.build(task, logs)
    return task.output
