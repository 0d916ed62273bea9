"""The plan: an experiment as a list of keyed tasks. Making it hashes the inputs, and opens no model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from np_cli.config.recipe import Evaluation, MetricRequest, NamedModel, Recipe, Step
from np_cli.config.steps.kind import Form
from np_cli.config.suitability import check_measures
from np_cli.data.descriptions import DataSource
from np_cli.errors import InputError, SettingError
from np_cli.measure.harness.files import LmTask
from np_cli.measure.metrics import Metric
from np_cli.models.source import guess_task
from np_cli.runner.environment import machine_identity
from np_cli.runner.plan_steps import Chain
from np_cli.runner.routes import choose_route
from np_cli.runner.tasks import Builder, BuildTask, Locate
from np_cli.steps.jobs import CheckJob, Data, EvaluateJob, Fold, Labels, ModelInput, Pair, Part, ProfileJob, Timing
from np_cli.workspace.experiment import ExperimentSpec, ProjectSpec
from np_cli.workspace.sources import Named, located, pointing_at


@dataclass(frozen=True)
class ComparedModels:
    """The metrics of an evaluate entry that concern one pair of models."""

    evaluation: Evaluation
    source: NamedModel
    target: NamedModel
    metrics: tuple[Metric, ...]
    tasks: tuple[LmTask, ...] = ()


@dataclass(frozen=True)
class Plan:
    experiment: ExperimentSpec
    inputs: Mapping[str, Named[Any]]  # the user's files, as far as this experiment reads them
    notes: Sequence[str]
    calibration: Data | None
    check: BuildTask | None
    chain: Chain  # the steps, and the models that they make
    profile: BuildTask | None
    evaluate: BuildTask | None
    tasks: Sequence[BuildTask]  # all, in an order in which they can run
    measured: Sequence[ModelInput]  # by position, as `profile` and `evaluate` take them
    confirm: BuildTask | None = None  # for a sweep's winner: `evaluate` on other samples, if there are any
    pooled: BuildTask | None = None  # and on both its own and those


def make_plan(experiment: ExperimentSpec, builder: Builder) -> Plan:
    project, recipe = experiment.project, experiment.recipe
    is_measured = bool(recipe.profiles or recipe.evaluations)
    reads_weights = is_measured or not recipe.steps or not all(step.kind.passes_on for step in recipe.steps)
    model = replace(project.model, source=replace(project.model.source, weights=reads_weights))
    with pointing_at(model.where):
        route, locate = choose_route(model.source, project.target), _locator(experiment)
    calibration, evaluation, notes = _divide_data(project, recipe)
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
            _labels_of(recipe),
            Labels.NEEDED if _budgets_on_labels(recipe) else Labels.UNUSED,
            tuple(task for comparison in comparisons_of(recipe) for task in comparison.tasks),
            _tokens_needed(recipe)[0],
        )
        check = builder.task("check_inputs", route.check, checked, locate) if reads_weights else None
    elif not any(step.kind.takes is Form.GRAPH for step in recipe.steps):
        notes = []  # nothing runs on random inputs
    for step in recipe.steps:
        data = calibration if step.kind.uses_batch_size else _one_at_a_time(calibration)
        chain.add(step, None if step.kind.passes_on else data, _step_locator(step, locate))

    any_data = _one_at_a_time(calibration or (evaluation if is_measured else None))
    chain.convert(any_data)
    measured, device = chain.measured(any_data) if is_measured else [], chain.device
    profile = evaluate = confirm = pooled = None
    if recipe.profiles:
        timed = _profile_job(recipe, measured, _one_at_a_time(evaluation or calibration), device)
        profile = builder.task("profile", route.profile, timed, locate)
    if recipe.evaluations:
        judged = _evaluate_job(recipe, measured, evaluation, device, calibration if recipe.steps else None)
        if recipe.winner and evaluation:
            folds = (replace(evaluation, fold=Fold(index, recipe.winner.samples)) for index in (0, 1, None))
            judged, confirming, pooling = (replace(judged, data=fold) for fold in folds)
            confirm = builder.task("confirm", route.evaluate, confirming, locate)
            pooled = builder.task("confirm_pooled", route.evaluate, pooling, locate)
        evaluate = builder.task("evaluate", route.evaluate, judged, locate)
    tasks = [task for task in (check, *chain.tasks, profile, evaluate) if task]
    notes = notes + chain.notes
    return Plan(
        experiment, inputs, notes, calibration, check, chain, profile, evaluate, tasks, measured, confirm, pooled
    )


def _divide_data(project: ProjectSpec, recipe: Recipe) -> tuple[Data | None, Data | None, list[str]]:
    """The samples that steps may see, the samples that results are measured on, and what to tell the user."""

    def use(named: Named[DataSource], part: Part = Part.WHOLE) -> Data:
        return Data(named.source, part, recipe.batch_size, is_halved=bool(recipe.winner) and part is not Part.WHOLE)

    calibration, evaluation = project.calibration, project.evaluation
    if recipe.winner and calibration and evaluation and calibration.source == evaluation.source:
        evaluation = None
    if calibration and evaluation:
        same = calibration.source.path == evaluation.source.path and recipe.steps and recipe.evaluations
        note = "Calibration and evaluation are the same samples, so the scores may flatter the result."
        return use(calibration), use(evaluation), [note] if same else []
    only = calibration or evaluation
    if only is None:
        return None, None, ["The project has no data, so every check and measurement runs on random inputs."]
    calibrates = any(
        step.resolved.needs_calibration or (calibration and step.resolved.welcomes_calibration) for step in recipe.steps
    )
    if recipe.winner:  # all trials are judged on the same samples, whether they calibrate or not
        note = f"{only.name} is split, with a fixed seed, into samples that calibrate, choose and confirm."
        return use(only, Part.CALIBRATION), use(only, Part.EVALUATION), [note]
    if calibrates and recipe.evaluations:
        note = f"{only.name} is the only data set, so it is split, with a fixed seed, into calibration and evaluation."
        return use(only, Part.CALIBRATION), use(only, Part.EVALUATION), [note]
    if calibrates:
        return use(only), None, [] if calibration else [f"There is no calibration set, so {only.name} serves as one."]
    if calibration:
        note = f"There is no evaluation set, so results are measured on {only.name}, which the steps see too."
        return use(only), use(only), [note] if recipe.evaluations else []
    note = "There is no calibration set and no step needs one, so the steps check themselves on random inputs."
    return None, use(only), [note] if recipe.steps else []


def _tokens_needed(recipe: Recipe) -> tuple[int, str]:
    """The most tokens that an entry asks a language model to read at once, and where it does."""
    timed = [((each.detail.prompt_tokens or 0) + (each.detail.new_tokens or 0), each.where) for each in recipe.profiles]
    return max([(0, ""), *timed, *((each.sequence_length or 0, each.where) for each in recipe.evaluations)])


def _profile_job(recipe: Recipe, models: Sequence[ModelInput], data: Data | None, device: str) -> ProfileJob:
    """`models` holds the input model, then each step's result."""
    timings = tuple(Timing(models[each.stage.position], **dict(each.detail)) for each in recipe.profiles)
    return ProfileJob(timings, data, device, machine_identity())


def _evaluate_job(
    recipe: Recipe, models: Sequence[ModelInput], data: Data | None, device: str, calibration: Data | None
) -> EvaluateJob:
    pairs = tuple(
        Pair(
            models[each.source.position],
            models[each.target.position],
            each.metrics,
            not each.evaluation.metrics,
            each.tasks,
            each.evaluation.sequence_length,
            each.evaluation.num_samples,
        )
        for each in comparisons_of(recipe)
    )
    return EvaluateJob(pairs, data, _labels_of(recipe), device, recipe.batch_size, calibration)


def comparisons_of(recipe: Recipe) -> list[ComparedModels]:
    found = [comparison for entry in recipe.evaluations for comparison in _comparisons(entry)]
    return list(map(_with_divergence, found)) if recipe.winner else found


def _with_divergence(comparison: ComparedModels) -> ComparedModels:
    """The KLD shows whether a trial's accuracy on a few samples is luck."""
    required = (each.metric for each in comparison.evaluation.requirements)
    if Metric.KLD in comparison.metrics or not any(each.needs_labels and each.counts_decisions for each in required):
        return comparison
    return replace(comparison, metrics=(*comparison.metrics, Metric.KLD))


def _comparisons(evaluation: Evaluation) -> list[ComparedModels]:
    if evaluation.metrics is None:
        required = tuple(requirement.metric for requirement in evaluation.requirements)
        return [ComparedModels(evaluation, evaluation.source, evaluation.target, required)]
    by_pair: dict[tuple[NamedModel, NamedModel], list[MetricRequest]] = {}
    for request in evaluation.metrics:
        by_pair.setdefault((request.source, request.target), []).append(request)
    return [
        ComparedModels(
            evaluation,
            *pair,
            tuple(dict.fromkeys(each.metric for each in requests)),
            tuple(dict.fromkeys(each.task for each in requests if each.task)),
        )
        for pair, requests in by_pair.items()
    ]


def _labels_of(recipe: Recipe) -> Labels:
    if recipe.label_uses():
        return Labels.NEEDED
    return Labels.WELCOME if any(entry.metrics is None for entry in recipe.evaluations) else Labels.UNUSED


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
            return located(error, _tokens_needed(experiment.recipe)[1])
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


def _one_at_a_time(data: Data | None) -> Data | None:
    return data and replace(data, batch_size=1)
