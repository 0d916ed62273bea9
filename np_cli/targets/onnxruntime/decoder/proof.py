"""Comparing a decoder graph with the model that it was made from, in prefill and in cached decoding."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from np_cli.models.error_measures import SNR_CAP, log_softmax, logit_divergences
from np_cli.models.quality import RUINED_ABOVE_KLD
from np_cli.targets.onnxruntime.decoder.running import Decoder
from np_cli.targets.onnxruntime.decoder.session import DecoderSession

WINDOWS, LENGTH = 2, 128
DECODED = 8  # the last tokens of each window are also fed one at a time
ROUNDING_ERROR = 2e-3  # of the logits' spread; another order of float32 sums stays far under it


class Origin(StrEnum):
    CALIBRATION = "calibration text"
    WRITTEN = "text that the input model wrote"
    RANDOM = "random text"


@dataclass(frozen=True)
class Expected:
    """Kept, so that only one model is in memory at a time."""

    origin: Origin
    tokens: np.ndarray  # [windows, length]
    logits: np.ndarray

    @classmethod
    def of(cls, logits: Callable[[np.ndarray], np.ndarray], origin: Origin, tokens: np.ndarray) -> "Expected":
        tokens = tokens[:WINDOWS, :LENGTH]
        return cls(origin, tokens, logits(tokens))


@dataclass(frozen=True)
class Proof:
    text: Origin
    tokens: int
    kld: float  # nats a token
    decode_kld: float  # over the tokens that were fed one at a time
    source_perplexity: float
    perplexity: float
    agreement: float
    error: float  # of the logits, as a share of their spread; the worse of prefill and decoding

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.error))

    @property
    def is_ruined(self) -> bool:
        return max(self.kld, self.decode_kld / 2) > RUINED_ABOVE_KLD  # few tokens are decoded, so they vary more

    @property
    def snr(self) -> float:
        return min(-20 * math.log10(self.error or 1e-30), SNR_CAP)

    def __str__(self) -> str:
        return f"KLD {self.kld:.2g} ({self.decode_kld:.2g} in cached decoding) on {self.tokens} tokens of {self.text}"


def prove(expected: Expected, session: Decoder) -> Proof:
    tokens, wanted = expected.tokens, expected.logits
    prefill, first = session.logits(tokens), max(tokens.shape[1] - DECODED, 1)
    decoded = session.decode(np.split(tokens, range(first, tokens.shape[1]), axis=1))
    return Proof(
        expected.origin,
        tokens.size,
        _divergence(wanted, prefill),
        _divergence(wanted[:, first - 1 :], decoded),
        _perplexity(wanted, tokens),
        _perplexity(prefill, tokens),
        float((wanted.argmax(axis=-1) == prefill.argmax(axis=-1)).mean()),
        float(np.max([_error(wanted, prefill), _error(wanted[:, first - 1 :], decoded)])),
    )


def random_text(vocabulary: int, context: int) -> np.ndarray:
    """Enough to show that two graphs are one function, though not what rounding costs."""
    return np.random.default_rng(0).integers(vocabulary, size=(WINDOWS, min(LENGTH, context)))


def written_text(session: DecoderSession, start: int, windows: int = WINDOWS, seed: int = 0) -> np.ndarray:
    """Sampled from the model, where there is no data: rounding costs random tokens much more than it costs text."""
    generator, length = np.random.default_rng(seed), min(LENGTH, session.context)
    tokens, cache = np.full((windows, length), start), session.start(length, windows)
    for at in range(1, length):
        logits = cache.feed(tokens[:, at - 1 : at])[:, 0]
        shares = np.exp(logits - logits.max(axis=-1, keepdims=True)).cumsum(axis=-1)
        tokens[:, at] = (shares < generator.random((windows, 1), np.float32) * shares[:, -1:]).sum(axis=-1)
    return tokens


def _divergence(wanted: np.ndarray, found: np.ndarray) -> float:
    return float(np.mean([logit_divergences(*window) for window in zip(wanted, found, strict=True)]))


def _perplexity(logits: np.ndarray, tokens: np.ndarray) -> float:
    rows = zip(logits[:, :-1], tokens[:, 1:, None], strict=True)
    surprise = -np.mean([np.take_along_axis(log_softmax(row), following, axis=-1) for row, following in rows])
    return float(np.exp(np.minimum(surprise, 700.0, dtype=np.float64)))


def _error(wanted: np.ndarray, found: np.ndarray) -> float:
    """A KLD is near zero for any two models that are unsure of every token, so it cannot show that a graph is right."""
    with np.errstate(invalid="ignore"):
        return float((wanted - found).std(axis=-1).mean() / max(wanted.std(axis=-1).mean(), 1e-30))
