"""Measuring what padding does to a text model, since an attention mask is no promise that it does nothing."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from np_cli.data.card import ModelCard
from np_cli.data.reader import Sample, fixed_size
from np_cli.data.texts import Encoder
from np_cli.models.session import Runnable

_PROBE = "The quick brown fox jumps over the lazy dog"
_PADDING = 5
_TOLERANCE = 1e-4  # of the largest value


def measure_padding(card: ModelCard, folder: Path, session: Runnable) -> ModelCard:
    """The card, with which outputs follow the tokens and whether padding leaves every output as it was."""
    if card.text is None:
        return card
    encoder = Encoder(card.inputs, card.text, folder)
    rows = next((size for port in card.inputs if (size := fixed_size(port, 0))), 1)

    def run(sample: Sample) -> Mapping[str, np.ndarray]:
        outputs = session.run({name: np.stack([array] * rows) for name, array in sample.inputs.items()})
        return {name: output for name, output in outputs.items() if isinstance(output, np.ndarray)}

    def follow(outputs: Mapping[str, np.ndarray], length: int) -> set[str]:
        return {name for name, output in outputs.items() if output.shape[:2] == (rows, length)}

    encoding = encoder.encode(_PROBE)
    if encoder.fixed_length:
        by_token = follow(run(encoder.sample(encoding, "")), encoder.fixed_length)
        return replace(card, text=replace(card.text, token_outputs=tuple(sorted(by_token)), padding_is_exact=False))
    length = min(len(encoding.ids) + _PADDING, card.text.max_length or np.iinfo(int).max)
    encoding.truncate(max(length - _PADDING, length // 2))
    short = encoder.sample(encoding, "")
    long = encoder.padded(short, length)
    plain, padded = run(short), run(long)
    by_token = follow(plain, len(encoding.ids)) & follow(padded, length)

    def is_unchanged(name: str) -> bool:
        before, after = plain[name], padded[name][:, long.token_mask] if name in by_token else padded[name]
        if before.shape != after.shape or before.dtype.kind != "f":
            return np.array_equal(before, after)
        return np.allclose(before, after, 0, _TOLERANCE * np.abs(before).max(initial=0))

    exact = all(map(is_unchanged, plain))
    return replace(card, text=replace(card.text, token_outputs=tuple(sorted(by_token)), padding_is_exact=exact))
