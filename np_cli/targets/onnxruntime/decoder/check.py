"""Comparing a decoder graph with the model that it was made from, in prefill and in cached decoding."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np

from np_cli.errors import InputError, StepError
from np_cli.models.decoder import LENGTH, WINDOWS, TokenSamples
from np_cli.models.error_measures import log_softmax, logit_divergences
from np_cli.summaries.graph_quantize import LogitsCheck
from np_cli.targets.onnxruntime.decoder.folder import start_token
from np_cli.targets.onnxruntime.decoder.running import Decoder, open_decoder
from np_cli.targets.onnxruntime.decoder.session import DecoderSession

DECODED = 8  # the last tokens of each window are also fed one at a time
ROUNDING_ERROR = 2e-3  # of the logits' spread; another order of float32 sums stays far under it


class TextOrigin(StrEnum):
    CALIBRATION = "calibration text"
    WRITTEN = "text that the input model wrote"
    RANDOM = "random text"


@dataclass(frozen=True)
class ReferenceLogits:
    """What the source model gives for some tokens. They are kept, so that only one model is in memory at a time."""

    origin: TextOrigin
    tokens: np.ndarray  # [windows, length]
    logits: np.ndarray

    @classmethod
    def of(
        cls, logits: Callable[[np.ndarray], np.ndarray], origin: TextOrigin, tokens: np.ndarray
    ) -> "ReferenceLogits":
        tokens = tokens[:WINDOWS, :LENGTH]
        return cls(origin, tokens, logits(tokens))


def check_logits(expected: ReferenceLogits, session: Decoder) -> LogitsCheck:
    tokens, wanted = expected.tokens, expected.logits
    prefill, first = session.logits(tokens), max(tokens.shape[1] - DECODED, 1)
    decoded = session.decode(np.split(tokens, range(first, tokens.shape[1]), axis=1))
    return LogitsCheck(
        expected.origin,
        tokens.size,
        _divergence(wanted, prefill),
        _divergence(wanted[:, first - 1 :], decoded),
        _perplexity(wanted, tokens),
        _perplexity(prefill, tokens),
        float((wanted.argmax(axis=-1) == prefill.argmax(axis=-1)).mean()),
        float(np.max([_error(wanted, prefill), _error(wanted[:, first - 1 :], decoded)])),
    )


def check_quantized(source: Path, result: Path, samples: TokenSamples, device: str) -> LogitsCheck:
    """Compares the logits of two folders' graphs. Raises StepError if the result cannot be used at all."""
    session = open_decoder(source, device)
    if not samples.is_random:
        origin, tokens = TextOrigin.CALIBRATION, samples.windows
    elif isinstance(session, DecoderSession):
        origin, tokens = TextOrigin.WRITTEN, written_text(session, start_token(source))
    else:
        origin, tokens = TextOrigin.RANDOM, random_text(session.vocabulary, session.context)
    expected = ReferenceLogits.of(session.logits, origin, tokens)
    del session
    try:
        check = check_logits(expected, open_decoder(result, device))
    except InputError as error:
        raise StepError(f"The quantized model was discarded. {error.problem}", "This is a fault in np.") from error
    if not math.isfinite(check.error):
        fix = "Quantize the blocks with `advanced_quantize` first, or use W8-A8_dynamic."
        raise StepError("The quantized model was discarded: its logits are not finite.", fix)
    return check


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
