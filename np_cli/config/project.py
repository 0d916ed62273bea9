"""project.yaml, and the registration files that hold one of its mappings."""

import re
from dataclasses import fields
from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from np_cli.config.declaration import FORMAT_VERSION, KeepEmpty, OneOf, Refusal, Section, Version
from np_cli.config.values import ByChannel, Device, Number, Shape, Size
from np_cli.data.descriptions import (
    NO_COLUMN,
    Color,
    Columns,
    ImagePreprocess,
    Interpolation,
    Layout,
    Preprocess,
    Resize,
    Task,
    TextPreprocess,
)
from np_cli.targets import table

TARGETS = OneOf(table.TARGETS, "target")
TASKS = OneOf(Task, "task")
_IMAGE = ImagePreprocess()


class PreprocessEntry(Section):
    size: Size | None = Field(
        default=None, description="Images: pixels, or [height, width]. By default the model's own."
    )
    resize: Annotated[Resize, OneOf(Resize, "way to resize")] = Field(
        default=_IMAGE.resize, description="Images: how they are brought to `size`."
    )
    resize_to: Size | None = Field(default=None, description="Images: the shorter side before a centre crop.")
    interpolation: Annotated[Interpolation, OneOf(Interpolation, "interpolation")] = Field(
        default=_IMAGE.interpolation, description="Images: the filter that resizes them."
    )
    pad_value: int = Field(default=_IMAGE.pad_value, ge=0, le=255, description="Images: the border of a letterbox.")
    scale: Number = Field(default=_IMAGE.scale, description="Images: a pixel becomes `(pixel * scale - mean) / std`.")
    mean: ByChannel = Field(default=_IMAGE.mean, description="Images: one number, or one a channel.")
    std: ByChannel = Field(default=_IMAGE.std, description="Images: one number, or one a channel.")
    color: Annotated[Color, OneOf(Color, "colour order")] = Field(
        default=_IMAGE.color, description="Images: the channels."
    )
    layout: Annotated[Layout, OneOf(Layout, "layout")] = Field(
        default=_IMAGE.layout, description="Images: the order of axes."
    )
    tokenizer: str | None = Field(default=None, description="Text: a hub id, a folder or a tokenizer.json.")
    max_length: PositiveInt | None = Field(default=None, description="Text: the most tokens that a sample keeps.")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for_text = self.model_fields_set & {field.name for field in fields(TextPreprocess)}
        if for_text and (for_images := self.model_fields_set - for_text):
            problem = f"`{min(for_text)}` is for text and `{min(for_images)}` is for images."
            raise Refusal(problem, "Keep the keys that suit the model.")
        if 0 in (self.std if isinstance(self.std, tuple) else (self.std,)):
            raise Refusal("A `std` of 0 would divide by zero.", "Write 1 to leave pixels as they are.")
        if "resize_to" in self.model_fields_set and self.resize is not Resize.CENTER_CROP:
            raise Refusal("`resize_to` acts only before a centre crop.", "Add `resize: center_crop`, or remove it.")
        return self

    def described(self) -> Preprocess | None:
        given = {name: getattr(self, name) for name in self.model_fields_set}
        if not given:
            return None
        return TextPreprocess(**given) if self.tokenizer or self.max_length else ImagePreprocess(**given)


class ModelEntry(Section):
    shorthand: ClassVar[str | None] = "path"

    path: str = Field(default="", description="A hub id, a Hugging Face folder, a model file or a registered name.")
    components: dict[str, str] = Field(
        default={}, description="In place of `path`: the ONNX files of a model of several graphs, by name."
    )
    task: Annotated[Task, TASKS] | None = Field(
        default=None, description="What the model does, if it does not say itself."
    )
    revision: str | None = Field(default=None, description="A hub model's branch, tag or commit.")
    shapes: dict[str, Shape] = Field(
        default={}, description="Sizes to pin, by input name. Other dynamic axes stay dynamic."
    )
    preprocess: PreprocessEntry = Field(
        default_factory=PreprocessEntry, description="How files become inputs, if the model does not say itself."
    )

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if not self.path and not self.components:
            raise Refusal("`path` is missing.", "Add `path:` with a hub id, a folder or a file.")
        for name, file in self.components.items():
            if not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
                raise Refusal(f"A component cannot be called `{name}`.", "Use letters, digits, `_` and `-`.")
            if not file.lower().endswith((".onnx", ".onnxtxt")):
                raise Refusal(f"The component `{name}` is not an ONNX file.", "Name a .onnx or .onnxtxt file.")
        return self


class ColumnsEntry(Section):
    text: str | None = Field(default=None, description="The column of text. By default it is found by its usual names.")
    text_pair: Annotated[str | None, KeepEmpty()] = Field(default=None, description="A second text; `null` for none.")
    label: Annotated[str | None, KeepEmpty()] = Field(
        default=None, description="The column of labels; `null` for none."
    )

    def described(self) -> Columns:
        return Columns(**{name: getattr(self, name) or NO_COLUMN for name in self.model_fields_set})


class DatasetEntry(Section):
    shorthand: ClassVar[str | None] = "path"
    hints = dict.fromkeys(("preprocess", "shapes"), "It belongs to the model: move it under `model`.")

    path: str = Field(min_length=1, description="A file, a folder, a registered name, or a hub id with a `split`.")
    split: str | None = Field(
        default=None, description="Of a hub data set, or a folder in that layout: a split, such as `train[:512]`."
    )
    subset: str | None = Field(default=None, description="Of such a data set: its configuration, if it has several.")
    revision: str | None = Field(default=None, description="A hub data set's branch, tag or commit.")
    columns: ColumnsEntry = Field(default_factory=ColumnsEntry, description="Which columns of a table to read.")
    label_map: dict[str, NonNegativeInt] | None = Field(
        default=None, description="Each label's class index. By default the model's own label names."
    )


class ModelRegistration(ModelEntry):
    shorthand = None

    version: Version = Field(default=FORMAT_VERSION, description="The format of this file.")
    name: str | None = Field(default=None, description="The name to register it under. By default the file's.")


class DatasetRegistration(DatasetEntry):
    shorthand = None

    version: Version = Field(default=FORMAT_VERSION, description="The format of this file.")
    name: str | None = Field(default=None, description="The name to register it under. By default the file's.")


class ProjectOptions(Section):
    """The plain values of project.yaml, which are checked apart from its model and data."""

    hints = dict.fromkeys(("shapes", "preprocess", "task", "revision"), "Move it under `model`, beside `path`.")

    version: Version = Field(default=FORMAT_VERSION, description="The format of this file.")
    gpu_device: Device = Field(
        default="auto",
        description="Where models run. `auto` is `cuda:0` where the runtime can use one. A list shares a checkpoint.",
        examples=["auto", "cpu", "cuda:0"],
    )
    target: Annotated[str, TARGETS] = Field(
        default=table.DEFAULT_TARGET, description="The runtime that the result is made for."
    )


class ProjectFile(ProjectOptions):
    model: ModelEntry = Field(description="The model: its `path` alone, or a mapping.")
    calibration: DatasetEntry | None = Field(default=None, description="The samples that steps calibrate on.")
    evaluation: DatasetEntry | None = Field(default=None, description="The samples that results are measured on.")
