"""Retrieval with two models' embeddings: each query ranks the documents by cosine similarity."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from np_cli.data.card import SENTENCE_OUTPUT
from np_cli.data.references import Document, Query, Reference
from np_cli.data.samples import Batch, Tensors
from np_cli.errors import InputError
from np_cli.measure.metrics import Metric, MetricResult
from np_cli.measure.task_scores import PairedRatio

MOST_OWN_QUERIES = 1000  # where the samples are plain texts, and each one queries the others


class Rankings:
    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics = metrics
        self._vectors: tuple[list[np.ndarray], list[np.ndarray]] = [], []
        self._references: list[Reference | None] = []

    def update(self, source: Tensors, target: Tensors, batch: Batch) -> None:
        for vectors, outputs in zip(self._vectors, (source, target), strict=True):
            vectors.append(_embeddings(outputs, batch))
        self._references += batch.references or [None] * batch.size

    def results(self, seed: int) -> dict[Metric, MetricResult]:
        if not all(np.isfinite(batch).all() for vectors in self._vectors for batch in vectors):
            return {metric: MetricResult(metric, None, 0, note="Some embeddings hold NaN.") for metric in self._metrics}
        scores = {metric: PairedRatio(metric) for metric in self._metrics}
        fewest_documents = len(self._references)
        for orders, gains in self._rankings():
            fewest_documents = min(fewest_documents, len(gains))
            for metric, score in scores.items():
                if metric.compares_models:
                    score.add(1, _likeness(metric, *orders))
                elif gains.any():
                    score.add(*(_quality(metric, gains[order]) for order in orders))
        return {metric: _result(score, fewest_documents, seed) for metric, score in scores.items()}

    def _rankings(self) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
        """For each query: its documents from the nearest, by each model; and each document's relevance."""
        references = self._references
        queries = [at for at, each in enumerate(references) if isinstance(each, Query)]
        documents = [at for at, each in enumerate(references) if not isinstance(each, Query)]
        places = {each.id: place for place, at in enumerate(documents) if isinstance(each := references[at], Document)}
        vectors = [np.concatenate(each) for each in self._vectors]
        corpora = [each[documents] for each in vectors]
        if not (queries or places):
            queries = documents[:: -(-len(documents) // MOST_OWN_QUERIES)]
        for at in queries:
            query, gains, is_candidate = references[at], np.zeros(len(documents)), np.ones(len(documents), bool)
            if isinstance(query, Query):
                gains = _gains(query.relevance, places, len(documents))
                if query.id in places and query.id not in query.relevance:
                    is_candidate[places[query.id]] = False  # as BEIR does, since some corpora hold their queries
            else:
                is_candidate[at] = False
            similarities = ((corpus @ each[at])[is_candidate] for corpus, each in zip(corpora, vectors, strict=True))
            yield [np.argsort(-each, kind="stable") for each in similarities], gains[is_candidate]


def _gains(relevance: Mapping[str, float], places: Mapping[str, int], count: int) -> np.ndarray:
    gains = np.zeros(count)
    for id in relevance.keys() & places.keys():
        gains[places[id]] = relevance[id]
    return gains


def _embeddings(outputs: Tensors, batch: Batch) -> np.ndarray:
    """Of unit length. If the model gives only a vector for each token, their mean."""
    vectors = outputs.get(SENTENCE_OUTPUT, next(iter(outputs.values())))[: batch.size].astype(np.float32)
    if vectors.ndim == 3:
        real = np.ones(vectors.shape[:2]) if batch.token_mask is None else batch.token_mask[: batch.size]
        vectors = np.einsum("btc,bt->bc", vectors, real.astype(np.float32))
    if vectors.ndim != 2:
        problem = f"Ranking needs a vector for each sample, and the model's output has {vectors.ndim} axes."
        raise InputError(problem, "Use another metric, such as SNR.")
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-30)


def _quality(metric: Metric, gains: np.ndarray) -> float:
    """`gains` is the relevance of each document, in the order in which they were ranked."""
    if metric is Metric.MRR:
        return 1 / (1 + int(np.argmax(gains > 0)))
    top = gains[: metric.cutoff]
    if metric.startswith("RECALL"):
        return np.count_nonzero(top) / np.count_nonzero(gains)
    discounts = 1 / np.log2(np.arange(len(top)) + 2)
    return float(top @ discounts / (np.sort(gains)[::-1][: len(top)] @ discounts))


def _likeness(metric: Metric, source: np.ndarray, target: np.ndarray) -> float:
    count = len(source)
    if metric.cutoff:
        return len(np.intersect1d(source[: metric.cutoff], target[: metric.cutoff])) / metric.cutoff
    moves = (np.argsort(source) - np.argsort(target)).astype(np.float64)
    return float(1 - 6 * (moves @ moves) / max(count * (count**2 - 1), 1))  # Spearman's


def _result(score: PairedRatio, documents: int, seed: int) -> MetricResult:
    metric, result = score.metric, score.result(seed)
    needed = 1 if metric.startswith("NDCG") else metric.cutoff or 1
    if documents <= needed:  # any ranking would be perfect
        return MetricResult(metric, None, result.samples, note=f"It needs more than {needed} documents.")
    return MetricResult(metric, result.value, result.samples, note=result.note) if metric.compares_models else result
