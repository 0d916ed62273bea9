"""The adapters that check, time, evaluate and prompt language models, checkpoints and graphs alike."""

import re
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from np_cli.data.card import MODEL_FILE
from np_cli.data.descriptions import Task
from np_cli.data.side_files import CARD_FILE
from np_cli.data.tokens import TextTokenizer
from np_cli.data.windows import token_windows
from np_cli.errors import InputError, SettingError
from np_cli.machine.devices import CPU
from np_cli.measure.generate import Answer, answer
from np_cli.measure.harness.files import LmTask
from np_cli.measure.language_evaluate import LanguagePair, evaluate_language
from np_cli.measure.language_profile import Workload, profile_language
from np_cli.measure.loading import StoredModel
from np_cli.measure.metrics import NEW_TOKENS, NUM_WINDOWS, PROMPT_TOKENS, SEQUENCE_LENGTH, Metric, default_metrics
from np_cli.models.checkpoint.vision_language import image_samples, shows_images
from np_cli.models.language import DEFAULT_MAX_LENGTH
from np_cli.models.source import ModelKind, ModelSource, model_kind
from np_cli.steps.checkpoints import model_folder
from np_cli.steps.jobs import (
    SEED,
    CheckJob,
    Context,
    Data,
    EvaluateJob,
    GenerateJob,
    Mixed,
    ModelInput,
    Outcome,
    Pair,
    ProfileJob,
    Timing,
)
from np_cli.steps.opening import with_opener
from np_cli.steps.samples import TOO_FEW_TO_CONFIRM
from np_cli.targets.lookup import graph_file

if TYPE_CHECKING:
    from np_cli.measure.harness.questions import Questions


def check(job: CheckJob, context: Context) -> Outcome:
    """Reads the start of each text, and builds each task's prompts. No weight is read."""
    _refuse_preprocessing(job.model)
    sets = [data for data in (job.calibration, job.evaluation) if data]
    if not (sets or job.tasks or job.tokens_needed):
        return Outcome()
    context.progress("Reading the text", 0, 0)
    tokenizer = _stored(job.model, context).tokenizer()
    _check_length(job.tokens_needed, tokenizer)
    folder = model_folder(job.model, context)
    for data in sets:
        if data is job.calibration and shows_images(folder, data.source):
            list(image_samples(folder, data.source, 1, SEQUENCE_LENGTH, "whole", context.trust_code))
        else:
            _windows(data, tokenizer, SEQUENCE_LENGTH, NUM_WINDOWS)
    _questions(job.tasks, tokenizer, context)
    return Outcome()


def profile(job: ProfileJob, context: Context) -> Outcome:
    workloads = [_workload(entry, job, context) for entry in job.entries]
    return Outcome({"entries": [asdict(result) for result in profile_language(workloads, context.progress)]})


def evaluate(job: EvaluateJob, context: Context) -> Outcome:
    warnings: list[str] = []
    comparisons = [_comparison(entry, job, context, warnings) for entry in job.entries]
    tasks = [task for entry in job.entries for task in entry.tasks]
    questions = _questions(tasks, comparisons[0].source.tokenizer(), context)
    entries = [asdict(each) for each in evaluate_language(comparisons, questions, seed=SEED, progress=context.progress)]
    for entry in entries:
        del entry["random_inputs"]  # each metric says, since a task's questions never are
    return Outcome({"entries": entries}, list(dict.fromkeys(warnings)))


def generate(job: GenerateJob, context: Context) -> Outcome:
    answers: list[Answer] = []
    for model in job.models:
        context.progress("Generating", len(answers), len(job.models))
        answers.append(answer(_stored(model, context, job.device).open(), job.prompt, job.max_tokens, chat=job.chat))
    return Outcome({"answers": list(map(asdict, answers))})


def _stored(model: ModelInput, context: Context, device: str = CPU, batch_size: int = 1) -> StoredModel:
    if isinstance(model, Mixed):
        return with_opener(replace(_stored(model.model, context, device, batch_size), mix=model.folder))
    folder = model_folder(model, context)
    if isinstance(model, ModelSource):
        _refuse_preprocessing(model)
        if model_kind(model.path) is ModelKind.GGUF:
            return with_opener(StoredModel(folder, device=device, file=Path(model.path)))
        is_graph = model_kind(model.path) is ModelKind.ONNX
        if is_graph and (Path(model.path).name != MODEL_FILE or not (folder / CARD_FILE).is_file()):
            fix = f"Give the Hugging Face folder, or the {MODEL_FILE} in a folder that `np export` wrote."
            raise InputError("np runs a language model's graph only as np exports it.", fix, model.path)
        graph = Path(model.path) if is_graph else None
    else:
        graph = graph_file(folder)
    return with_opener(StoredModel(folder, graph, None, device, batch_size, context.trust_code))


def _refuse_preprocessing(model: ModelSource) -> None:
    if model.shapes or model.preprocess:
        problem = f"A language model takes no `{'shapes' if model.shapes else 'preprocess'}`."
        raise InputError(problem, "Remove it: the model uses its own tokenizer, and `sequence_length` cuts the text.")


def _windows(data: Data | None, tokenizer: TextTokenizer, length: int, count: int) -> np.ndarray:
    """Token windows of the text or, if there is no text, of random tokens."""
    if data and data.fold:
        most = data.fold.most_samples
        windows = token_windows(
            data.source, tokenizer, length, 2 * (min(count, most) if count > 0 else most), data.part.value
        )
        if len(windows) < 2:
            raise InputError(TOO_FEW_TO_CONFIRM, "Add text, or lower `sequence_length`.", str(data.source.path))
        return windows if data.fold.index is None else np.array_split(windows, 2)[data.fold.index]
    if data:
        return token_windows(data.source, tokenizer, length, count, data.part.value)
    shape = count if count > 0 else NUM_WINDOWS, min(length, tokenizer.max_length or length)
    return np.random.default_rng(SEED).integers(tokenizer.size, size=shape)


def _check_length(tokens: int, tokenizer: TextTokenizer) -> None:
    if tokenizer.max_length and tokens > tokenizer.max_length:
        problem = f"This needs {tokens} tokens at once, and the model reads at most {tokenizer.max_length}."
        raise SettingError(problem, "Ask for fewer.", key=("tokens_needed",))


def _questions(tasks: Iterable[LmTask], tokenizer: TextTokenizer, context: Context) -> dict[LmTask, "Questions"]:
    found = {}
    for task in dict.fromkeys(tasks):
        from np_cli.measure.harness.questions import Questions

        context.progress(f"Reading {task.name}", 0, 0)
        try:
            found[task] = Questions(task, tokenizer, trust_code=context.trust_code)
        except InputError as error:
            raise SettingError(error.problem, error.fix, error.where, key=("task", task.name)) from error
    return found


def _workload(entry: Timing, job: ProfileJob, context: Context) -> Workload:
    model = _stored(entry.model, context, job.device)
    tokenizer = model.tokenizer()
    _check_length((entry.prompt_tokens or 1) + (entry.new_tokens or 2), tokenizer)
    room = tokenizer.max_length or DEFAULT_MAX_LENGTH
    new_tokens = entry.new_tokens or max(min(NEW_TOKENS, room - (entry.prompt_tokens or room // 2)), 2)
    length = entry.prompt_tokens or max(min(PROMPT_TOKENS, room - new_tokens), 1)
    text = None if job.data and shows_images(model.folder, job.data.source) else job.data
    prompt = np.resize(_windows(text, tokenizer, max(length, 2), 1)[0], length)  # a short text repeats
    return Workload(model, prompt.tolist(), text is None, new_tokens, entry.num_executions, entry.timeout)


def _reads_alike(first: TextTokenizer, second: TextTokenizer, windows: np.ndarray) -> bool:
    """Whether each token means the same to both. Runtimes differ in how they print spaces and parts of characters."""
    used = np.unique(windows).tolist()
    texts = (
        [re.sub(r"[\s\ufffd]", "", each.decode([token], special_tokens=True)) for token in used]
        for each in (first, second)
    )
    return second.prefix == first.prefix and next(texts) == next(texts)


def _comparison(entry: Pair, job: EvaluateJob, context: Context, warnings: list[str]) -> LanguagePair:
    source, target = (_stored(each, context, job.device, job.batch_size) for each in (entry.source, entry.target))
    defaults = default_metrics(Task.TEXT_GENERATION, labelled=False)
    metrics = entry.metrics_with([metric for metric in defaults if job.data or metric.compares_models])
    if set(metrics) == {Metric.LM_EVAL}:
        return LanguagePair(source, target, metrics, entry.tasks, None)
    tokenizer = source.tokenizer()
    _check_length(entry.sequence_length or 0, tokenizer)
    shape = entry.sequence_length or SEQUENCE_LENGTH, entry.num_samples or NUM_WINDOWS
    windows = _windows(job.data, tokenizer, *shape)
    if target != source and not _reads_alike(tokenizer, target.tokenizer(), windows):
        fix = "Evaluate each on its own, or compare them by LM_EVAL."
        raise InputError("The two models cut the text into different tokens, so they cannot share windows.", fix)
    if len(windows) < (entry.num_samples or 0) or windows.shape[1] < (entry.sequence_length or 0):
        warnings.append(f"The text is shorter than asked for: it gave {len(windows)} x {windows.shape[1]} tokens.")
    return LanguagePair(source, target, metrics, entry.tasks, windows, job.data is None)
