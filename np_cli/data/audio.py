"""A folder of sounds. One that is longer than the model's input window gives a sample for each window."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from np_cli.data.card import ModelCard
from np_cli.data.descriptions import AudioPreprocess
from np_cli.data.label_files import read_transcripts
from np_cli.data.labels import NoLabelsError
from np_cli.data.reader import Sample, describe, fits
from np_cli.data.references import Transcript
from np_cli.data.sound import count_windows, load_sound, load_windows, log_mel
from np_cli.errors import InputError, first_names

_FILTER_BANK_HOP_SECONDS = 0.01  # Kaldi's, which the Audio Spectrogram Transformer's extractor uses

Extractor = Callable[[np.ndarray], Mapping[str, np.ndarray]]


class AudioReader:
    def __init__(self, files: list[Path], card: ModelCard, folder: Path, labelled_in: Path | None = None) -> None:
        """`labelled_in` is the folder to read transcripts from, if they are wanted."""
        if card.audio is None:
            takes = ", ".join(map(describe, card.inputs))
            raise InputError(
                f"The model does not say how a sound becomes its input ({takes}), and np never guesses.",
                "Put its preprocessor_config.json beside it, or give the data as arrays keyed by input name.",
            )
        self.warnings: list[str] = []
        self._ports, self._rate = card.inputs, card.audio.rate
        self._to_features, self._seconds = _extractor(card.audio, card.inputs[0].name, folder)
        counts = {file: count_windows(file, self._seconds) if self._seconds else 1 for file in files}
        self._windows = [(file, number) for file, count in counts.items() for number in range(count)]
        transcripts = read_transcripts(labelled_in, files) if labelled_in else {}
        self._transcripts = {file: Transcript(text) for file, text in transcripts.items() if counts[file] == 1}
        if labelled_in and not self._transcripts:
            fix = "Put each sound's words in a .txt file of its name, and cut any that is longer than the model takes."
            raise NoLabelsError("No sound that fits in one window has a transcript.", fix, str(labelled_in))
        if labelled_in and (unscored := [file.name for file in files if file not in self._transcripts]):
            problem = "These sounds have no transcript, or take several windows, so WER leaves them out"
            self.warnings.append(f"{problem}: {first_names(unscored)}.")

    def __len__(self) -> int:
        return len(self._windows)

    def read(self, indices: Sequence[int]) -> Iterator[Sample]:
        for file, sound in self._sounds(indices):
            features = self._to_features(sound)
            for port in self._ports:
                shape = features[port.name].shape
                if not np.isfinite(features[port.name]).all() or not all(shape):
                    problem = "The sound is too short or too quiet for the model's feature extractor."
                    raise InputError(problem, "Remove or replace the file.", str(file))
                if port.shape is not None and not fits(shape, port.shape[1:]):
                    problem = f"The sound becomes {list(shape)}, and the model takes {describe(port)}."
                    raise InputError(problem, "Leave that axis dynamic, or cut the sounds to fit.", str(file))
            inputs = {port.name: features[port.name].astype(port.dtype) for port in self._ports}
            yield Sample(str(file), inputs, reference=self._transcripts.get(file))

    def _sounds(self, indices: Sequence[int]) -> Iterator[tuple[Path, np.ndarray]]:
        for file, windows in groupby((self._windows[index] for index in indices), key=lambda window: window[0]):
            if self._seconds is None:
                yield file, load_sound(file, self._rate)
            else:
                numbers = {number for _, number in windows}
                yield from ((file, sound) for sound in load_windows(file, self._rate, self._seconds, numbers))


def _extractor(audio: AudioPreprocess, name: str, folder: Path) -> tuple[Extractor, float | None]:
    """The feature extractor, and the longest sound in seconds that it takes without cutting it."""
    if recipe := audio.log_mel:
        return lambda sound: {name: log_mel(sound, audio.rate, recipe)}, recipe.samples / audio.rate
    from transformers import AutoFeatureExtractor

    extractor = AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)

    def extract(sound: np.ndarray) -> Mapping[str, np.ndarray]:
        features = extractor(sound, sampling_rate=audio.rate, return_tensors="np")
        return {key: np.asarray(rows[0]) for key, rows in features.items()}

    if samples := getattr(extractor, "n_samples", None) or getattr(extractor, "nb_max_samples", None):
        return extract, samples / audio.rate
    frames = getattr(extractor, "max_length", None) if hasattr(extractor, "num_mel_bins") else None
    return extract, frames * _FILTER_BANK_HOP_SECONDS if frames else None
