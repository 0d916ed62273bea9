"""How an encoder-decoder model chooses its tokens, as its card records it. Nothing heavy is imported."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Generation:
    """Lengths count the prompt, as transformers' do."""

    prompt: Sequence[int | None]  # None is a place where the model picks one of `languages`
    end_tokens: Sequence[int]
    max_length: int
    min_length: int = 0
    languages: Sequence[int] = ()
    suppressed: Sequence[int] = ()
    suppressed_first: Sequence[int] = ()  # straight after the prompt
    forced_last: int | None = None  # at `max_length`
    bad_phrases: Sequence[Sequence[int]] = ()
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
