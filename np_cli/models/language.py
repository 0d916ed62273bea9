"""What measuring asks of a language model, whichever runtime holds it."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import numpy as np

from np_cli.data.tokens import TextTokenizer
from np_cli.models.error_measures import log_softmax
from np_cli.models.session import OperatorTime
from np_cli.progress import Progress, silent

DEFAULT_MAX_LENGTH = 2048  # for a model whose config names none
_STOP_LOOKBACK = 8  # tokens more than a stop text has bytes


@dataclass(frozen=True)
class Continuation:
    """The last `scored` tokens are predicted, each from all before it. There is at least one before them."""

    tokens: Sequence[int]
    scored: int


@dataclass(frozen=True)
class Likelihood:
    log_probability: float  # summed over the scored tokens
    is_greedy: bool  # each of them was the likeliest


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    max_tokens: int
    stop: tuple[str, ...] = ()  # texts that end the answer, as each of the tokenizer's `end_ids` does


class LanguageModel(Protocol):
    tokenizer: TextTokenizer
    max_length: int  # the most tokens that it reads
    device: str  # where it really runs
    batch_size: int  # rows that it is given at once

    @abstractmethod
    def logits(self, tokens: np.ndarray, last: int | None = None) -> np.ndarray:
        """From int64 [rows, length] to float32 [rows, last or length, vocabulary]: what follows each position.

        There is no mask: padding comes last, where a causal model cannot see it."""

    def likelihoods(self, continuations: Sequence[Continuation], progress: Progress = silent) -> list[Likelihood]: ...

    def complete(self, prompts: Sequence[Prompt], progress: Progress = silent) -> list[list[int]]:
        """The greedy answer to each. It may run past a stop text, and holds no end token."""


class LocalModel(LanguageModel):
    """A runtime that exposes its logits. A subclass defines only `logits` and `greedy`."""

    cpu_operators: tuple[str, ...] = ()  # those that fell back from a GPU

    def __init__(self, tokenizer: TextTokenizer, device: str, batch_size: int = 1) -> None:
        self.tokenizer = tokenizer
        self.max_length = tokenizer.max_length or DEFAULT_MAX_LENGTH
        self.device = device
        self.batch_size = batch_size

    @abstractmethod
    def greedy(self, tokens: Sequence[int], max_tokens: int) -> Iterator[int]:
        """Exactly `max_tokens` likeliest tokens, end tokens or not. Each is computed when it is asked for."""

    def time_step(self) -> tuple[OperatorTime, ...]:
        """Where the time of one decoding step goes, if the runtime can tell."""
        return ()

    def likelihoods(self, continuations: Sequence[Continuation], progress: Progress = silent) -> list[Likelihood]:
        readers: dict[tuple[int, ...], list[int]] = {}  # one-token choices share their question's run
        for index, each in enumerate(continuations):
            readers.setdefault(tuple(each.tokens[:-1]), []).append(index)
        found: dict[int, Likelihood] = {}
        waiting = iter(sorted(readers, key=len, reverse=True))
        while rows := list(islice(waiting, self.batch_size)):
            length = len(rows[0])
            first = min(len(row) - continuations[index].scored for row in rows for index in readers[row])
            padded = np.array([row + row[-1:] * (length - len(row)) for row in rows], np.int64)
            for row, logits in zip(rows, self.logits(padded, length - first), strict=True):
                for index in readers[row]:
                    each, end = continuations[index], len(row) - first
                    scored = each.tokens[len(row) + 1 - each.scored :]
                    found[index] = likelihood(logits[end - each.scored : end], scored)
            progress("Scoring", len(found), len(continuations))
        return [found[index] for index in range(len(continuations))]

    def complete(self, prompts: Sequence[Prompt], progress: Progress = silent) -> list[list[int]]:
        answers: list[list[int]] = []
        for prompt in prompts:
            answer: list[int] = []
            for token in self.greedy(prompt.tokens, prompt.max_tokens):
                if not extend(answer, token, prompt, self.tokenizer):
                    break
            answers.append(answer)
            progress("Generating", len(answers), len(prompts))
        return answers


def extend(answer: list[int], token: int, prompt: Prompt, tokenizer: TextTokenizer) -> bool:
    """Adds a token to an answer, unless it is an end token, and says whether the answer goes on."""
    if token in tokenizer.end_ids:
        return False
    answer.append(token)
    reach = max((len(stop.encode()) + _STOP_LOOKBACK for stop in prompt.stop), default=0)
    tail = tokenizer.decode(answer[-reach:], special_tokens=True) if reach else ""
    return len(answer) < prompt.max_tokens and not any(stop in tail for stop in prompt.stop if stop)


def likelihood(logits: np.ndarray, tokens: Sequence[int] | np.ndarray) -> Likelihood:
    """The likelihood of the tokens, each under its row of logits."""
    total = sum(float(log_softmax(row)[token]) for row, token in zip(logits, tokens, strict=True))
    return Likelihood(total, bool((logits.argmax(axis=-1) == tokens).all()))
