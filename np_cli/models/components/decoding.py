"""Greedy decoding as transformers does it: which token is fixed, which are ruled out, and when a text ends."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from np_cli.data.descriptions import Generation
from np_cli.data.side_files import read_settings
from np_cli.errors import InputError

GENERATION_FILE = "generation_config.json"
DEFAULT_NEW_TOKENS = 128  # for a model that names no length; transformers' own 20 cuts most sentences short
_POSITION_LIMITS = ("max_target_positions", "max_decoder_position_embeddings", "max_position_embeddings")


def read_generation(folder: Path) -> Generation:
    """From generation_config.json, or from config.json in a model that is older than that file."""
    config = read_settings(folder / "config.json")
    decoder = config.get("decoder") or {}  # of a model that was joined from two
    config = decoder | {key: value for key, value in config.items() if value is not None}
    own = read_settings(folder / GENERATION_FILE) or config
    stated = {key: value for key, value in own.items() if value is not None}
    starts = (each.get(key) for key in ("decoder_start_token_id", "bos_token_id") for each in (stated, config))
    if (start := next((token for token in starts if token is not None), None)) is None:
        fix = f"Set `decoder_start_token_id` in {GENERATION_FILE}."
        raise InputError("The model does not say which token its decoder starts from.", fix, str(folder))

    prompt: list[int | None] = [start]
    if "no_timestamps_token_id" in stated or "forced_decoder_ids" in stated:
        prompt += _speech_prompt(stated, config, folder)
    before_new = len(prompt)
    if len(prompt) == 1 and "forced_bos_token_id" in stated:
        prompt.append(stated["forced_bos_token_id"])
    longest = stated.get("max_length", before_new + DEFAULT_NEW_TOKENS)
    longest = before_new + stated["max_new_tokens"] if "max_new_tokens" in stated else longest
    shortest = before_new + stated["min_new_tokens"] if "min_new_tokens" in stated else stated.get("min_length", 0)
    positions = next((config[key] for key in _POSITION_LIMITS if isinstance(config.get(key), int)), longest)
    ends = _listed(stated.get("eos_token_id", config.get("eos_token_id")))
    return Generation(
        prompt=tuple(prompt),
        end_tokens=ends,
        max_length=min(longest, positions),
        min_length=shortest,
        languages=tuple(sorted(stated["lang_to_id"].values())) if None in prompt else (),
        suppressed=_listed(stated.get("suppress_tokens")),
        suppressed_first=_listed(stated.get("begin_suppress_tokens")),
        forced_last=min(_listed(stated.get("forced_eos_token_id")), default=None),
        bad_phrases=tuple(each for each in stated.get("bad_words_ids", ()) if len(each) > 1 or each[0] not in ends),
        no_repeat_ngram_size=stated.get("no_repeat_ngram_size", 0),
        repetition_penalty=stated.get("repetition_penalty", 1.0),
    )


def fixed_token(tokens: Sequence[int], rules: Generation) -> int | None:
    """The token that follows these whatever the model says, if one does."""
    if len(tokens) < len(rules.prompt):
        return rules.prompt[len(tokens)]
    return rules.forced_last if len(tokens) == rules.max_length - 1 else None


def is_finished(tokens: Sequence[int], rules: Generation) -> bool:
    return len(tokens) > len(rules.prompt) and (tokens[-1] in rules.end_tokens or len(tokens) >= rules.max_length)


def allowed_scores(logits: np.ndarray, tokens: Sequence[int], rules: Generation) -> np.ndarray:
    """The score of each token as the next, with minus infinity for those that cannot be."""
    if len(tokens) < len(rules.prompt):
        scores = np.full_like(logits, -np.inf)
        scores[list(rules.languages)] = logits[list(rules.languages)]
        return scores
    scores, seen = logits.copy(), list(tokens)
    if (penalty := rules.repetition_penalty) != 1:
        scores[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    banned = [*rules.suppressed, *(rules.suppressed_first if len(seen) == len(rules.prompt) else ())]
    banned += rules.end_tokens if len(seen) < rules.min_length else ()
    size = rules.no_repeat_ngram_size
    ngrams = (seen[start : start + size] for start in range(len(seen) - size + 1 if size else 0))
    for *opening, last in (*rules.bad_phrases, *ngrams):
        if not opening or seen[-len(opening) :] == opening:
            banned.append(last)
    scores[[token for token in banned if token < len(scores)]] = -np.inf
    return scores


def _speech_prompt(stated: Mapping[str, Any], config: Mapping[str, Any], folder: Path) -> list[int | None]:
    """Whisper's language, task and mark of no timestamps. A language that is not named is detected."""
    languages, tasks = stated.get("lang_to_id", {}), stated.get("task_to_id", {})
    if "language" not in stated and "task" not in stated:
        forced = stated.get("forced_decoder_ids") or config.get("forced_decoder_ids") or ()
        prompt = [token for _, token in forced] or [None]
    else:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        name, task = str(stated.get("language", "")).lower(), stated.get("task", "transcribe")
        language = languages.get(name, languages.get(f"<|{TO_LANGUAGE_CODE.get(name, name)}|>"))
        if (name and language is None) or task not in tasks:
            problem = f"The model has no token for the language '{name}' with the task '{task}'."
            raise InputError(problem, f"Correct `language` and `task` in {GENERATION_FILE}.", str(folder))
        prompt = [language, tasks[task]]
    prompt = [token for place, token in enumerate(prompt) if token is not None or (place == 0 and languages)]
    no_timestamps = stated.get("no_timestamps_token_id")
    return prompt if no_timestamps in (None, *prompt) else [*prompt, no_timestamps]


def _listed(tokens: int | Sequence[int] | None) -> tuple[int, ...]:
    return (tokens,) if isinstance(tokens, int) else tuple(tokens or ())
