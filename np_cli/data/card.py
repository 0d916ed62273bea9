"""The card of a model folder: all that reading data for the model needs, without opening the model."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from np_cli.data.descriptions import (
    AudioPreprocess,
    Color,
    Generation,
    ImagePreprocess,
    Interpolation,
    Layout,
    LogMel,
    Resize,
    Task,
)
from np_cli.data.side_files import CARD_FILE, SIDE_FILES, ModelFolder, side_files
from np_cli.errors import InputError

MODEL_FILE = "model.onnx"
TOKENIZER_FILE = "tokenizer.json"
CARD_VERSION = 1
SENTENCE_OUTPUT, TOKENS_OUTPUT = "sentence_embedding", "last_hidden_state"


@dataclass(frozen=True)
class Port:
    """An input or output, as in TensorSpec but with its type by name."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Component:
    """One graph of a model that has several."""

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @property
    def file(self) -> str:
        return f"{self.name}.onnx"


@dataclass(frozen=True)
class Tokenizing:
    """How to use the tokenizer.json beside the card."""

    max_length: int | None = None
    pad_id: int = 0
    pad_left: bool = False
    truncate_left: bool = False
    lower_case: bool = False
    mask_id: int | None = None  # of a model that fills masks
    padding_is_exact: bool = False  # measured: padding a text leaves its results as they were
    token_outputs: tuple[str, ...] = ()  # measured: the outputs that are shaped [batch, tokens, ...]
    # The limit in the tokenizer's files, or 0 for none. It tells a later edit of them from the user's `max_length`.
    stated_length: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class ModelCard:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    task: Task | None = None
    labels: tuple[str, ...] = ()
    image: ImagePreprocess | None = None
    uses_processor: bool = False  # no ImagePreprocess equals the model's processor, so transformers must run it
    text: Tokenizing | None = None
    audio: AudioPreprocess | None = None
    components: tuple[Component, ...] = ()  # in running order; `inputs` and `outputs` are then the pipeline's
    generation: Generation | None = None  # of an encoder-decoder model

    @property
    def scores(self) -> Port | None:
        """The output that holds the class scores: `logits`, or else the first."""
        return next((port for port in self.outputs if port.name == "logits"), next(iter(self.outputs), None))

    @property
    def unscored_outputs(self) -> frozenset[str]:
        """A sentence model's tokens are there for libraries that pool them again, so its sentence's vector counts."""
        return frozenset([TOKENS_OUTPUT] * any(port.name == SENTENCE_OUTPUT for port in self.outputs))

    @property
    def class_count(self) -> int | None:
        """How many classes a label may name, where the model says. A lone score decides between two."""
        shape = self.scores and self.scores.shape
        if shape and len(shape) in (2, 3) and isinstance(shape[-1], int) and shape[-1] > 1:
            return shape[-1]
        return max(len(self.labels), 2) if self.labels else None


def write_card(card: ModelCard, folder: Path) -> None:
    (folder / CARD_FILE).write_text(json.dumps({"version": CARD_VERSION, **asdict(card)}, indent=1) + "\n")


def read_card(folder: Path) -> ModelCard:
    path = folder / CARD_FILE
    try:
        fields = json.loads(path.read_bytes(), object_hook=_with_tuples)
        if fields.pop("version") > CARD_VERSION:
            raise InputError("A newer np wrote this model folder.", "Upgrade np.", str(path))
        return ModelCard(
            inputs=tuple(Port(**port) for port in fields["inputs"]),
            outputs=tuple(Port(**port) for port in fields["outputs"]),
            task=fields["task"] and Task(fields["task"]),
            labels=fields["labels"],
            image=fields["image"] and _image_preprocess(fields["image"]),
            uses_processor=fields["uses_processor"],
            text=fields["text"] and Tokenizing(**fields["text"]),
            audio=fields.get("audio") and _audio_preprocess(**fields["audio"]),
            components=tuple(_component(**each) for each in fields.get("components", ())),
            generation=fields.get("generation") and Generation(**fields["generation"]),
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        fix = "Delete the file, or run the experiment that wrote it again."
        raise InputError(f"Cannot read the model's card: {error}", fix, str(path)) from error


def copy_companions(source: Path, destination: Path, patterns: Iterable[str] = SIDE_FILES) -> None:
    """Copies the side files of the model in `source`: by default all, config.json and the card among them."""
    for name, file in side_files(ModelFolder(source), patterns).items():
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination / name)


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}


def _component(name: str, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> Component:
    return Component(name, tuple(Port(**port) for port in inputs), tuple(Port(**port) for port in outputs))


def _audio_preprocess(rate: int, log_mel: dict[str, int] | None) -> AudioPreprocess:
    return AudioPreprocess(rate, LogMel(**log_mel) if log_mel else None)


def _image_preprocess(fields: dict[str, Any]) -> ImagePreprocess:
    enums = {"resize": Resize, "interpolation": Interpolation, "color": Color, "layout": Layout}
    typed: dict[str, Any] = {key: enums[key](value) if key in enums else value for key, value in fields.items()}
    return ImagePreprocess(**typed)
