"""An encoder that runs once, and a decoder that then generates greedily with its cache."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from np_cli.data.card import ModelCard
from np_cli.data.reader import fixed_size
from np_cli.data.samples import Batch, Tensors
from np_cli.models.components.decoding import allowed_scores, fixed_token, is_finished
from np_cli.models.components.pipeline import Pipeline, Run
from np_cli.models.session import Runnable

ENCODER, DECODER = "encoder", "decoder"
TOKENS, LOGITS = "decoder_input_ids", "logits"
CROSS, PAST, PRESENT = "cross_", "past_", "present_"  # each followed by key_<layer> or value_<layer>


class Generator(Pipeline):
    """Its one output is `logits`: a row of scores for each token that the model chose, sample after sample."""

    def __init__(self, card: ModelCard, sessions: Mapping[str, Runnable]) -> None:
        super().__init__(card, sessions)
        assert card.generation is not None
        self._rules, self._ports = card.generation, card.components[-1].inputs
        self._empty_cache = {
            port.name: np.zeros((1, fixed_size(port, 1) or 0, 0, fixed_size(port, 3) or 0), port.dtype)
            for port in self._ports
            if port.name.startswith(PAST)
        }
        self._generated: dict[bytes, Sequence[Sequence[int]]] = {}  # calibration reads its samples several times

    def run(self, batch: Batch, following: Run | None = None, known: Mapping[str, Tensors] | None = None) -> Run:
        encoded = (known or {}).get(ENCODER) or self.sessions[ENCODER].run(batch.inputs)
        rows = [
            self._decode(context, following.tokens[row] if following else None)
            for row, context in enumerate(self._contexts(batch, encoded))
        ]
        outputs = {LOGITS: np.stack([scores for _, chosen in rows for scores in chosen])}
        return Run(outputs, {ENCODER: encoded, DECODER: outputs}, [tokens for tokens, _ in rows])

    def seen_by(self, name: str, batch: Batch) -> Iterator[Batch]:
        """The decoder gets each generated text in one call. No position sees a later one, so every activation
        is what it was in the step that generated it."""
        if name == ENCODER:
            yield replace(batch, judge=partial(self._judge_encoder, batch))
            return
        encoded = self.sessions[ENCODER].run(batch.inputs)
        for context, tokens in zip(self._contexts(batch, encoded), self._tokens(batch, encoded), strict=True):
            yield Batch(self._call(context, tokens[:-1], self._empty_cache), 1, judge=partial(self._scores, tokens))

    def usual_call(self, name: str, batch: Batch) -> Batch:
        whole = next(self.seen_by(name, batch))
        if name == ENCODER or len(tokens := whole.inputs[TOKENS][0].tolist()) < 2:
            return whole
        cache = _cache(self.sessions[DECODER].run(self._call(whole.inputs, tokens[:-1], self._empty_cache)))
        return Batch(self._call(whole.inputs, tokens[-1:], cache), 1)

    def _contexts(self, batch: Batch, encoded: Tensors) -> Iterator[Tensors]:
        """What the decoder reads of each sample at every step."""
        offered = {**batch.inputs, **encoded}
        for row in range(batch.size):
            yield {port.name: offered[port.name][row : row + 1] for port in self._ports if port.name in offered}

    def _call(self, context: Tensors, tokens: Sequence[int], cache: Tensors) -> Tensors:
        return {**context, **cache, TOKENS: np.array([tokens], np.int64)}

    def _decode(self, context: Tensors, leader: Sequence[int] | None) -> tuple[list[int], list[np.ndarray]]:
        tokens: list[int] = []
        chosen, cache, cached = [], self._empty_cache, 0
        while not is_finished(tokens, self._rules):
            if (token := fixed_token(tokens, self._rules)) is None:
                outputs = self.sessions[DECODER].run(self._call(context, tokens[cached:], cache))
                cache, cached = _cache(outputs), len(tokens)
                chosen.append(allowed_scores(outputs[LOGITS][0, -1], tokens, self._rules))
                token = int(chosen[-1].argmax())
            tokens.append(leader[len(tokens)] if leader else token)
        return tokens, chosen

    def _tokens(self, batch: Batch, encoded: Tensors | None = None) -> Sequence[Sequence[int]]:
        key = hashlib.sha256(b"".join(array.tobytes() for array in batch.inputs.values())).digest()
        if key not in self._generated:
            self._generated[key] = self.run(batch, known={ENCODER: encoded} if encoded else None).tokens
        return self._generated[key]

    def _scores(self, tokens: Sequence[int], outputs: Tensors) -> Tensors:
        """From the decoder's outputs for a whole text."""
        places = [place for place in range(1, len(tokens)) if fixed_token(tokens[:place], self._rules) is None]
        logits = outputs[LOGITS][0]
        return {LOGITS: np.stack([allowed_scores(logits[at - 1], tokens[:at], self._rules) for at in places])}

    def _judge_encoder(self, batch: Batch, encoded: Tensors) -> Tensors:
        rows = [
            self._scores(tokens, self.sessions[DECODER].run(self._call(context, tokens[:-1], self._empty_cache)))
            for context, tokens in zip(self._contexts(batch, encoded), self._tokens(batch), strict=True)
        ]
        return {LOGITS: np.concatenate([row[LOGITS] for row in rows])}


def limited_to(card: ModelCard, new_tokens: int) -> ModelCard:
    assert card.generation is not None
    longest = min(card.generation.max_length, len(card.generation.prompt) + new_tokens)
    return replace(card, generation=replace(card.generation, max_length=longest))


def _cache(outputs: Tensors) -> dict[str, np.ndarray]:
    return {PAST + name.removeprefix(PRESENT): each for name, each in outputs.items() if name.startswith(PRESENT)}
