"""Settings of data sets, preprocessing and generation. Nothing heavy is imported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

ALL_SAMPLES = -1  # as a number of samples


class Task(StrEnum):
    IMAGE_CLASSIFICATION = "image-classification"
    TEXT_CLASSIFICATION = "text-classification"
    TOKEN_CLASSIFICATION = "token-classification"
    QUESTION_ANSWERING = "question-answering"
    FILL_MASK = "fill-mask"
    EMBEDDINGS = "embeddings"
    OBJECT_DETECTION = "object-detection"
    SEMANTIC_SEGMENTATION = "semantic-segmentation"
    SPEECH_CTC = "speech-ctc"
    TEXT_GENERATION = "text-generation"
    TEXT_TO_TEXT = "text-to-text"
    SPEECH_TO_TEXT = "speech-to-text"
    IMAGE_TO_TEXT = "image-to-text"


ENCODER_DECODER_TASKS = (Task.TEXT_TO_TEXT, Task.SPEECH_TO_TEXT, Task.IMAGE_TO_TEXT)
SPEECH_TASKS = (Task.SPEECH_CTC, Task.SPEECH_TO_TEXT)
GENERATING_TASKS = (Task.TEXT_GENERATION, *ENCODER_DECODER_TASKS)


class Resize(StrEnum):
    STRETCH = "stretch"  # to `size`, whatever the proportions
    CENTER_CROP = "center_crop"  # to `resize_to`, then the middle `size`
    LETTERBOX = "letterbox"  # to fit inside `size`, centred on `pad_value`
    NONE = "none"


class Interpolation(StrEnum):
    NEAREST = "nearest"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    LANCZOS = "lanczos"


class Color(StrEnum):
    RGB = "RGB"
    BGR = "BGR"
    GRAY = "GRAY"


class Layout(StrEnum):
    NCHW = "NCHW"
    NHWC = "NHWC"


@dataclass(frozen=True)
class ImagePreprocess:
    """An image is resized, and each pixel (0 to 255) becomes `(pixel * scale - mean) / std`."""

    size: int | tuple[int, int] | None = None  # (height, width); by default the model's own
    resize: Resize = Resize.STRETCH
    resize_to: int | tuple[int, int] | None = None  # before a centre crop: the shorter side, or (height, width)
    interpolation: Interpolation = Interpolation.BILINEAR
    pad_value: int = 0
    scale: float = 1.0
    mean: float | tuple[float, ...] = 0.0  # one, or one a channel in the order of `color`
    std: float | tuple[float, ...] = 1.0
    color: Color = Color.RGB
    layout: Layout = Layout.NCHW
    rounds_crop: bool = False  # an odd margin is halved to even, as torchvision does, and not down


@dataclass(frozen=True)
class TextPreprocess:
    tokenizer: str | None = None  # a hub id, a folder or a tokenizer.json; by default the model's own
    max_length: int | None = None  # by default the most that the model takes


Preprocess = ImagePreprocess | TextPreprocess


@dataclass(frozen=True)
class Columns:
    """None finds the column by its usual names, and NO_COLUMN says that there is none."""

    text: str | None = None
    text_pair: str | None = None
    label: str | None = None


NO_COLUMN = ""


@dataclass(frozen=True)
class DataSource:
    path: Path
    columns: Columns = Columns()
    label_map: Mapping[str, int] | None = None


@dataclass(frozen=True)
class LogMel:
    """Whisper's spectrogram. Lengths are in samples."""

    bins: int
    window: int
    hop: int
    samples: int


@dataclass(frozen=True)
class AudioPreprocess:
    """How a sound becomes a model's input, as its card records it."""

    rate: int
    log_mel: LogMel | None = None  # None where it would not equal the model's extractor, so transformers must run that


@dataclass(frozen=True)
class Generation:
    """How an encoder-decoder model chooses its tokens. Lengths include the prompt, as in transformers."""

    prompt: Sequence[int | None]  # None is a place where the model picks one of `languages`
    end_tokens: Sequence[int]
    max_length: int
    min_length: int = 0
    languages: Sequence[int] = ()
    suppressed: Sequence[int] = ()
    suppressed_first: Sequence[int] = ()  # straight after the prompt
    forced_last: int | None = None  # at `max_length`
    bad_phrases: Sequence[Sequence[int]] = ()
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
