"""Which files are images, by Pillow's own registry of formats."""

from functools import cache
from pathlib import Path

_USUAL_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
_ANNOTATION_SUFFIXES = {".json", ".xml", ".md", ".yaml"}
# EPS runs Ghostscript, and IPTC may wrap it. Pillow only recognizes the others, and does not decode them.
_UNREAD_FORMATS = {"EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
_UNREAD_SUFFIXES = {".avif", ".heic", ".heif", ".jxl", ".exr", ".hdr", ".dcm", ".eps", ".svg", ".wmf", ".emf"}
_UNREAD_SUFFIXES |= {".dng", ".cr2", ".cr3", ".nef", ".arw"}


@cache
def readable_formats() -> tuple[str, ...]:
    from PIL import Image  # a folder of usual images is listed without it

    Image.init()
    return tuple(name for name in Image.ID if name not in _UNREAD_FORMATS)


def is_image(path: Path) -> bool:
    """Whether a file is an image, by its suffix or, if that says nothing, by its content."""
    suffix = path.suffix.lower()
    if suffix in _USUAL_SUFFIXES or suffix in _ANNOTATION_SUFFIXES:
        return suffix in _USUAL_SUFFIXES
    from PIL import Image

    if Image.registered_extensions().get(suffix) in readable_formats():
        return True
    if not path.is_file():
        return False
    with_signature = [name for name in readable_formats() if Image.OPEN[name][1]]
    try:
        with Image.open(path, formats=with_signature):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError, NotImplementedError):
        return False


def is_unreadable_image(path: Path) -> bool:
    """A picture that may have no decoder. Among images it gets an error, and is not silently left out."""
    return path.suffix.lower() in _UNREAD_SUFFIXES
