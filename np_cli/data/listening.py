"""How a sound becomes a model's input, as its card records it. Nothing heavy is imported."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LogMel:
    """Whisper's spectrogram. Lengths are in samples."""

    bins: int
    window: int
    hop: int
    samples: int


@dataclass(frozen=True)
class Listening:
    rate: int
    log_mel: LogMel | None = None  # None where it would not equal the model's extractor, so transformers must run that
