"""What an encoder-decoder model makes of one text or sound."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import DataSource
from np_cli.data.listening import Listening
from np_cli.data.samples import Batch
from np_cli.data.sound import duration
from np_cli.data.texts import Encoder
from np_cli.engines.components.decoding import fixed_token
from np_cli.engines.components.generator import Generator, limited_to
from np_cli.engines.components.loading import open_pipeline
from np_cli.engines.components.texts import text_decoder
from np_cli.errors import InputError


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    seconds: float
    is_cut_off: bool  # by the limit on tokens, before the model ended it


def answer(folder: Path, prompt: str, max_tokens: int, device: str) -> Answer:
    pipeline = open_pipeline(folder, device)
    card = limited_to(pipeline.card, max_tokens) if pipeline.card.generation else pipeline.card
    if (rules := card.generation) is None:
        raise InputError("These components do not generate text.", "Use `np evaluate` or `np profile`.")
    if card.text:
        encoder = Encoder(card.inputs, card.text, folder)
        sample = encoder.sample(encoder.encode(prompt), "the prompt")
        batch = Batch({name: array[None] for name, array in sample.inputs.items()}, 1)
    elif os.path.isfile(prompt):  # noqa: PTH113 (a text too long for a name is no error)
        _require_heard_whole(Path(prompt), card.audio)
        batch = replace(next(open_samples(DataSource(Path(prompt)), folder).batches()), size=1)
    else:
        raise InputError("The model hears, and the prompt is no file.", "Give the path of a WAV or FLAC file.")
    start = time.perf_counter()
    (tokens,) = Generator(card, pipeline.sessions).run(batch).tokens
    seconds = time.perf_counter() - start
    is_ended = tokens[-1] in rules.end_tokens and fixed_token(tokens[:-1], rules) is None
    return Answer(text_decoder(folder)(tokens), len(tokens) - len(rules.prompt), seconds, not is_ended)


def _require_heard_whole(sound: Path, audio: Listening | None) -> None:
    """The transcript of a sound's start would pass for that of all of it."""
    if audio and audio.log_mel and (seconds := duration(sound)) > (heard := audio.log_mel.samples / audio.rate):
        problem = f"The sound lasts {seconds:.1f} s, and the model hears {heard:g} at a time."
        raise InputError(problem, "Cut it into shorter files.", str(sound))
