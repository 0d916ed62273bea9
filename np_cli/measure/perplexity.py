"""Perplexity and KL divergence of a language model, window by window."""

from collections.abc import Iterable, Iterator

import numpy as np

from np_cli.measure.metrics import Metric
from np_cli.measure.scores import Scores
from np_cli.models.language import Continuation, LanguageModel
from np_cli.progress import Progress, silent


def perplexity(model: LanguageModel, windows: np.ndarray, progress: Progress = silent) -> Scores:
    """Each window is read on its own, and every token of it but the first is predicted."""
    scored = windows.shape[1] - 1
    found = model.likelihoods([Continuation(window, scored) for window in windows.tolist()], progress)
    return perplexity_scores((each.log_probability for each in found), scored)


def perplexity_scores(log_probabilities: Iterable[float], tokens_each: int) -> Scores:
    losses = tuple(-each for each in log_probabilities)
    return Scores(Metric.PERPLEXITY, losses, (tokens_each,) * len(losses), higher_is_better=False, exponential=True)


def window_logits(model: LanguageModel, windows: np.ndarray) -> Iterator[np.ndarray]:
    """For each window, [tokens - 1, vocabulary]: the rows that predict a token of it."""
    for at in range(0, len(windows), model.batch_size):
        yield from model.logits(windows[at : at + model.batch_size, :-1])


def divergence(reference: Iterable[np.ndarray], actual: Iterable[np.ndarray]) -> Scores:
    """KL(reference || actual) in nats a token, from two runs of `window_logits`, which may have been stored."""
    sums = [(summed_divergence(*pair), len(pair[0])) for pair in zip(reference, actual, strict=True)]
    return Scores(Metric.KLD, tuple(each[0] for each in sums), tuple(each[1] for each in sums), higher_is_better=False)


def summed_divergence(reference: np.ndarray, actual: np.ndarray) -> float:
    """The summed KL divergence, a row at a time to stay in cache. Float32 would lose one below 1e-6."""
    total = 0.0
    for rows in zip(reference, actual, strict=True):
        with np.errstate(invalid="ignore"):  # a broken model's NaN is reported, not warned of
            first, second = (np.subtract(row, row.max(), dtype=np.float64).clip(min=-1e30) for row in rows)
        odds = np.exp(first)
        mean_gap = np.einsum("t,t->", odds, first - second) / (whole := odds.sum())
        total += float(np.maximum(mean_gap + np.log(np.exp(second).sum() / whole), 0))
    return total
