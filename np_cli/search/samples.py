"""What candidates are judged on, and the text that calibrates them."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from np_cli.data.descriptions import DataSource
from np_cli.data.tokens import TextTokenizer
from np_cli.data.windows import Share, cut_windows, token_windows
from np_cli.errors import SettingError
from np_cli.measure.harness.files import LmTask
from np_cli.measure.metrics import Metric
from np_cli.measure.perplexity import divergence, perplexity, window_logits
from np_cli.measure.scores import Scores
from np_cli.models.checkpoint.seals import is_intact, sealing
from np_cli.models.language import LanguageModel
from np_cli.progress import Progress
from np_cli.search.settings import DEFAULT_WINDOWS, SearchSettings, TextMetric

_FEWEST_WINDOWS = 4
_FEWEST_QUESTIONS = 32
_MOST_WINDOWS = 8 * DEFAULT_WINDOWS  # held in reserve, unless more are judged: a text may be all but endless
_TASK_LENGTH = 4096  # room for a few-shot prompt and its answer; lm-eval cuts a longer one from the left

Score = Callable[[LanguageModel, Sequence[int], Progress], Scores]


@dataclass(frozen=True)
class SearchData:
    score: Score
    score_baseline: Score
    chosen_on: tuple[int, ...]  # shuffled, so that the first few stand for all
    held_back: tuple[int, ...]  # with `refine`: only finalists see them
    reserve: tuple[int, ...]  # the rest of the data, for a winner whose verdict is uncertain
    fewest: int  # on which a candidate may be stopped
    max_length: int
    calibration: np.ndarray | None  # windows of tokens
    shortfall: str | None = None  # a warning, if there is less to judge on than was asked for
    has_reference: Callable[[int], bool] = lambda index: True  # whether what `score_baseline` saved for it is there
    tokens_a_sample: Callable[[], tuple[float, float]] = field(kw_only=True)  # read, and generated at most


@dataclass(frozen=True)
class Text:
    source: DataSource
    share: Share = "whole"


@dataclass(frozen=True)
class Texts:
    """Without a separate calibration text, calibration takes the windows that follow the judged ones."""

    judged: Text | None = None  # for a text metric
    calibration: Text | None = None


def load_samples(
    settings: SearchSettings, checkpoint: Path, texts: Texts, saved: Path, *, trust_code: bool = False
) -> SearchData:
    tokenizer = TextTokenizer(checkpoint, trust_code=trust_code)
    length, count = settings.sequence_length, settings.calibration_windows
    if tokenizer.max_length:
        length = min(length, tokenizer.max_length - settings.engine.spare_positions)

    def read(text: Text, count: int) -> np.ndarray:
        return token_windows(text.source, tokenizer, length, count, text.share)

    score: Score
    judged, given, parts = texts.judged, texts.calibration, 2 if settings.refine else 1
    calibration = read(given, count) if given and given != judged else None
    if isinstance(settings.metric, LmTask):
        from np_cli.measure.harness.questions import Questions

        questions = Questions(replace(settings.metric, limit=None), tokenizer, trust_code=trust_code)
        if calibration is None:
            calibration = cut_windows(questions.training_text(), tokenizer, length, count)
        wanted = settings.limit and settings.limit * parts
        asked = questions.first(wanted)
        order = _divide(asked, sorted(set(range(len(questions))) - set(asked)), parts)
        shortfall = f"The task has only {len(asked)} questions." if len(asked) < (wanted or 0) else None
        score, longest = questions.scores, max(length, _TASK_LENGTH)
        return SearchData(
            score, score, *order, _FEWEST_QUESTIONS, longest, calibration, shortfall, tokens_a_sample=questions.tokens
        )

    if judged is None:
        raise SettingError(f"`{settings.metric}` needs a text.", "Name one, such as a .txt file.", key=("eval_data",))
    wanted = (settings.limit or DEFAULT_WINDOWS) * parts
    if calibration is not None or not settings.needs_calibration:
        count = 0  # of the judged text's windows that calibrate
    windows = read(judged, wanted + count + max(wanted, _MOST_WINDOWS))
    first = windows[:wanted]
    if count and 1 < len(windows) <= wanted:  # calibrating on windows that are judged would flatter the result
        first = windows[: -min(count, max(len(windows) // 4, 1))]
    if len(later := windows[len(first) : len(first) + count]):
        calibration = later
    order, shortfall = _divide(range(len(first)), range(len(first) + count, len(windows)), parts), None
    if first.size < wanted * settings.sequence_length:
        found = " windows of ".join(map(str, first.shape))
        shortfall = f"The text and the model allow {found} tokens, not {wanted} of {settings.sequence_length}."
    score = partial(_perplexity, windows)
    samples = SearchData(
        score,
        score,
        *order,
        _FEWEST_WINDOWS,
        length,
        calibration,
        shortfall,
        tokens_a_sample=lambda: (windows.shape[1], 0),
    )
    if settings.metric is not TextMetric.KLD:
        return samples
    reference = _BaselineLogits(windows, saved)
    return replace(samples, score=reference.divergence, score_baseline=reference.keep, has_reference=reference.has)


def _divide(
    judged: Sequence[int], reserve: Sequence[int], parts: int
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """The samples to choose on, those held back and the reserve, each shuffled."""
    if len(judged) < parts:
        problem = "The data is too short: a second sample is needed, to confirm the choice on."
        raise SettingError(problem, "Give more data.", key=("refine",))
    order, kept = random.Random(0).sample(judged, len(judged)), math.ceil(len(judged) / parts)
    return tuple(order[:kept]), tuple(order[kept:]), tuple(random.Random(0).sample(reserve, len(reserve)))


def _perplexity(windows: np.ndarray, model: LanguageModel, indices: Sequence[int], progress: Progress) -> Scores:
    return perplexity(model, windows[list(indices)], progress)


class _BaselineLogits:
    """The baseline's logits for each window, on disk."""

    def __init__(self, windows: np.ndarray, saved: Path) -> None:
        self._windows, self._saved = windows, saved
        self._intact: set[int] = set()

    def has(self, index: int) -> bool:
        if index not in self._intact and is_intact(self._path(index)):
            self._intact.add(index)
        return index in self._intact

    def keep(self, model: LanguageModel, indices: Sequence[int], progress: Progress) -> Scores:
        """Saves the baseline's logits. Shifted so that each row's largest is zero, they lose little in float16."""
        for done, logits in enumerate(window_logits(model, self._windows[list(indices)])):
            shifted = (logits - logits.max(axis=-1, keepdims=True)).clip(min=float(np.finfo(np.float16).min))
            with sealing(self._path(indices[done])) as path:
                np.save(path, shifted.astype(np.float16))
            progress("Scoring", done + 1, len(indices))
        predicted = self._windows.shape[1] - 1
        return Scores(Metric.KLD, (0.0,) * len(indices), (predicted,) * len(indices), higher_is_better=False)

    def divergence(self, model: LanguageModel, indices: Sequence[int], progress: Progress) -> Scores:
        reference = (np.load(self._path(index)) for index in indices)
        return divergence(reference, window_logits(model, self._windows[list(indices)]))

    def _path(self, index: int) -> Path:
        return self._saved / f"logits-{index}.npy"
