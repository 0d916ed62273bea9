"""A folder of sounds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from np_cli.data.card import ModelCard
from np_cli.data.listening import Listening
from np_cli.data.reader import Sample, describe, fits
from np_cli.data.sound import load_sound, log_mel
from np_cli.errors import InputError


class AudioReader:
    def __init__(self, files: list[Path], card: ModelCard, folder: Path) -> None:
        if card.audio is None:
            takes = ", ".join(map(describe, card.inputs))
            raise InputError(
                f"The model does not say how a sound becomes its input ({takes}), and np never guesses.",
                "Put its preprocessor_config.json beside it, or give the data as arrays keyed by input name.",
            )
        self._files, self._ports, self._audio = files, card.inputs, card.audio
        self._to_features = _extractor(card.audio, card.inputs[0].name, folder)

    def __len__(self) -> int:
        return len(self._files)

    def read(self, indices: Sequence[int]) -> Iterator[Sample]:
        recipe = self._audio.log_mel
        for file in (self._files[index] for index in indices):
            features = self._to_features(load_sound(file, self._audio.rate, recipe.samples if recipe else None))
            for port in self._ports:
                shape = features[port.name].shape
                if not np.isfinite(features[port.name]).all() or not all(shape):
                    problem = "The sound is too short or too quiet for the model's feature extractor."
                    raise InputError(problem, "Remove or replace the file.", str(file))
                if port.shape is not None and not fits(shape, port.shape[1:]):
                    problem = f"The sound becomes {list(shape)}, and the model takes {describe(port)}."
                    raise InputError(problem, "Leave that axis dynamic, or cut the sounds to fit.", str(file))
            yield Sample(str(file), {port.name: features[port.name].astype(port.dtype) for port in self._ports})


def _extractor(audio: Listening, name: str, folder: Path) -> Callable[[np.ndarray], Mapping[str, np.ndarray]]:
    if recipe := audio.log_mel:
        return lambda sound: {name: log_mel(sound, audio.rate, recipe)}
    from transformers import AutoFeatureExtractor

    extractor = AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)

    def extract(sound: np.ndarray) -> Mapping[str, np.ndarray]:
        features = extractor(sound, sampling_rate=audio.rate, return_tensors="np")
        return {key: np.asarray(rows[0]) for key, rows in features.items()}

    return extract
