"""From a sound file to a waveform at the model's rate, and from that to Whisper's spectrogram."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from np_cli.data.descriptions import LogMel
from np_cli.errors import InputError

if TYPE_CHECKING:
    from soundfile import SoundFile

LONGEST_SECONDS = 600  # for a model that reads all of a sound
_HIGHEST_RATE = 768_000
_UNKNOWN_LENGTH = 2**63 - 1
_EXTRA_SECONDS = 0.05  # a codec may decode a little more than its header says
_LEEWAY = 1 / 30  # of a window: how far a cut may move either way to find a pause
_SEGMENTS = 20  # in that span: a tenth of a second each, for Whisper
_TOP_HERTZ = 8000
_DYNAMIC_RANGE = 8  # powers of ten


def load_sound(path: Path, rate: int) -> np.ndarray:
    """All of it, as mono float32 at `rate`."""
    with _opened(path) as file:
        own_rate, seconds = file.samplerate, file.frames / file.samplerate
        if seconds > LONGEST_SECONDS:
            problem = f"The sound lasts {seconds:.0f} s, and np reads up to {LONGEST_SECONDS}."
            raise InputError(problem, "Cut it into shorter files.", str(path))
        sound = _read(file, file.frames + math.ceil(_EXTRA_SECONDS * own_rate))
    return resample(_checked(sound, path), own_rate, rate)


def count_windows(path: Path, seconds: float) -> int:
    """How many windows of at most that length hold all of a sound."""
    with _opened(path) as file:
        lasts = file.frames / file.samplerate
    return 1 if lasts <= seconds else math.ceil(lasts / (seconds * (1 - 2 * _LEEWAY)))


def load_windows(path: Path, rate: int, seconds: float, wanted: Collection[int]) -> Iterator[np.ndarray]:
    """The windows of those numbers, as mono float32 at `rate`. They are about equally long, and each ends at the
    quietest moment near its share of the sound, so that few words are cut in two."""
    count = count_windows(path, seconds)
    with _opened(path) as file:
        leeway, held, done = int(_LEEWAY * seconds * file.samplerate), np.zeros(0, np.float32), 0
        for number in range(max(wanted) + 1):  # in order, since some codecs cannot seek
            end = file.frames * (number + 1) // count + leeway
            held, done = np.concatenate([held, _read(file, end - done)]), end
            cut = len(held) if number == count - 1 else _quietest(held, 2 * leeway)
            window, held = held[:cut], held[cut:]
            if number in wanted:
                yield resample(_checked(window, path), file.samplerate, rate)


def resample(sound: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """Band-limited: what the new rate cannot hold is removed, and does not alias into the speech."""
    import soxr

    return sound if rate == new_rate else soxr.resample(sound, rate, new_rate)


def log_mel(sound: np.ndarray, rate: int, recipe: LogMel) -> np.ndarray:
    """[bins, frames] of a sound that is cut or padded with silence to the recipe's length."""
    sound = np.pad(sound[: recipe.samples], (0, max(0, recipe.samples - len(sound))))
    centred = np.pad(sound, recipe.window // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(centred, recipe.window)[:: recipe.hop][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(recipe.window + 1)[:-1])) ** 2
    level = np.log10(np.maximum(_mel_filters(rate, recipe) @ power.T, 1e-10))
    return ((np.maximum(level, level.max() - _DYNAMIC_RANGE) + 4) / 4).astype(np.float32)


def _read(file: "SoundFile", frames: int) -> np.ndarray:
    return file.read(frames, dtype="float32", always_2d=True).mean(axis=1)


def _checked(sound: np.ndarray, path: Path) -> np.ndarray:
    if not sound.size or not np.isfinite(sound).all():
        problem = "The sound holds NaN or infinity." if sound.size else "The sound is empty, or ends before it says."
        raise InputError(problem, "Remove or replace the file.", str(path))
    return sound


def _quietest(sound: np.ndarray, last: int) -> int:
    """The middle of the quietest segment among a sound's last samples."""
    start = max(len(sound) - last, 0)
    segments = np.array_split(sound[start:], _SEGMENTS)
    quietest = int(np.argmin([np.square(each).sum() for each in segments]))
    return start + (len(sound) - start) * (2 * quietest + 1) // (2 * _SEGMENTS)


@contextmanager
def _opened(path: Path) -> Iterator["SoundFile"]:
    import soundfile

    try:
        # Python opens it, since libsndfile takes only UTF-8 names and calls every failure a system error.
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            if file.samplerate > _HIGHEST_RATE:
                raise InputError(f"The sound claims a rate of {file.samplerate} Hz.", "Save it again.", str(path))
            if file.frames == _UNKNOWN_LENGTH:
                problem = "The sound does not say how long it is, as when an encoder wrote it to a pipe."
                raise InputError(problem, "Encode it again, straight to a file.", str(path))
            yield file
    except (OSError, soundfile.LibsndfileError) as error:
        cause = error.strerror if isinstance(error, OSError) else error.error_string.removeprefix("Error : ")
        problem = f"Cannot read the sound: {str(cause).rstrip('.')}."
        raise InputError(problem, "Remove the file, or save it as WAV or FLAC.", str(path)) from error


@cache
def _mel_filters(rate: int, recipe: LogMel) -> np.ndarray:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, at 15 mels, and logarithmic above."""
    growth = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(_TOP_HERTZ / 1000) / growth, recipe.bins + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(growth * (mels - 15)))[:, None]
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    hertz = np.fft.rfftfreq(recipe.window, 1 / rate)
    return np.maximum(0, np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))) * 2 / (high - low)
