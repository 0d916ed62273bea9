"""Looking into an experiment's graph_quantize step without running it. The steps before it run if they must."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from np_cli.config.recipe import Step
from np_cli.config.steps.graph_quantize import GRAPH_QUANTIZE
from np_cli.engines.graph.quantize.settings import DamageMetric, QuantizeSettings
from np_cli.errors import InputError
from np_cli.runner.plan import Plan, make_plan
from np_cli.runner.tasks import Builder
from np_cli.steps.jobs import ModulesJob, SensitivityJob, StepJob
from np_cli.workspace.experiment import Experiment


def list_modules(builder: Builder, experiment: Experiment, step_id: str | None) -> Sequence[Mapping[str, Any]]:
    step, plan = _find_step(experiment, step_id), make_plan(experiment, builder)
    if step is None:
        job = ModulesJob(plan.models[-1].output, QuantizeSettings(), None)
        rows = _look(builder, plan, None, "modules", job)["modules"]
        return [row | {"precision": "float", "chosen_by": "no graph_quantize step"} for row in rows]
    finished = builder.store.find(plan.models[step.position].key)
    search = finished.summary["automatic"] if finished else None
    job = ModulesJob(plan.models[step.position - 1].output, step.resolved.settings, search and search["modules"])
    return _look(builder, plan, step, "modules", job)["modules"]


def analyze_sensitivity(
    builder: Builder, experiment: Experiment, step_id: str | None, metric: DamageMetric, samples: int
) -> Mapping[str, Any]:
    if (step := _find_step(experiment, step_id)) is None:
        fix = "Add one to run.yaml: its scheme is what each module is tried at."
        raise InputError("This experiment has no graph_quantize step.", fix, experiment.name)
    plan = make_plan(experiment, builder)
    own = plan.models[step.position].job
    assert isinstance(own, StepJob)
    without_search = replace(own, settings=replace(own.settings, automatic=None), machine=None)
    return _look(builder, plan, step, "sensitivity", SensitivityJob(without_search, metric, samples))


def _find_step(experiment: Experiment, step_id: str | None) -> Step | None:
    """The one named, or else the first."""
    steps = {step.id: step for step in experiment.recipe.steps if step.kind is GRAPH_QUANTIZE}
    if step_id and step_id.lower() not in steps:
        fix = f"Available: {', '.join(steps)}." if steps else "Leave it out."
        raise InputError(f"`{step_id}` is not a graph_quantize step of this experiment.", fix, "--step")
    return steps[step_id.lower()] if step_id else next(iter(steps.values()), None)


def _look(builder: Builder, plan: Plan, step: Step | None, function: str, job: object) -> Mapping[str, Any]:
    logs = plan.experiment.folder / "logs"
    for task in (plan.check, *plan.models[: step.position if step else None]):
        builder.build(task, logs)
    locate = plan.models[step.position if step else 0].locate
    return builder.build(builder.task(function, f"graph_quantize.{function}", job, locate), logs).record.summary
