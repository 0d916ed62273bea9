"""The text that an encoder-decoder model generates for one text, sound or image."""

import os
import time
from pathlib import Path

from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import DataSource
from np_cli.data.samples import Batch
from np_cli.data.texts import Encoder
from np_cli.data.tokens import TextTokenizer
from np_cli.errors import InputError
from np_cli.measure.generate import Answer
from np_cli.models.components.decoding import fixed_token
from np_cli.models.components.generator import Generator, limited_to
from np_cli.models.components.loading import open_pipeline
from np_cli.models.session import ModelFile


def answer(model: ModelFile, prompt: str, max_tokens: int, device: str) -> Answer:
    """Generates greedily. A long sound is transcribed a window at a time, with up to `max_tokens` for each."""
    folder = model.path
    pipeline = open_pipeline(folder, device, runtime=model.runtime)
    card = limited_to(pipeline.card, max_tokens) if pipeline.card.generation else pipeline.card
    if (rules := card.generation) is None:
        raise InputError("These components do not generate text.", "Use `np evaluate` or `np profile`.")
    if card.text:
        encoder = Encoder(card.inputs, card.text, folder)
        sample = encoder.sample(encoder.encode(prompt), "the prompt")
        batches = [Batch({name: array[None] for name, array in sample.inputs.items()}, 1)]
    elif os.path.isfile(prompt):  # noqa: PTH113 (a text too long for a name is no error)
        batches = list(open_samples(DataSource(Path(prompt)), folder, batch_size=1).batches())
    else:
        raise InputError(
            f"The model takes {'audio' if card.audio else 'an image'}, and the prompt names no such file.",
            f"Give the path of a {'WAV or FLAC' if card.audio else 'PNG or JPEG'} file.",
        )
    start, generator = time.perf_counter(), Generator(card, pipeline.sessions)
    rows = [generator.run(batch).tokens[0] for batch in batches]
    seconds, tokenizer = time.perf_counter() - start, TextTokenizer(folder)
    is_ended = all(row[-1] in rules.end_tokens and fixed_token(row[:-1], rules) is None for row in rows)
    text = " ".join(filter(None, (tokenizer.decode(row).strip() for row in rows)))
    generated = sum(len(row) - len(rules.prompt) for row in rows)
    return Answer(text, generated, seconds, is_chat=False, is_cut_off=not is_ended)
