"""From an image file to upright 8-bit RGB. A "deep" image is one with more than 8 bits a channel."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from np_cli.data.formats import image_formats
from np_cli.errors import InputError

# The values that may stand for white. No header says which does: 8-bit levels are often saved in a wider type.
_WHITES = {
    "uint16": (255, 2**16 - 1),
    "int16": (255, 2**15 - 1),
    "uint32": (255, 2**16 - 1, 2**32 - 1),
    "int32": (255, 2**16 - 1, 2**31 - 1),
    "float32": (1, 255, 2**16 - 1),
}
# For each of Pillow's raw modes of 16-bit colour: the mode that unpacks the low bytes, and the channels that hold them.
_LOW_BYTE_MODES = {
    f"{bands};16{order}": (f"{bands};16{swapped}", [0, 1, 2])
    for bands in ("RGB", "RGBA", "RGBX")
    for order, swapped in (("B", "L"), ("L", "B"), ("N", "B" if sys.byteorder == "little" else "L"))
} | {"LA;16B": ("RGBA", [1, 1, 1])}
_DARKEST_SET = 1 / 16  # of white; if no pixel is brighter, the images have fewer bits than their type
_OVERSHOOT = 0.1  # of white; resampling leaves floats a little outside their range
_SIGNED, _WHITE_IS_ZERO = 2, 0  # in TIFF's SampleFormat and PhotometricInterpretation
_FIX = "Save the images with 8 bits, scaled as for the model's training, or give the model's inputs as a .npz file."


class WhiteLevels:
    """The value of white in a data set's deep images. They share one scale, so that a dark image stays dark."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = files
        self._whites: dict[str, int] = {}

    def of(self, levels: np.ndarray, path: Path) -> int:
        kind = levels.dtype.name
        if kind not in self._whites:
            self._whites[kind] = self._find_white(kind)
        white, own = self._whites[kind], _white_for(kind, levels.max())
        if own != white and levels.max() > _DARKEST_SET * own:
            problem = f"The image's {kind} values reach {levels.max():g}, and others run up to {white}."
            raise InputError(f"{problem} It is black, or on another scale.", _FIX, str(path))
        return white

    def _find_white(self, kind: str) -> int:
        """The least value for white that covers every image of this type."""
        peak, brightest = 0.0, self._files[0]
        for path in self._files:
            with _opened(path) as file:
                levels = _levels(file, path) if _is_deep(file) and not _stated_white(file) else None
            if levels is not None and levels.dtype.name == kind and levels.max() > peak:
                peak, brightest = float(levels.max()), path
            if peak > _DARKEST_SET * _WHITES[kind][-1]:
                break
        white = _white_for(kind, peak)
        if white != _WHITES[kind][0] and peak <= _DARKEST_SET * white:
            problem = f"The brightest pixel of these {kind} images is {peak:g}, so np cannot tell which value is white."
            raise InputError(problem, _FIX, str(brightest))
        return white


def load_image(path: Path, whites: WhiteLevels | None = None) -> Image.Image:
    """As transformers' own loader gives it, except that a deep image is scaled, and not clipped or turned black."""
    with _opened(path) as file:
        if not _is_deep(file):
            image = ImageOps.exif_transpose(file)
            return (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")
        is_negative = getattr(file, "tag_v2", {}).get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
        white, levels = _stated_white(file), _levels(file, path)
    pixels = _to_bytes(levels, white or (whites or WhiteLevels([path])).of(levels, path), path)
    return Image.fromarray(255 - pixels if is_negative else pixels).convert("RGB")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=image_formats()) as file:
            yield file
    except InputError:
        raise
    except Exception as error:  # Pillow's decoders share no narrower base
        fix = "Convert it to PNG or JPEG, or replace it. If it is no sample, move it out of the folder."
        raise InputError(f"Cannot read the image: {error}", fix, str(path)) from error


def _is_deep(file: Image.Image) -> bool:
    return file.mode in ("I", "F") or file.mode.startswith("I;16") or _raw_mode(file) in _LOW_BYTE_MODES


def _raw_mode(file: Image.Image) -> str:
    """How Pillow will unpack the file's samples. It forgets that once it has loaded them."""
    tiles = getattr(file, "tile", None)
    arguments = tiles[0].args if tiles else None
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _deep_colour(file: Image.Image, path: Path) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour, so the file is decoded again for the low one."""
    mode, channels = _LOW_BYTE_MODES[_raw_mode(file)]
    high = np.asarray(ImageOps.exif_transpose(file))[..., :3]
    with Image.open(path, formats=image_formats()) as again:
        again.tile = [
            tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode) for tile in again.tile
        ]
        low = np.asarray(ImageOps.exif_transpose(again))[..., channels]
    return np.asarray(high.astype(np.uint16) << 8 | low)


def _stated_white(file: Image.Image) -> int | None:
    if file.format == "PPM" and file.mode == "I":
        return 2**16 - 1  # Pillow scales the header's maximum to this
    return 2**12 - 1 if getattr(file, "tag_v2", {}).get(Tag.BitsPerSample) == (12,) else None


def _levels(file: Image.Image, path: Path) -> np.ndarray:
    """Upright, and in the type that the file holds: Pillow widens several to int32."""
    if _raw_mode(file) in _LOW_BYTE_MODES:
        return _deep_colour(file, path)
    tags = dict(getattr(file, "tag_v2", {}))
    levels = np.asarray(ImageOps.exif_transpose(file))
    if not np.isfinite(levels).all():
        raise InputError("The image holds NaN or infinity.", "Correct or remove it.", str(path))
    if file.mode == "I" and tags:
        sign = "" if _SIGNED in tags.get(Tag.SampleFormat, ()) else "u"
        return levels.astype(f"{sign}int{tags[Tag.BitsPerSample][0]}")
    return levels


def _white_for(kind: str, peak: float) -> int:
    slack = 1 + _OVERSHOOT * (kind == "float32")
    return next((white for white in _WHITES[kind] if peak <= white * slack), _WHITES[kind][-1])


def _to_bytes(levels: np.ndarray, white: int, path: Path) -> np.ndarray:
    is_float = levels.dtype.kind == "f"
    slack = _OVERSHOOT * white * is_float
    if levels.min() < -slack or levels.max() > white + slack:
        problem = f"The image's values run from {levels.min():g} to {levels.max():g}, which is no scale of brightness."
        raise InputError(problem, _FIX, str(path))
    scaled = np.rint(levels * (255 / white)) if is_float else levels.astype(np.int64) * 256 // (white + 1)
    return np.asarray(scaled.clip(0, 255), np.uint8)
