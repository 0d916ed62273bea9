"""A LanguageModel as lm-eval sees it. Texts become tokens exactly as in lm-eval's own transformers adapter."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from np_cli.errors import InputError
from np_cli.models.language import Continuation, LanguageModel, Prompt
from np_cli.progress import Progress, silent

_MAX_TOKENS = 256  # lm-eval's default
_WITHOUT_EFFECT_WHEN_GREEDY = {"do_sample", "temperature", "top_p", "top_k", "min_p"}


class HarnessModel(TemplateLM):
    def __init__(self, model: LanguageModel, progress: Progress = silent) -> None:
        super().__init__()
        self._model, self._tokenizer, self._progress = model, model.tokenizer, progress

    @property
    def eot_token_id(self) -> int:
        return next(iter(self._tokenizer.end_ids), self._tokenizer.start_id)

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.start_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **unused: object) -> list[int]:
        if add_special_tokens is None:
            start = self._tokenizer.decode([self.prefix_token_id], special_tokens=True)
            add_special_tokens = not string.startswith(start)
        return self._tokenizer.encode(string, special_tokens=add_special_tokens)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **unused: object
    ) -> list[tuple[float, bool]]:
        limit = self._model.max_length
        if (longest := max((len(answer) for _, _, answer in requests), default=0)) > limit:
            raise InputError(f"An answer has {longest} tokens, and the model reads at most {limit}.")
        continuations = [
            Continuation(((context or [self.prefix_token_id]) + answer)[-limit - 1 :], len(answer))
            for _, context, answer in requests
        ]
        found = iter(self._model.likelihoods([each for each in continuations if each.scored], self._progress))
        results = (next(found) if each.scored else None for each in continuations)
        return [(each.log_probability, each.is_greedy) if each else (0.0, True) for each in results]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = True) -> list[float]:
        def windows_of(text: str) -> list[Any]:
            tokens, length = self.tok_encode(text), self._model.max_length
            rolling = get_rolling_token_windows(tokens, self.prefix_token_id, length, context_len=1)
            return [(None, *make_disjoint_window(window)) for window in rolling]

        texts = [windows_of(request.args[0]) for request in requests]
        found = iter(self._loglikelihood_tokens([window for windows in texts for window in windows]))
        return [sum(score for score, _ in islice(found, len(windows))) for windows in texts]

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = True) -> list[str]:
        prompts = [self._prompt(*request.args) for request in requests]
        return [
            postprocess_generated_text(self._tokenizer.decode(answer), list(prompt.stop), None)
            for prompt, answer in zip(prompts, self._model.complete(prompts, self._progress), strict=True)
        ]

    def _prompt(self, text: str, options: dict[str, Any]) -> Prompt:
        options = dict(normalize_gen_kwargs(options, _MAX_TOKENS))
        stop, max_tokens = options.pop("until"), options.pop("max_gen_toks")
        refused = sorted(options.keys() - _WITHOUT_EFFECT_WHEN_GREEDY) or ["do_sample"] * options["do_sample"]
        if refused:
            fix = "Write a task file that includes this task, with `generation_kwargs` of its own."
            raise InputError(f"np decodes greedily, so it cannot honour the task's `{refused[0]}`.", fix)
        room = self._model.max_length - max_tokens
        if room < 1:
            problem = f"An answer may have {max_tokens} tokens, and the model reads at most {self._model.max_length}."
            raise InputError(problem, "Give LM_EVAL a lower `max_tokens`.")
        return Prompt(self.tok_encode(text)[-room:] or [self.prefix_token_id], max_tokens, tuple(stop))
