"""The plan: an experiment as a list of keyed tasks. Making it hashes the inputs, and opens no model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from np_cli.config.recipe import Recipe, Step
from np_cli.config.steps.kind import Form
from np_cli.config.suitability import check_measures
from np_cli.errors import InputError, SettingError
from np_cli.models.source import guess_task
from np_cli.runner.plan_measures import (
    divide_data,
    evaluate_job,
    labels_of,
    lm_tasks,
    one_at_a_time,
    profile_job,
    tokens_needed,
)
from np_cli.runner.plan_steps import Chain, Model
from np_cli.runner.routes import Route, choose_route
from np_cli.runner.tasks import Builder, BuildTask, Locate
from np_cli.steps.jobs import CheckJob, Data, Labels
from np_cli.workspace.experiment import ExperimentSpec
from np_cli.workspace.sources import Named, located, pointing_at


@dataclass(frozen=True)
class Plan:
    experiment: ExperimentSpec
    route: Route
    inputs: Mapping[str, Named[Any]]  # the user's files, as far as this experiment reads them
    device: str
    notes: Sequence[str]
    calibration: Data | None
    check: BuildTask | None
    program: BuildTask | None  # the capture, for a target that lowers programs
    steps: Sequence[BuildTask]  # one for each step of the recipe
    models: Sequence[Model]  # by checkpoint position: INPUT_MODEL, then each step's result
    profile: BuildTask | None
    evaluate: BuildTask | None
    tasks: Sequence[BuildTask]  # all, in an order in which they can run


def make_plan(experiment: ExperimentSpec, builder: Builder) -> Plan:
    project, recipe = experiment.project, experiment.recipe
    is_measured = bool(recipe.profiles or recipe.evaluations)
    reads_weights = is_measured or not recipe.steps or not all(step.kind.passes_on for step in recipe.steps)
    model = replace(project.model, source=replace(project.model.source, weights=reads_weights))
    with pointing_at(model.where):
        route, locate = choose_route(model.source, project.target), _locator(experiment)
    calibration, evaluation, notes = divide_data(project, recipe)
    chain = Chain(experiment, model.source, route, builder, locate)
    inputs = project.inputs() | {"model": model}
    for named in inputs.values():
        with pointing_at(named.where):
            builder.hasher.contents(named.source)
    check_measures(recipe, guess_task(model.source), has_data=evaluation is not None)

    check = None
    if is_measured or calibration or chain.makes_graphs:
        checked = CheckJob(
            model.source,
            calibration if recipe.steps or (recipe.profiles and not evaluation) else None,
            evaluation if is_measured else None,
            labels_of(recipe),
            Labels.NEEDED if _budgets_on_labels(recipe) else Labels.UNUSED,
            lm_tasks(recipe),
            tokens_needed(recipe)[0],
        )
        check = builder.task("check_inputs", route.check, checked, locate) if reads_weights else None
    elif not any(step.kind.takes is Form.GRAPH for step in recipe.steps):
        notes = []  # nothing runs on random inputs
    for step in recipe.steps:
        data = calibration if step.kind.uses_batch_size else one_at_a_time(calibration)
        chain.add(step, None if step.kind.passes_on else data, _step_locator(step, locate))

    measured, device = chain.measured() if is_measured else [], chain.device
    profile = evaluate = None
    if recipe.profiles:
        timed = profile_job(recipe, measured, one_at_a_time(evaluation or calibration), device)
        profile = builder.task("profile", route.profile, timed, locate)
    if recipe.evaluations:
        judged = evaluate_job(recipe, measured, evaluation, device, calibration if recipe.steps else None)
        evaluate = builder.task("evaluate", route.evaluate, judged, locate)
    tasks = [task for task in (check, *chain.tasks, profile, evaluate) if task]
    return Plan(
        experiment,
        route,
        inputs,
        device,
        notes + chain.notes,
        calibration,
        check,
        chain.program,
        chain.steps,
        chain.models,
        profile,
        evaluate,
        tasks,
    )


def _budgets_on_labels(recipe: Recipe) -> list[str]:
    """The place of each budget that needs labels."""
    budgets = ((step, step.resolved.budget) for step in recipe.steps)
    return [step.place_of(budget.key).where for step, budget in budgets if budget and budget.needs_labels]


def _locator(experiment: ExperimentSpec) -> Locate:
    def locate(error: InputError) -> InputError:
        key = error.key if isinstance(error, SettingError) else ()
        if key == ("batch_size",):
            return located(error, experiment.batch_size_where)
        if key == ("tokens_needed",):
            return located(error, tokens_needed(experiment.recipe)[1])
        if key[:1] == ("task",):
            requests = (request for entry in experiment.recipe.evaluations for request in entry.metrics or ())
            return located(error, next(each.where for each in requests if each.task and each.task.name == key[1]))
        if key == ("calibration", "labels"):
            return located(error, _budgets_on_labels(experiment.recipe)[0], "The budget needs calibration labels. ")
        if key == ("evaluation", "labels"):
            use = experiment.recipe.label_uses()[0]
            return located(error, use.where, f"{use.metric} needs labels. ")
        return error if error.where else located(error, experiment.project.model.where)

    return locate


def _step_locator(step: Step, otherwise: Locate) -> Locate:
    return lambda error: (
        step.locate(error) if isinstance(error, SettingError) and error.key != ("batch_size",) else otherwise(error)
    )
