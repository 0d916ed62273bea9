"""Language models in transformers."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from np_cli.data.tokens import TextTokenizer
from np_cli.models.language import LocalModel, Prompt, extend
from np_cli.progress import Progress, silent

_CACHE_NAMES = ("cache", "past_key_values")  # it depends on transformers' version


class TransformersModel(LocalModel):
    """Wraps any loaded causal model, on the device where it is. It keeps no state, so the model may be changed."""

    def __init__(self, module: torch.nn.Module, tokenizer: TextTokenizer, batch_size: int = 1) -> None:
        super().__init__(tokenizer, str(module.device), batch_size)
        self.module = module.eval()
        self._accepted = inspect.signature(type(module).forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), _CACHE_NAMES[0])

    @torch.no_grad()
    def logits(self, tokens: np.ndarray, last: int | None = None) -> np.ndarray:
        last = last or tokens.shape[1]
        outputs = self._run(torch.tensor(tokens, device=self.device), last, use_cache=False)
        return outputs.logits[:, -last:].float().cpu().numpy()

    def greedy(self, tokens: Sequence[int], max_tokens: int) -> Iterator[int]:
        return (step[0] for step in islice(self._steps([tokens]), max_tokens))

    def complete(self, prompts: Sequence[Prompt], progress: Progress = silent) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in prompts]
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index].tokens))
        for at in range(0, len(order), self.batch_size):
            batch = order[at : at + self.batch_size]
            going = set(batch)
            steps = self._steps([prompts[index].tokens for index in batch])
            while going:
                for index, token in zip(batch, next(steps), strict=True):
                    if index in going and not extend(answers[index], token, prompts[index], self.tokenizer):
                        going.remove(index)
            progress("Generating", at + len(batch), len(prompts))
        return answers

    @torch.no_grad()
    def _steps(self, rows: Sequence[Sequence[int]]) -> Iterator[list[int]]:
        """Yields each row's next token at every step of greedy decoding. Shorter rows are padded on the left."""
        length = max(map(len, rows))
        tokens = torch.tensor([[row[0]] * (length - len(row)) + list(row) for row in rows], device=self.device)
        mask = torch.tensor([[0] * (length - len(row)) + [1] * len(row) for row in rows], device=self.device)
        cache = None
        while True:
            positions = (mask.cumsum(1) - 1).clamp(0, self.max_length - 1)[:, -tokens.shape[1] :]
            options = {"attention_mask": mask, "position_ids": positions, self._cache_name: cache}
            outputs = self._run(tokens, 1, use_cache=True, **options)
            chosen = outputs.logits[:, -1:].argmax(dim=-1)
            yield chosen[:, 0].tolist()
            cache = outputs.get(self._cache_name) if self._cache_name in self._accepted else None
            tokens = torch.cat([tokens, chosen], dim=1) if cache is None else chosen  # without a cache, the whole text
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)

    def _run(self, tokens: torch.Tensor, last: int, **options: object) -> Any:
        options["logits_to_keep"] = last
        return self.module(tokens, **{name: value for name, value in options.items() if name in self._accepted})
