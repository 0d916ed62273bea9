"""The labels of segmentation: a PNG for each image, whose pixels are the numbers of classes."""

from pathlib import Path

import numpy as np
from PIL import Image

from np_cli.data.card import ModelCard
from np_cli.data.descriptions import DataSource, Resize
from np_cli.data.label_files import mask_file, masks_folder
from np_cli.data.references import ClassMap
from np_cli.data.side_files import PROCESSOR_FILE, read_settings
from np_cli.errors import InputError

_UNSCORED = 255


class ClassMaps:
    def __init__(self, source: DataSource, card: ModelCard, folder: Path) -> None:
        if (masks := masks_folder(source.path)) is None:
            fix = "Put the images in images/, and a PNG of the same name for each in masks/."
            raise InputError("The images have no class maps.", fix, str(source.path))
        processor = read_settings(folder / PROCESSOR_FILE)
        is_whole = (
            card.image.resize in (Resize.STRETCH, Resize.NONE) if card.image else not processor.get("do_center_crop")
        )
        if not is_whole:
            fix = "Give the model a `preprocess` block with `resize: stretch`, or use metrics that need no labels."
            raise InputError("The images are cropped or padded, so their class maps no longer fit them.", fix)
        self._masks, self._classes = masks, np.arange(2**16)
        if processor.get("do_reduce_labels") or processor.get("reduce_labels"):  # as in ADE20K, where 0 is no class
            self._classes -= 1
        self._classes[_UNSCORED] = -1
        for value, number in (source.label_map or {}).items():
            if not value.isdecimal() or int(value) >= len(self._classes):
                raise InputError(
                    f"`label_map` names '{value}', which is no pixel's value.", "Write numbers as its keys."
                )
            self._classes[int(value)] = number

    def read(self, image: Path) -> ClassMap:
        path = mask_file(self._masks, image)
        try:
            with Image.open(path, formats=["PNG"]) as file:
                pixels = np.asarray(file)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(
                f"Cannot read the class map: {error}", "Add it, or remove the image.", str(path)
            ) from error
        if pixels.ndim != 2:
            fix = "Save it with one channel or a palette, so that each pixel is its class's number."
            raise InputError("The class map holds colours.", fix, str(path))
        return ClassMap(self._classes[pixels.astype(np.int64)])
