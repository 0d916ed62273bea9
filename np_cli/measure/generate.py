"""A language model's answer to one prompt."""

import time
from dataclasses import dataclass

from np_cli.errors import InputError
from np_cli.models.language import LanguageModel, Prompt


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    seconds: float
    is_chat: bool
    is_cut_off: bool  # by the limit on tokens, before the model ended it


def answer(model: LanguageModel, prompt: str, max_tokens: int, *, chat: bool = True) -> Answer:
    """Generates greedily. With `chat`, the prompt is a user's message, if the model has a chat template."""
    tokenizer = model.tokenizer
    is_chat = chat and tokenizer.has_chat_template
    text = tokenizer.chat([{"role": "user", "content": prompt}]) if is_chat else prompt
    tokens = tokenizer.encode(text, special_tokens=not is_chat) or [tokenizer.start_id]
    limit = min(max_tokens, model.max_length - len(tokens))
    if limit < 1:
        problem = f"The prompt has {len(tokens)} tokens, and the model reads at most {model.max_length}."
        raise InputError(problem, "Shorten it.", "--prompt")
    start = time.perf_counter()
    [generated] = model.complete([Prompt(tokens, limit)])
    seconds = time.perf_counter() - start
    # Decoded on its own, an answer would lose the space before its first word.
    before, whole = tokenizer.decode(tokens), tokenizer.decode(tokens + generated)
    words = whole[len(before) :] if whole.startswith(before) else tokenizer.decode(generated)
    return Answer(words, len(generated), seconds, is_chat, len(generated) == limit)
