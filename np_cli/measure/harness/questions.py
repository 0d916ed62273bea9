"""An lm-eval task as numbered questions. Each prompt is built once, so any model and any subset get the same ones."""

import json
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from np_cli.data.tokens import TextTokenizer
from np_cli.errors import InputError, did_you_mean
from np_cli.measure.harness.files import LmTask
from np_cli.measure.harness.loading import explaining, load_tasks  # first: it switches telemetry off
from np_cli.measure.scores import Scores
from np_cli.models.language import LanguageModel
from np_cli.progress import Progress, silent

_FEWSHOT_SEED = 1234  # lm-eval's default, so that its own command builds the same prompts
_NO_FILTER = "none"
_USUAL_ANSWER = 256  # lm-eval's limit, in tokens


@dataclass(frozen=True)
class TaskScores:
    """One model's results, under lm-eval's names: `metric`, or `metric,filter`."""

    totals: dict[str, float]
    by_question: dict[str, Scores]  # those that are sums over questions, which BLEU and F1 are not


class Questions:
    """`tokenizer` gives the chat template, if the task asks for one."""

    def __init__(self, task: LmTask, tokenizer: TextTokenizer, *, trust_code: bool = False) -> None:
        self._explaining = partial(explaining, task, trust_code=trust_code)
        self._tokenizer = tokenizer
        self._tasks = load_tasks(task, trust_code=trust_code)
        self._questions: list[tuple[Any, list[Any]]] = []  # each with its task, and its requests
        random.seed(0)  # some tasks shuffle their choices
        np.random.seed(_FEWSHOT_SEED)
        with self._explaining():
            for each in self._tasks:
                self._questions += ((each, requests) for requests in _build(each, task, tokenizer))
        directions = self._tasks[0].higher_is_better()
        filters = [each.name for each in self._tasks[0]._filters]
        default = next((name for name, higher in directions.items() if higher), next(iter(directions)))
        metric = _chosen("metric", task.metric or default, list(directions), task)
        self.main = _key(metric, _chosen("filter", task.filter or filters[0], filters, task))
        self.higher_is_better = bool(directions[metric])

    def __len__(self) -> int:
        return len(self._questions)

    def first(self, limit: int | None) -> list[int]:
        """The numbers of the questions that a task with this `limit` has: the first of each task of a group."""
        by_task: dict[Any, list[int]] = defaultdict(list)
        for number, (task, _) in enumerate(self._questions):
            by_task[task].append(number)
        return [number for numbers in by_task.values() for number in numbers[:limit]]

    def scores(self, model: LanguageModel, indices: Sequence[int] | None = None, progress: Progress = silent) -> Scores:
        """The main metric on these questions, in this order."""
        if (scores := self.answer_all(model, indices, progress).by_question.get(self.main)) is None:
            raise InputError(f"`{self.main}` has no value for each question.", "Choose a metric such as `acc`.")
        return scores

    def answer_all(
        self, model: LanguageModel, indices: Sequence[int] | None = None, progress: Progress = silent
    ) -> TaskScores:
        from np_cli.measure.harness.adapter import HarnessModel

        chosen = self._questions if indices is None else [self._questions[index] for index in indices]
        asked = [(task, [replace(each, resps=[], filtered_resps={}) for each in requests]) for task, requests in chosen]
        adapter, by_kind = HarnessModel(model, progress), defaultdict(list)
        by_task: dict[Any, list[Any]] = defaultdict(list)
        for task, requests in asked:
            by_task[task] += requests
            for request in requests:
                by_kind[request.request_type].append(request)
        for kind, requests in by_kind.items():
            for request, response in zip(requests, getattr(adapter, kind)(requests, disable_tqdm=True), strict=True):
                request.resps += [response] * request.repeats  # greedy answers repeat exactly
        items: dict[tuple[str, str], list[Any]] = defaultdict(list)
        with self._explaining():
            for task, requests in by_task.items():
                task._instances = requests
                task.apply_filters()
            for task, requests in asked:
                for name in requests[0].filtered_resps:
                    responses = [request.filtered_resps[name] for request in requests]
                    for metric, item in task.process_results(requests[0].doc, responses).items():
                        items[metric, name].append(item)
            return self._summed(items)

    def prompts(self) -> Iterator[str]:
        """The text that each question shows the model first."""
        return (requests[0].args[0] for _, requests in self._questions)

    def tokens(self) -> tuple[float, float]:
        """How many tokens a question makes the model read, and at most generate, on average over a few."""
        some = [requests for _, requests in self._questions[:: max(1, len(self) // 32)]]
        requests = [request for each in some for request in each]
        read = sum(len(self._tokenizer.encode(request.args[0])) for request in requests)
        options = (request.args[1] for request in requests if request.request_type == "generate_until")
        return read / len(some), sum(each.get("max_gen_toks", _USUAL_ANSWER) for each in options) / len(some)

    def training_text(self) -> Iterator[str]:
        """The task's training examples with their answers, as a prompt shows them. Some tasks have none."""
        for task in self._tasks:
            for doc in task.training_docs() if task.has_training_docs() else ():
                with self._explaining():
                    question, answer = task.doc_to_text(doc), task.doc_to_target(doc)
                    choices = task.doc_to_choice(doc) if task.config.doc_to_choice else None
                if choices and isinstance(question, int):
                    question = choices[question]
                elif choices and isinstance(answer, int):
                    answer = choices[answer]
                yield f"{question}{task.config.target_delimiter}{answer}{task.config.fewshot_delimiter}"

    def _summed(self, items: dict[tuple[str, str], list[Any]]) -> TaskScores:
        aggregations = {name: each for task in self._tasks for name, each in task.aggregation().items()}
        directions = {name: each for task in self._tasks for name, each in task.higher_is_better().items()}
        summed = TaskScores({}, {})
        for (metric, name), found in items.items():
            if metric not in aggregations:
                continue
            key, aggregate = _key(metric, name), aggregations[metric]
            if (scores := _as_scores(key, found, aggregate, bool(directions[metric]))) is not None:
                summed.by_question[key] = scores
            summed.totals[key] = float(aggregate(found)) if scores is None else scores.value
        return summed


def _build(task: Any, settings: LmTask, tokenizer: TextTokenizer) -> list[list[Any]]:
    if settings.num_fewshot is not None:
        task.set_config("num_fewshot", settings.num_fewshot)
    if settings.max_tokens:
        if task.OUTPUT_TYPE != "generate_until":
            raise InputError(f"{settings.name} generates no text, so `max_tokens` has no meaning.", "Remove it.")
        task.set_config("generation_kwargs", {"max_gen_toks": settings.max_tokens}, update=True)
    task.set_fewshot_seed(_FEWSHOT_SEED)
    variables = json.loads(settings.chat_template_kwargs or "{}")
    if variables and tokenizer.template:
        tokenizer.template.check_variables(variables)

    def chat(messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        text = tokenizer.chat(messages, add_generation_prompt=add_generation_prompt, **variables)
        begun = messages[-1]["content"]
        return text if add_generation_prompt else text[: text.rindex(begun.strip()) + len(begun.strip())]

    chatting = settings.apply_chat_template or bool(variables)
    task.build_all_requests(
        limit=settings.limit,
        apply_chat_template=chatting,
        fewshot_as_multiturn=chatting,
        chat_template=chat if chatting else None,
    )
    by_question = defaultdict(list)
    for request in task.instances:
        by_question[request.doc_id].append(request)
    return [sorted(requests, key=lambda request: request.idx) for requests in by_question.values()]


def _chosen(noun: str, name: str, choices: list[str], task: LmTask) -> str:
    if found := next((each for each in choices if each.casefold() == name.casefold()), None):
        return found
    fix = f"{did_you_mean(name, choices)}It has {', '.join(choices)}."
    raise InputError(f"{task.name} has no {noun} `{name}`.", fix)


def _key(metric: str, filter: str) -> str:
    return metric if filter == _NO_FILTER else f"{metric},{filter}"


def _as_scores(name: str, items: list[Any], aggregate: Any, higher_is_better: bool) -> Scores | None:
    kind = aggregate.__name__ if getattr(aggregate, "__module__", "") == "lm_eval.api.metrics" else None
    if kind in ("mean", "perplexity"):
        values = tuple(float(item) if kind == "mean" else -float(item) for item in items)
        return Scores(name, values, (1,) * len(items), higher_is_better, exponential=kind == "perplexity")
    if kind in ("weighted_perplexity", "bits_per_byte"):
        unit = math.log(2) if kind == "bits_per_byte" else 1
        values, weights = tuple(-item[0] / unit for item in items), tuple(item[1] for item in items)
        return Scores(name, values, weights, higher_is_better, exponential=kind == "weighted_perplexity")
    return None
