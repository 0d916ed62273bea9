"""What a plan measures: on which samples, and with one task for all profile entries and one for all evaluations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from np_cli.config.recipe import Evaluation, MetricRequest, NamedModel, Recipe
from np_cli.data.descriptions import DataSource
from np_cli.measure.harness.files import LmTask
from np_cli.measure.metrics import Metric
from np_cli.runner.environment import machine_identity
from np_cli.steps.jobs import Data, EvaluateJob, Labels, ModelInput, Pair, Part, ProfileJob, Timing
from np_cli.workspace.experiment import ProjectSpec
from np_cli.workspace.sources import Named


@dataclass(frozen=True)
class ComparedModels:
    """The metrics of an evaluate entry that concern one pair of models."""

    evaluation: Evaluation
    source: NamedModel
    target: NamedModel
    metrics: tuple[Metric, ...]
    tasks: tuple[LmTask, ...] = ()


def divide_data(project: ProjectSpec, recipe: Recipe) -> tuple[Data | None, Data | None, list[str]]:
    """The samples that steps may see, the samples that results are measured on, and what to tell the user."""

    def use(named: Named[DataSource], part: Part = Part.WHOLE) -> Data:
        return Data(named.source, part, recipe.batch_size)

    calibration, evaluation = project.calibration, project.evaluation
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


def one_at_a_time(data: Data | None) -> Data | None:
    return data and replace(data, batch_size=1)


def lm_tasks(recipe: Recipe) -> tuple[LmTask, ...]:
    return tuple(task for comparison in comparisons_of(recipe) for task in comparison.tasks)


def tokens_needed(recipe: Recipe) -> tuple[int, str]:
    """The most tokens that an entry asks a language model to read at once, and where it does."""
    timed = [((each.detail.prompt_tokens or 0) + (each.detail.new_tokens or 0), each.where) for each in recipe.profiles]
    return max([(0, ""), *timed, *((each.sequence_length or 0, each.where) for each in recipe.evaluations)])


def profile_job(recipe: Recipe, models: Sequence[ModelInput], data: Data | None, device: str) -> ProfileJob:
    """`models` holds the input model, then each step's result."""
    timings = tuple(Timing(models[each.checkpoint.position], **dict(each.detail)) for each in recipe.profiles)
    return ProfileJob(timings, data, device, machine_identity())


def evaluate_job(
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
    return EvaluateJob(pairs, data, labels_of(recipe), device, recipe.batch_size, calibration)


def comparisons_of(recipe: Recipe) -> list[ComparedModels]:
    return [comparison for entry in recipe.evaluations for comparison in _comparisons(entry)]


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


def labels_of(recipe: Recipe) -> Labels:
    if recipe.label_uses():
        return Labels.NEEDED
    return Labels.WELCOME if any(entry.metrics is None for entry in recipe.evaluations) else Labels.UNUSED
