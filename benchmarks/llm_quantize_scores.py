"""Scores a saved checkpoint as transformers loads it, against its float original. None of np's code takes part."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

WINDOWS, WINDOW_TOKENS = 16, 512
PASSAGE_TOKENS = 16  # KL is taken over the end of each LAMBADA passage
_BATCH_TOKENS = 1024
_LOGIT_ROWS = 128
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"

Scores = dict[str, np.ndarray]
"""For each window or passage: `kl` a token, and the `loss` of its answer, and whether that is `correct`."""


@dataclass(frozen=True)
class Item:
    tokens: list[int]
    compared: int  # how many of the last predictions are compared with the float model's
    answer: int  # how many of the last tokens are the answer


def wikitext(model: str, data: Path) -> list[Item]:
    return _windows(model, (data / "wikitext2" / "test.txt").read_text(encoding="utf-8"), WINDOWS)


def gsm8k(model: str, data: Path) -> list[Item]:
    rows = map(json.loads, (data / "gsm8k" / "test.jsonl").read_text(encoding="utf-8").splitlines())
    return _windows(model, "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows), WINDOWS // 4)


def _windows(model: str, text: str, count: int) -> list[Item]:
    tokens = AutoTokenizer.from_pretrained(model)(text[: 16 * count * WINDOW_TOKENS], verbose=False).input_ids
    windows = np.reshape(tokens[: count * WINDOW_TOKENS], (count, WINDOW_TOKENS)).tolist()
    return [Item(window, WINDOW_TOKENS - 1, WINDOW_TOKENS - 1) for window in windows]


def lambada(model: str, data: Path, questions: int) -> list[Item]:
    tokenizer, items = AutoTokenizer.from_pretrained(model), []
    for line in (data / "lambada" / "test.jsonl").read_text(encoding="utf-8").splitlines()[:questions]:
        context, space, word = json.loads(line)["text"].rpartition(" ")
        answer = tokenizer(space + word, add_special_tokens=False).input_ids
        items.append(Item(tokenizer(context).input_ids + answer, PASSAGE_TOKENS, len(answer)))
    return items


@torch.no_grad()
def score(folder: str | Path, original: str, items: Sequence[Item], cache: Path) -> Scores:
    expected_states, expected_head = _expected(original, items, cache)
    if folder == original:
        states, head = expected_states, expected_head
    else:
        model = _load(folder)
        states, head = _last_states(model, items), model.get_output_embeddings().weight
    rows = []
    for item, state, expected_state in zip(items, states, expected_states, strict=True):
        tokens, parts = torch.tensor(item.tokens[-len(state) :], device=DEVICE), []
        for rows_at in torch.arange(len(state)).split(_LOGIT_ROWS):
            actual = (state[rows_at] @ head.T).log_softmax(-1)
            expected = actual if folder == original else (expected_state[rows_at] @ expected_head.T).log_softmax(-1)
            kl = torch.linalg.vecdot(expected.exp(), expected - actual)
            loss = -actual.gather(1, tokens[rows_at, None])[:, 0]
            parts.append(torch.stack([kl, loss, actual.argmax(-1) == tokens[rows_at]]))
        kl, loss, correct = torch.cat(parts, dim=1)
        rows.append([float(kl.mean()), float(loss[-item.answer :].sum()), float(correct[-item.answer :].all())])
    return dict(zip(("kl", "loss", "correct"), torch.tensor(rows, dtype=torch.float64).T.numpy(), strict=True))


@torch.no_grad()
def divergence(logits: Callable[[np.ndarray], np.ndarray], original: str, items: Sequence[Item], cache: Path) -> float:
    """The mean KL on whole windows, of a model in any runtime."""
    (states, head), found = _expected(original, items, cache), []
    for item, state in zip(items, states, strict=True):
        actual = torch.from_numpy(logits(np.array([item.tokens[:-1]]))[0]).to(DEVICE)
        for own, rows in zip(state.split(_LOGIT_ROWS), actual.split(_LOGIT_ROWS), strict=True):
            expected = (own @ head.T).log_softmax(-1)
            found.append(torch.linalg.vecdot(expected.exp(), expected - rows.log_softmax(-1)))
    return float(torch.cat(found).mean())


def _expected(original: str, items: Sequence[Item], cache: Path) -> tuple[list[torch.Tensor], torch.Tensor]:
    """`cache` keeps the original's last hidden states, from which one matmul gives its logits."""
    if not cache.exists():
        model = _load(original)
        torch.save((_last_states(model, items), model.get_output_embeddings().weight.data), cache)
    return torch.load(cache)


def _load(folder: str | Path) -> PreTrainedModel:
    model, found = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not found["missing_keys"], found

    def in_float32(*_: object) -> None:
        """The first run unpacks the weights, and those of 4-bit floats come in bfloat16."""
        for layer in (each for each in model.modules() if isinstance(each, torch.nn.Linear)):
            layer.weight.data = layer.weight.data.float()

    model.register_forward_pre_hook(in_float32)
    return model.eval().to(DEVICE)


def _last_states(model: PreTrainedModel, items: Sequence[Item]) -> list[torch.Tensor]:
    """Padding goes on the right, where a causal model does not see it."""
    states = {}
    for batch in _batches(items):
        inputs = [torch.tensor(items[at].tokens[:-1]) for at in batch]
        padded = torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True).to(DEVICE)
        hidden = model(padded, use_cache=False, output_hidden_states=True, logits_to_keep=1).hidden_states[-1]
        for at, tokens, row in zip(batch, inputs, hidden, strict=True):
            states[at] = row[: len(tokens)][-items[at].compared :].clone()
    return [states[at] for at in range(len(items))]


def _batches(items: Sequence[Item]) -> Iterator[list[int]]:
    waiting = sorted(range(len(items)), key=lambda at: -len(items[at].tokens))
    while waiting:
        size = max(_BATCH_TOKENS // len(items[waiting[0]].tokens), 1)
        yield waiting[:size]
        waiting = waiting[size:]
