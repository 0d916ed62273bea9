"""Looking at an experiment's models: their modules, sensitivity and answers. The steps before run if they must."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from np_cli.config.recipe import Step, find_model
from np_cli.config.steps.advanced_quantize import ADVANCED_QUANTIZE
from np_cli.config.steps.graph_quantize import GRAPH_QUANTIZE
from np_cli.data.descriptions import GENERATING_TASKS
from np_cli.errors import InputError
from np_cli.machine.devices import CPU
from np_cli.models.source import guess_task
from np_cli.quantize.graph.settings import ErrorMetric, QuantizeSettings
from np_cli.runner.plan import Plan, make_plan
from np_cli.runner.tasks import Builder, BuildTask
from np_cli.steps.jobs import (
    CheckpointJob,
    ExportJob,
    GenerateJob,
    Mixed,
    ModelInput,
    ModulesJob,
    PrepareJob,
    SensitivityJob,
    StepJob,
)
from np_cli.workspace.experiment import ExperimentSpec


def list_modules(builder: Builder, experiment: ExperimentSpec, step_id: str | None) -> Sequence[Mapping[str, Any]]:
    step = _find_step(experiment, step_id, (GRAPH_QUANTIZE.name, ADVANCED_QUANTIZE.name))
    plan = make_plan(experiment, builder)
    chain, adapter = plan.chain, f"{plan.chain.route.inspect}.modules"
    if step is None:
        last = chain.program.output if chain.program else chain.unconverted[-1].input
        if not isinstance(last, Path) or not chain.route.steps:
            fix = "Add advanced_quantize or graph_quantize to run.yaml."
            raise InputError("No step of this experiment gives modules a precision.", fix, experiment.name)
        job = ModulesJob(last, QuantizeSettings(), None, chain.route.target)
        rows = _inspect(builder, plan, None, adapter, job)["modules"]
        return [row | {"precision": "float", "chosen_by": "no graph_quantize step"} for row in rows]
    task = chain.steps[step.position - 1]
    if isinstance(task.job, CheckpointJob):  # no step changes a checkpoint's modules, so none has to run
        on_input = replace(task.job, model=plan.inputs["model"].source, data=None)
        listing = builder.task("modules", "advanced_quantize.modules", on_input, task.locate)
        return builder.build(listing, experiment.folder / "logs").record.summary["modules"]
    assert isinstance(task.job, StepJob)
    finished = builder.store.find(task.key)
    search = finished.summary.get("automatic") if finished else None
    job = ModulesJob(task.job.input_model, step.resolved.settings, search and search["modules"], chain.route.target)
    return _inspect(builder, plan, task, adapter, job)["modules"]


def analyze_sensitivity(
    builder: Builder, experiment: ExperimentSpec, step_id: str | None, metric: ErrorMetric, samples: int
) -> Mapping[str, Any]:
    if (step := _find_step(experiment, step_id, (GRAPH_QUANTIZE.name,))) is None:
        fix = "Add one to run.yaml: its scheme is what each module is tried at."
        raise InputError("This experiment has no graph_quantize step.", fix, experiment.name)
    plan = make_plan(experiment, builder)
    task = plan.chain.steps[step.position - 1]
    assert isinstance(task.job, StepJob)
    without_search = replace(task.job, settings=replace(task.job.settings, automatic=None), machine=None)
    job = SensitivityJob(without_search, metric, samples)
    return _inspect(builder, plan, task, f"{plan.chain.route.inspect}.sensitivity", job)


def generate_answers(
    builder: Builder, experiment: ExperimentSpec, names: Sequence[str], prompt: str, max_tokens: int, *, chat: bool
) -> list[dict[str, Any]]:
    """An answer from each model that is named."""
    stages = [find_model(name, experiment.recipe.stages, "--checkpoint") for name in names]
    plan, logs = make_plan(experiment, builder), experiment.folder / "logs"
    if plan.chain.route.generate is None or guess_task(experiment.project.model.source) not in GENERATING_TASKS:
        fix = "`np generate` takes a language, translation or speech model."
        raise InputError("This project's model does not generate text.", fix, experiment.project.model.where)
    wanted = [plan.chain.models[stage.position] for stage in stages]
    last = max((plan.tasks.index(model.task) for model in wanted if model.task), default=-1)
    for task in plan.tasks[: last + 1]:
        is_search = any(model.task is task and isinstance(model.input, Mixed) for model in wanted)
        if builder.build(task, logs).record.unmet and is_search:
            raise InputError("The search found no mix inside its budget.", "Raise `max_drop`.", task.id)
    models = tuple(_runnable(builder, plan, model.input, logs) for model in wanted)
    job = GenerateJob(models, prompt, max_tokens, chat, plan.chain.device)
    task = builder.task("generate", plan.chain.route.generate, job)
    answers = builder.build(task, logs, force=True).record.summary["answers"]
    return [{"model": stage.name, **answer} for stage, answer in zip(stages, answers, strict=True)]


def _runnable(builder: Builder, plan: Plan, model: ModelInput, logs: Path) -> ModelInput:
    """Some families run only as graphs, which an experiment with no graph step has not made."""
    route, source = plan.chain.route, plan.inputs["model"].source
    if route.measures_checkpoints or plan.chain.models[0].task:
        return model
    assert route.prepare and route.export and not isinstance(model, Mixed)
    if model == source:
        task = builder.task("prepare_model", route.prepare, PrepareJob(source, CPU))
    else:
        task = builder.task("export", route.export, ExportJob(model, source, CPU))
    builder.build(task, logs)
    return task.output


def _find_step(experiment: ExperimentSpec, step_id: str | None, kinds: Sequence[str]) -> Step | None:
    """The one named, or else the first of the first kind that is present."""
    steps = {step.id: step for kind in kinds for step in experiment.recipe.steps if step.kind.name == kind}
    if step_id and step_id.lower() not in steps:
        fix = f"Available: {', '.join(steps)}." if steps else "Leave it out."
        raise InputError(f"`{step_id}` is not a {' or '.join(kinds)} step of this experiment.", fix, "--step")
    return steps[step_id.lower()] if step_id else next(iter(steps.values()), None)


def _inspect(builder: Builder, plan: Plan, step: BuildTask | None, adapter: str, job: object) -> Mapping[str, Any]:
    """Builds what a step needs as its input, and then returns the summary of the job that inspects it."""
    logs, chain = plan.experiment.folder / "logs", plan.chain
    inputs = (
        [chain.program]
        if chain.program
        else [*chain.steps, *chain.ladders, *(model.task for model in chain.unconverted)]
    )
    for task in plan.tasks:
        if task is step:
            break
        if task is plan.check or task in inputs:
            builder.build(task, logs)
    locate = (step or plan.tasks[0]).locate
    return builder.build(builder.task(adapter.partition(".")[2], adapter, job, locate), logs).record.summary
