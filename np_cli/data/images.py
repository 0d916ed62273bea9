"""A folder of images, labelled by its sub-folders' names."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from np_cli.data.card import ModelCard, Port
from np_cli.data.class_maps import ClassMaps
from np_cli.data.class_names import Names, model_classes, read_classes
from np_cli.data.descriptions import Color, DataSource, ImagePreprocess, Layout, Resize, Task
from np_cli.data.formats import find_classes_file
from np_cli.data.image_files import WhiteLevels, load_image
from np_cli.data.labels import Labeller, NoLabelsError, spelt
from np_cli.data.pixels import preprocess_image
from np_cli.data.reader import Sample, describe, fits, fixed_size
from np_cli.errors import InputError


class ImageReader:
    def __init__(self, source: DataSource, files: list[Path], card: ModelCard, folder: Path, labelled: bool) -> None:
        self._root, self._files, self._whites = source.path, files, WhiteLevels(files)
        self._port = image_input(card.inputs)
        self._to_pixels = _transform(card, self._port, folder)
        by_pixel = labelled and card.task is Task.SEMANTIC_SEGMENTATION
        self._class_maps = ClassMaps(source, card, folder) if by_pixel else None
        self._labeller = _folder_labeller(source, files, card, folder) if labelled and not by_pixel else None
        self.warnings = self._labeller.warnings if self._labeller else []

    def __len__(self) -> int:
        return len(self._files)

    def read(self, indices: Sequence[int]) -> Iterator[Sample]:
        for index in indices:
            where = str(self._files[index])
            pixels = self._to_pixels(load_image(self._files[index], self._whites))
            if self._port.shape is not None and not fits(pixels.shape, self._port.shape[1:]):
                problem = f"The image becomes {list(pixels.shape)}, and the model takes {describe(self._port)}."
                raise InputError(problem, "Correct `size` or `resize` under the model's `preprocess`.", where)
            if np.dtype(self._port.dtype).kind in "iu":
                limits, pixels = np.iinfo(self._port.dtype), pixels.round()
                if pixels.min() < limits.min or pixels.max() > limits.max:
                    problem = f"The preprocessed pixels do not fit the model's input {describe(self._port)}."
                    raise InputError(problem, "Correct `scale`, `mean` and `std` under `preprocess`.", where)
            sample = Sample(where, {self._port.name: pixels.astype(self._port.dtype, copy=False)})
            if self._labeller:
                name = self._files[index].relative_to(self._root).parts[0]
                label, mapping = self._labeller.read(np.array(name), where)
                sample = replace(sample, label=label, label_mapping=mapping)
            yield replace(sample, reference=self._class_maps.read(self._files[index])) if self._class_maps else sample


def image_input(inputs: Sequence[Port]) -> Port:
    if len(inputs) != 1 or (inputs[0].shape is not None and len(inputs[0].shape) != 4):
        problem = f"Images need a model with one input of four axes, and this takes {', '.join(map(describe, inputs))}."
        raise InputError(problem, "Give text to a text model, and a .npz file keyed by input name to any other.")
    return inputs[0]


def complete(recipe: ImagePreprocess, port: Port) -> ImagePreprocess:
    """The recipe with its size filled in from the model, once it is clear that the two fit."""
    channels = 1 if recipe.color is Color.GRAY else 3
    channel_axis, height_axis = (1, 2) if recipe.layout is Layout.NCHW else (3, 1)
    height, width = fixed_size(port, height_axis), fixed_size(port, height_axis + 1)
    size = (recipe.size, recipe.size) if isinstance(recipe.size, int) else recipe.size
    size = size or ((height, width) if height and width else None)

    def refuse(problem: str, fix: str) -> InputError:
        return InputError(f"{problem}; the model takes {describe(port)}.", f"Under the model's `preprocess`, {fix}.")

    if fixed_size(port, channel_axis) not in (None, channels):
        raise refuse(f"The images are {recipe.color} in {recipe.layout}", "correct `layout` or `color`")
    if recipe.resize is Resize.NONE and recipe.size:
        raise refuse("`size` has no effect with `resize: none`", "remove one of them")
    if recipe.resize is not Resize.NONE and not size:
        raise refuse("The images have no size", "give a `size`, or `resize: none`")
    if size and (min(size) < 1 or not fits(size, (height, width))):
        raise refuse(f"The images are resized to {size[0]}x{size[1]}", "correct `size`")
    if recipe.resize_to and (recipe.resize is not Resize.CENTER_CROP or np.any(np.less(recipe.resize_to, size or 0))):
        raise refuse("`resize_to` is the size before a centre crop", "set `resize: center_crop` and a `size` within it")
    if {np.size(recipe.mean), np.size(recipe.std)} - {1, channels} or not np.all(recipe.std):
        raise refuse("`mean` or `std` does not fit", f"give each one value or {channels}, and no `std` of 0")
    return replace(recipe, size=None if recipe.resize is Resize.NONE else size)


def _transform(card: ModelCard, port: Port, folder: Path) -> Callable[[Image.Image], np.ndarray]:
    if card.image:
        return partial(preprocess_image, recipe=card.image)
    if card.uses_processor:
        from transformers import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, backend="pil")
        return lambda image: processor(image, return_tensors="np")["pixel_values"][0]
    last = fixed_size(port, 3) in (1, 3) and fixed_size(port, 1) not in (1, 3)
    size = [fixed_size(port, axis) or 224 for axis in ((1, 2) if last else (2, 3))]
    color = Color.GRAY if fixed_size(port, 3 if last else 1) == 1 else Color.RGB
    raise InputError(
        f"The model does not say how an image becomes its input {describe(port)}, and np never guesses.",
        "Give `model` as a mapping with its `path` and this block, with the values that it was trained with:\n"
        "    preprocess:\n"
        f"      size: {json.dumps(size)}\n"
        "      resize: stretch   # stretch, center_crop, letterbox\n"
        "      scale: 0.00392157   # each pixel, 0 to 255, becomes (pixel * scale - mean) / std\n"
        "      mean: 0   # or one a channel, such as ImageNet's [0.485, 0.456, 0.406]\n"
        "      std: 1   # [0.229, 0.224, 0.225]\n"
        f"      color: {color}   # RGB, BGR, GRAY\n"
        f"      layout: {Layout.NHWC if last else Layout.NCHW}",
    )


def _folder_labeller(source: DataSource, files: list[Path], card: ModelCard, folder: Path) -> Labeller:
    if loose := next((file for file in files if source.path in (file, file.parent)), None):
        fix = "Put each image in a sub-folder named after its class, or use metrics that need no labels, such as SNR."
        raise InputError("The image has no label.", fix, str(loose))
    names = [file.relative_to(source.path).parts[0] for file in files]
    folders, model = list(dict.fromkeys(names)), model_classes(card, folder)
    mapped = Names.of((spelt(name), number) for name, number in (source.label_map or {}).items())
    are_named = all(model.names.find(name) is not None or mapped.find(name) is not None for name in folders)
    listing = None if are_named else find_classes_file(source.path)
    labeller = Labeller(model, source.label_map, names, read_classes(listing, model.count) if listing else None)
    is_unknown = not any(map(labeller.knows, folders))
    is_classifier = bool(card.task or card.labels or listing)
    deeper = next((file for file in files if labeller.knows(file.parent.name)), None) if is_unknown else None
    if deeper and is_classifier:
        problem = f"The sub-folders ({', '.join(folders[:5])}) are not classes, but the folders inside them are."
        fix = f"Set `path` to the folder of classes that you mean, such as {deeper.parents[1]}."
        raise InputError(problem, fix, str(source.path))
    try:
        for name in folders:
            labeller.number(name, str(source.path / name))
    except InputError as error:
        # A lone `images` folder is no class, and a model that says nothing of classes may be no classifier.
        if is_unknown and not source.label_map and (len(folders) == 1 or not is_classifier):
            raise NoLabelsError(error.problem, error.fix, error.where) from error
        raise
    return labeller
