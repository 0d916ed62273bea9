"""The plan's measurements: one task for every profile entry, and one for every evaluate entry."""

from collections.abc import Sequence
from dataclasses import dataclass

from np_cli.config.recipe import Checkpoint, Evaluation, Recipe
from np_cli.engines.measure.metrics import Metric
from np_cli.runner.environment import machine_identity
from np_cli.steps.jobs import Data, EvaluateJob, Labels, ModelInput, Pair, ProfileJob, Timing


@dataclass(frozen=True)
class Comparison:
    """The metrics of an evaluate entry that concern one pair of checkpoints."""

    evaluation: Evaluation
    source: Checkpoint
    target: Checkpoint
    metrics: tuple[Metric, ...]


def profile_job(recipe: Recipe, models: Sequence[ModelInput], data: Data | None, device: str) -> ProfileJob:
    """`models` are by checkpoint position."""
    timings = tuple(
        Timing(models[p.checkpoint.position], p.num_executions, p.timeout, p.prompt_tokens, p.new_tokens)
        for p in recipe.profiles
    )
    return ProfileJob(timings, data, device, machine_identity())


def evaluate_job(recipe: Recipe, models: Sequence[ModelInput], data: Data | None, device: str) -> EvaluateJob:
    pairs = tuple(
        Pair(models[c.source.position], models[c.target.position], c.metrics, not c.evaluation.metrics)
        for c in comparisons_of(recipe)
    )
    return EvaluateJob(pairs, data, labels_of(recipe), device)


def comparisons_of(recipe: Recipe) -> list[Comparison]:
    return [comparison for entry in recipe.evaluations for comparison in _comparisons(entry)]


def _comparisons(evaluation: Evaluation) -> list[Comparison]:
    if evaluation.metrics is None:
        required = tuple(requirement.metric for requirement in evaluation.requirements)
        return [Comparison(evaluation, evaluation.source, evaluation.target, required)]
    by_pair: dict[tuple[Checkpoint, Checkpoint], dict[Metric, None]] = {}
    for request in evaluation.metrics:
        by_pair.setdefault((request.source, request.target), {})[request.metric] = None
    return [Comparison(evaluation, *pair, tuple(metrics)) for pair, metrics in by_pair.items()]


def labels_of(recipe: Recipe) -> Labels:
    if recipe.label_uses():
        return Labels.NEEDED
    return Labels.WELCOME if any(entry.metrics is None for entry in recipe.evaluations) else Labels.UNUSED
