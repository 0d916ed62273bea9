"""Two language models on the same windows of text. Logits are compared as they come, and never kept."""

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict

import numpy as np

from np_cli.data.samples import Batch
from np_cli.errors import InputError
from np_cli.measure.evaluate import worst_output
from np_cli.measure.metrics import LanguageResult, Metric
from np_cli.measure.perplexity import perplexity_scores, summed_divergence, window_logits
from np_cli.measure.scores import Scores, paired
from np_cli.models.fidelity import Fidelity
from np_cli.models.language import LanguageModel, likelihood
from np_cli.progress import Progress, silent

_WITH_INTERVALS = (Metric.KLD, Metric.AGREEMENT)
_VALUES_AT_ONCE = 2**18  # of logits, since Fidelity makes several float64 copies


def compare_on_windows(
    source: LanguageModel,
    target: LanguageModel,
    windows: np.ndarray,
    metrics: Collection[Metric],
    seed: int = 0,
    progress: Progress = silent,
) -> dict[Metric, LanguageResult]:
    """A model that is compared with itself runs once. Two models of one vocabulary also get their KLD, unasked."""
    count, length = windows.shape
    own: dict[Metric, list[tuple[float, float]]] = {each: [] for each in metrics if not each.compares_models}
    between: dict[Metric, list[float]] = {each: [] for each in metrics if each in _WITH_INTERVALS}
    others = [each for each in metrics if each not in own and each not in between]
    fidelity, actuals = Fidelity(), None if target is source else window_logits(target, windows)
    for done, (window, reference) in enumerate(zip(windows, window_logits(source, windows), strict=True), 1):
        actual = next(actuals) if actuals else reference
        for metric, pairs in own.items():
            first = _summed(metric, reference, window[1:])
            pairs.append((first, _summed(metric, actual, window[1:]) if actuals else first))
        if (between or others) and actual.shape != reference.shape:
            problem = f"The models' vocabularies differ: they score {reference.shape[1]} and {actual.shape[1]} tokens."
            raise InputError(problem, "Compare them by PERPLEXITY or LM_EVAL.")
        if done == 1 and actuals and actual.shape == reference.shape:
            between.setdefault(Metric.KLD, [])
        for metric, sums in between.items():
            sums.append(summed_divergence(reference, actual) if metric is Metric.KLD else _agreeing(reference, actual))
        rows = max(1, _VALUES_AT_ONCE // reference.shape[1])
        for at in range(0, len(reference) if others else 0, rows):
            fidelity.update({"logits": reference[at : at + rows]}, {"logits": actual[at : at + rows]}, Batch({}, rows))
        progress("Evaluating", done, count)

    results = {
        each: LanguageResult(**asdict(worst_output(each, fidelity.results(), count)), sequence_length=length)
        for each in others
    }
    for metric, pairs in own.items():
        scores = [_scores(metric, sums, length - 1) for sums in zip(*pairs, strict=True)]
        results[metric] = paired_result(metric, scores[0], scores[1], seed, length)
    for metric, sums in between.items():
        results[metric] = _between(metric, _scores(metric, sums, length - 1), length)
    return results


def paired_result(metric: Metric, source: Scores, target: Scores, seed: int, length: int | None) -> LanguageResult:
    score = paired(source, target, seed)
    values = finite(score.source), finite(score.target)
    broken = [name for name, value in zip(("source", "target"), values, strict=True) if value is None]
    return LanguageResult(
        metric,
        values[1],
        len(target),
        values[0],
        score.interval if all(map(math.isfinite, score.interval)) else None,
        note=f"The {' and the '.join(broken)} model gave NaN or infinity." if broken else None,
        sequence_length=length,
    )


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _summed(metric: Metric, logits: np.ndarray, tokens: np.ndarray) -> float:
    """One window's summed log-probability, or its count of right predictions, against the next tokens."""
    if metric is Metric.PERPLEXITY:
        return likelihood(logits, tokens).log_probability
    if metric is Metric.TOP5_ACCURACY:
        own = logits[np.arange(len(tokens)), tokens]
        right = (logits >= own[:, None]).sum(axis=1) <= 5
    else:
        right = logits.argmax(axis=1) == tokens
    return float((right & ~np.isnan(logits.max(axis=1))).sum())


def _agreeing(reference: np.ndarray, actual: np.ndarray) -> float:
    if np.isnan(reference.max()) or np.isnan(actual.max()):
        return math.nan
    return float((reference.argmax(axis=1) == actual.argmax(axis=1)).sum())


def _scores(metric: Metric, sums: Sequence[float], tokens_each: int) -> Scores:
    if metric is Metric.PERPLEXITY:
        return perplexity_scores(sums, tokens_each)
    return Scores(metric, tuple(sums), (tokens_each,) * len(sums), metric.higher_is_better)


def _between(metric: Metric, scores: Scores, length: int) -> LanguageResult:
    if (value := finite(scores.value)) is None:
        return LanguageResult(metric, None, len(scores), note="A model gave NaN or infinity.", sequence_length=length)
    low, high = paired(_scores(metric, [0] * len(scores), length - 1), scores).interval
    interval = (max(low, 0), min(high, 1) if metric is Metric.AGREEMENT else high) if math.isfinite(high) else None
    return LanguageResult(metric, value, len(scores), value_interval=interval, sequence_length=length)
