"""What candidates are judged on, and the text that calibrates them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from np_cli.data.descriptions import DataSource
from np_cli.data.tokens import TextTokenizer
from np_cli.data.windows import Share, cut_windows, token_windows
from np_cli.engines.measure.harness.files import LmTask
from np_cli.engines.measure.metrics import Metric
from np_cli.engines.measure.perplexity import divergence, perplexity, window_logits
from np_cli.engines.measure.scores import Scores
from np_cli.engines.search.settings import DEFAULT_WINDOWS, Engine, SearchSettings, TextMetric
from np_cli.errors import SettingError
from np_cli.progress import Progress
from np_cli.runtimes.language import LanguageModel
from np_cli.runtimes.vllm_model import SPARE_POSITIONS

_FEWEST_WINDOWS = 4
_FEWEST_QUESTIONS = 32
_TASK_LENGTH = 4096  # room for a few-shot prompt and its answer; lm-eval cuts a longer one from the left

Score = Callable[[LanguageModel, Sequence[int], Progress], Scores]


@dataclass(frozen=True)
class Samples:
    score: Score
    score_baseline: Score
    chosen_on: tuple[int, ...]  # shuffled, so that the first few stand for all
    held_back: tuple[int, ...]  # with `refine`: only finalists see them
    fewest: int  # on which a candidate may be stopped
    max_length: int
    calibration: np.ndarray | None  # windows of tokens
    calibrates_on_judged: bool = False
    shortfall: str | None = None  # a warning, if there is less to judge on than was asked for


@dataclass(frozen=True)
class Text:
    source: DataSource
    share: Share = "whole"


@dataclass(frozen=True)
class Texts:
    """If the two are one, or only the first is given, the windows after those that are judged calibrate."""

    judged: Text | None = None  # for a text metric
    calibration: Text | None = None


def load_samples(
    settings: SearchSettings, checkpoint: Path, texts: Texts, saved: Path, *, trust_code: bool = False
) -> Samples:
    tokenizer = TextTokenizer(checkpoint, trust_code=trust_code)
    length, count = settings.sequence_length, settings.calibration_windows
    if settings.engine is Engine.VLLM and tokenizer.max_length:
        length = min(length, tokenizer.max_length - SPARE_POSITIONS)

    def read(text: Text, count: int) -> np.ndarray:
        return token_windows(text.source, tokenizer, length, count, text.share)

    score: Score
    judged, given, parts = texts.judged, texts.calibration, 2 if settings.refine else 1
    calibration = read(given, count) if given and given != judged else None
    if isinstance(settings.metric, LmTask):
        from np_cli.engines.measure.harness.questions import Questions

        task = replace(settings.metric, limit=settings.limit and settings.limit * parts)
        questions = Questions(task, tokenizer, trust_code=trust_code)
        if calibration is None:
            calibration = cut_windows(questions.training_text(), tokenizer, length, count)
        order, longest = _divide(len(questions), parts), max(length, _TASK_LENGTH)
        shortfall = f"The task has only {len(questions)} questions." if len(questions) < (task.limit or 0) else None
        score = questions.scores
        return Samples(score, score, *order, _FEWEST_QUESTIONS, longest, calibration, shortfall=shortfall)

    if judged is None:
        raise SettingError(f"`{settings.metric}` needs a text.", "Name one, such as a .txt file.", key=("eval_data",))
    wanted = (settings.limit or DEFAULT_WINDOWS) * parts
    windows, later = np.split(read(judged, wanted + count), [wanted])
    overlaps = calibration is None and not len(later)
    if calibration is None:
        calibration = windows[:count] if overlaps else later
    if settings.metric is TextMetric.KLD:
        score, baseline = partial(_divergence, windows, saved), partial(_keep_reference, windows, saved)
    else:
        score = baseline = partial(_perplexity, windows)
    order, shortfall = _divide(len(windows), parts), None
    if windows.size < wanted * settings.sequence_length:
        found = " windows of ".join(map(str, windows.shape))
        shortfall = f"The text and the model allow {found} tokens, not {wanted} of {settings.sequence_length}."
    return Samples(score, baseline, *order, _FEWEST_WINDOWS, length, calibration, overlaps, shortfall)


def _divide(count: int, parts: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if count < parts:
        problem = "The data is too short: a second sample is needed, to confirm the choice on."
        raise SettingError(problem, "Give more data.", key=("refine",))
    order, kept = random.Random(0).sample(range(count), count), -(-count // parts)
    return tuple(order[:kept]), tuple(order[kept:])


def _perplexity(windows: np.ndarray, model: LanguageModel, indices: Sequence[int], progress: Progress) -> Scores:
    return perplexity(model, windows[list(indices)], progress)


def _keep_reference(
    windows: np.ndarray, saved: Path, model: LanguageModel, indices: Sequence[int], progress: Progress
) -> Scores:
    """Counted from each row's largest, logits lose nothing that matters in float16."""
    for done, logits in enumerate(window_logits(model, windows[list(indices)])):
        shifted = (logits - logits.max(axis=-1, keepdims=True)).clip(min=float(np.finfo(np.float16).min))
        np.save(_reference(saved, indices[done]), shifted.astype(np.float16))
        progress("Scoring", done + 1, len(indices))
    return Scores(Metric.KLD, (0.0,) * len(indices), (windows.shape[1] - 1,) * len(indices), higher_is_better=False)


def _divergence(
    windows: np.ndarray, saved: Path, model: LanguageModel, indices: Sequence[int], progress: Progress
) -> Scores:
    reference = (np.load(_reference(saved, index)) for index in indices)
    return divergence(reference, window_logits(model, windows[list(indices)]))


def _reference(saved: Path, window: int) -> Path:
    return saved / f"logits-{window}.npy"
