"""Whether the target, and the profile and evaluate entries, suit the model."""

from np_cli.config.problems import Problems
from np_cli.config.recipe import Recipe
from np_cli.data.descriptions import GENERATING_TASKS, Task
from np_cli.errors import InputError
from np_cli.measure.metrics import Metric, metrics_for
from np_cli.models.source import ModelKind, ModelSource, model_kind
from np_cli.targets.lookup import graph_support
from np_cli.targets.table import DEFAULT_TARGET


def check_target(model: ModelSource, target: str, task: Task | None) -> None:
    graphs, kind = graph_support(target), model_kind(model.path)
    if kind in (ModelKind.LOWERED, ModelKind.GGUF):
        return
    if kind is ModelKind.ONNX and graphs.programs:
        problem = f"The target {target} cannot take an ONNX model: it lowers from a PyTorch program alone."
        fix = f"Name the hub id, Hugging Face folder or .pt2 file that it came from, or set `target: {DEFAULT_TARGET}`."
        raise InputError(problem, fix)
    has_components = task is not Task.TEXT_GENERATION and not graphs.programs
    if task in GENERATING_TASKS and not (graphs.decoders or has_components):
        problem = f"The target {target} cannot take a model for {task}: np writes no {graphs.file} with a KV cache."
        raise InputError(problem, f"Set `target: {DEFAULT_TARGET}`.")


def check_measures(recipe: Recipe, task: Task | None, *, has_data: bool) -> None:
    """Refuses every metric and key that a model of this task cannot take."""
    problems = Problems()
    for use in recipe.metric_uses():
        with problems.collecting():
            check_metric(use.metric, task, use.where, has_data=has_data)
    if task is not Task.TEXT_GENERATION:
        places = [each.where for each in recipe.profiles if each.detail.prompt_tokens or each.detail.new_tokens]
        for where in places + [each.where for each in recipe.evaluations if each.sequence_length or each.num_samples]:
            problems.add(only_for_language_models(where))
    problems.raise_any()


def check_metric(metric: Metric, task: Task | None, where: str, *, has_data: bool) -> None:
    if metric not in metrics_for(task):
        problem = f"{metric} cannot measure {f'a model for {task}' if task else 'this model'}."
        raise InputError(problem, f"Use one of {', '.join(metrics_for(task))}.", where)
    if task is Task.TEXT_GENERATION and not (has_data or metric.compares_models or metric is Metric.LM_EVAL):
        raise InputError(f"{metric} needs a text.", "Name an evaluation set, such as a .txt file.", where)


def only_for_language_models(where: str) -> InputError:
    return InputError("This setting is for language models alone.", "Remove it.", where)
