"""Comparing pairs of language models. At most two are in memory, and none answers a task's questions twice."""

import gc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from np_cli.errors import InputError
from np_cli.measure.evaluate import PairResult
from np_cli.measure.harness.files import LmTask
from np_cli.measure.language_windows import compare_on_windows, finite, paired_result
from np_cli.measure.loading import StoredModel
from np_cli.measure.metrics import SEQUENCE_LENGTH, LanguageResult, Metric
from np_cli.models.language import LanguageModel
from np_cli.models.quality import RUINED_ABOVE_KLD
from np_cli.progress import Progress, silent

if TYPE_CHECKING:
    from np_cli.measure.harness.questions import Questions, TaskScores

_MOST_PROMPTS, _PROMPT_WINDOWS = 64, 4


@dataclass(frozen=True)
class LanguagePair:
    source: StoredModel
    target: StoredModel
    metrics: tuple[Metric, ...]
    tasks: tuple[LmTask, ...]  # what LM_EVAL stands for
    windows: np.ndarray | None  # if any other metric is asked for
    is_random: bool = False


def evaluate_language(
    comparisons: Sequence[LanguagePair],
    questions: Mapping[LmTask, "Questions"],
    *,
    seed: int = 0,
    progress: Progress = silent,
) -> list[PairResult]:
    loaded: dict[StoredModel, LanguageModel] = {}
    task_scores: dict[tuple[StoredModel, LmTask], TaskScores] = {}
    evaluations = []
    for each in comparisons:
        pair = (each.source, each.target)
        loaded = {stored: model for stored, model in loaded.items() if stored in pair}
        gc.collect()  # a torch model's hooks refer to it
        for stored in pair:
            if stored not in loaded:
                progress("Loading", 0, 0)
                loaded[stored] = stored.open()
        found: dict[Metric, list[LanguageResult]] = {Metric.LM_EVAL: []}
        if each.windows is not None:
            metrics = [metric for metric in each.metrics if metric is not Metric.LM_EVAL]
            results = compare_on_windows(loaded[pair[0]], loaded[pair[1]], each.windows, metrics, seed, progress)
            found |= {metric: [replace(result, random_inputs=each.is_random)] for metric, result in results.items()}
        for task in each.tasks:
            for stored in pair:
                if (stored, task) not in task_scores:
                    task_scores[stored, task] = questions[task].answer_all(loaded[stored], progress=progress)
            source, target = (task_scores[stored, task] for stored in pair)
            found[Metric.LM_EVAL].append(_task_result(task, questions[task], source, target, seed))
        ordered = tuple(result for metric in each.metrics for result in found[metric])
        if Metric.KLD in found and not each.is_random:
            ruined = _ruin(found[Metric.KLD][0])
        else:
            prompts = (prompt for task in each.tasks for prompt in questions[task].prompts())
            ruined = _ruin_on_prompts(loaded[pair[0]], loaded[pair[1]], prompts, progress)
        evaluations.append(PairResult(ordered, loaded[pair[0]].device, loaded[pair[1]].device, each.is_random, ruined))
    return evaluations


def _ruin_on_prompts(
    source: LanguageModel, target: LanguageModel, prompts: Iterable[str], progress: Progress
) -> list[str]:
    """Where there is no evaluation text, the KLD is measured on the first prompts of the tasks."""
    text = "\n\n".join(islice(prompts, _MOST_PROMPTS))
    if target is source or not text:
        return []
    tokens = source.tokenizer.encode(text)
    if len(tokens) < 2 or tokens != target.tokenizer.encode(text):
        return []
    length = min(len(tokens), SEQUENCE_LENGTH, source.max_length, target.max_length)
    count = min(len(tokens) // length, _PROMPT_WINDOWS)
    windows = np.reshape(tokens[: count * length], (count, length))
    kld = compare_on_windows(source, target, windows, (), progress=progress).get(Metric.KLD)
    return _ruin(kld) if kld else []


def _ruin(kld: LanguageResult) -> list[str]:
    if kld.value is None:
        return ["The model is ruined: its logits, or its source's, hold NaN or infinity. Leave more layers in float."]
    if kld.value <= RUINED_ABOVE_KLD:
        return []
    return [
        f"The model is ruined: its KLD is {kld.value:.2g} nats a token, and past {RUINED_ABOVE_KLD} perplexity is up "
        "by two thirds. The likely cause is too few bits for this model, or calibration text unlike this one. Try "
        "GPTQ, smaller groups or 8 bits. The report's error by layer shows whether one layer causes the error."
    ]


def _task_result(
    task: LmTask, questions: "Questions", source: "TaskScores", target: "TaskScores", seed: int
) -> LanguageResult:
    main = questions.main
    if main not in target.totals:
        raise InputError(f"{task.name} gave no `{main}`.", f"Set `metric` to one of {', '.join(target.totals)}.")
    if main in target.by_question:
        result = paired_result(Metric.LM_EVAL, source.by_question[main], target.by_question[main], seed, None)
    else:
        note = "It has no value for each question, and so no interval."
        values = finite(target.totals[main]), finite(source.totals[main])
        result = LanguageResult(Metric.LM_EVAL, values[0], len(questions), values[1], note=note)
    outputs = {name: finite(value) for name, value in target.totals.items()}
    return replace(
        result, outputs=outputs, task=task.name, task_metric=main, higher_is_better=questions.higher_is_better
    )
