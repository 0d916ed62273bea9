"""Which format a data set has, and which files it is made of. Nothing heavy is imported."""

import os
import zipfile
from enum import StrEnum
from functools import cache
from pathlib import Path
from unicodedata import normalize

from np_cli.data.conversations import companion_files
from np_cli.data.descriptions import SPEECH_TASKS, DataSource, Task
from np_cli.data.label_files import mask_file, masks_folder, read_transcripts, retrieval_files, transcript_files
from np_cli.data.tables import TABLE_SUFFIXES, open_table
from np_cli.errors import InputError, NpError

LABEL_ARRAY = "label"
CLASSES_FILE = "classes.txt"
# The formats of the second line may lack a decoder. They get an error, and are not silently left out.
_AUDIO_SUFFIXES = {".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".sph"}
_AUDIO_SUFFIXES |= {".m4a", ".aac", ".wma", ".amr"}
_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
_ANNOTATION_SUFFIXES = {".xml", ".md", ".yaml"}
# EPS runs Ghostscript, and IPTC may wrap it. Pillow only recognizes the others, and does not decode them.
_UNREAD_FORMATS = {"EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
# Pictures that may have no decoder. Among images they get an error, and are not silently left out.
_UNREAD_SUFFIXES = {".avif", ".heic", ".heif", ".jxl", ".exr", ".hdr", ".dcm", ".eps", ".svg", ".wmf", ".emf"}
_UNREAD_SUFFIXES |= {".dng", ".cr2", ".cr3", ".nef", ".arw"}
_ARRAY_SUFFIXES = {".npy", ".npz"}
_OTHER_SUFFIXES = _AUDIO_SUFFIXES | _ARRAY_SUFFIXES | TABLE_SUFFIXES
_FORMATS = "Give a folder of images or audio, a .csv, .tsv, .jsonl, .parquet or .txt file, or .npy or .npz arrays."


class DataFormat(StrEnum):
    IMAGES = "images"
    AUDIO = "audio"
    TABLE = "table"
    ARRAYS = "arrays"
    RETRIEVAL = "queries and documents"


def data_format(path: Path) -> DataFormat:
    return list_files(path)[0]


def list_files(path: Path) -> tuple[DataFormat, list[Path]]:
    """The format, and the files that hold samples, in an order that is the same on every machine."""
    if not path.exists():
        fix = "Check the path. A hub data set needs a `split`, or a flag such as `--calibration-split train[:512]`."
        raise InputError("There is no such data set.", fix, str(path))
    if path.is_dir() and (files := retrieval_files(path)):
        return DataFormat.RETRIEVAL, files
    files = visible_files(path / "images" if masks_folder(path) else path) if path.is_dir() else [path]
    audio = [file for file in files if file.suffix.lower() in _AUDIO_SUFFIXES]
    arrays = [file for file in files if file.suffix.lower() in _ARRAY_SUFFIXES]
    tables = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES and file.name != CLASSES_FILE]
    others = [file for file in files if file.suffix.lower() not in _OTHER_SUFFIXES]
    images = [file for file in others if (file.suffix.lower() in _UNREAD_SUFFIXES and not arrays) or _is_image(file)]
    if audio and len(audio) >= max(len(images), len(arrays)):
        return DataFormat.AUDIO, audio  # whatever lies beside it: transcripts, cover pictures
    if images and arrays:
        problem = f"The folder holds both images ({images[0].name}) and arrays ({arrays[0].name})."
        raise InputError(problem, "Keep each kind in a folder of its own.", str(path))
    if images or arrays:
        return (DataFormat.IMAGES, images) if images else (DataFormat.ARRAYS, arrays)
    if not path.is_dir():
        if tables:
            return DataFormat.TABLE, tables
        raise InputError("np does not know this kind of data file.", _FORMATS, str(path))
    fix = _FORMATS
    if tables:
        listed = ", ".join(str(file.relative_to(path)) for file in tables[:5]) + ", ..." * (len(tables) > 5)
        fix = f"Name the one file that holds the samples, or set `split` if it has the hub's layout. It has {listed}."
    raise InputError("The folder holds no images, sounds or arrays.", fix, str(path))


def data_files(source: DataSource) -> dict[str, Path]:
    """Every file that shapes the samples, by a name that holds no absolute path."""
    kind, files = list_files(source.path)
    if not source.path.is_dir():
        images = companion_files(source.path, ()) if kind is DataFormat.TABLE else []
        return {source.path.name: source.path} | {f"image {number}": file for number, file in enumerate(images)}
    if kind is DataFormat.AUDIO:
        files = [*files, *transcript_files(source.path, files)]
    elif masks := masks_folder(source.path):
        files = [*files, *(mask for file in files if (mask := mask_file(masks, file)).is_file())]
    elif kind is DataFormat.IMAGES:
        files = [*files, *companion_files(source.path, files)]
    named = {file.relative_to(source.path).as_posix(): file for file in files}
    classes = find_classes_file(source.path) if kind is DataFormat.IMAGES else None
    return named | ({CLASSES_FILE: classes} if classes else {})


def find_classes_file(folder: Path) -> Path | None:
    folder = folder.resolve()
    return next((file for each in (folder, *folder.parents) if (file := each / CLASSES_FILE).is_file()), None)


def has_labels(source: DataSource, task: Task | None = None) -> bool:
    """A cheap guess, for choosing default metrics. It does not check that the model knows the labels."""
    try:
        kind, files = list_files(source.path)
        if kind is DataFormat.RETRIEVAL:
            return len(files) > 2 and task is Task.EMBEDDINGS
        if task is Task.EMBEDDINGS:
            return False
        if task is Task.SEMANTIC_SEGMENTATION:
            return masks_folder(source.path) is not None
        if kind is DataFormat.IMAGES:
            return source.path.is_dir() and 2 * sum(file.parent != source.path for file in files) > len(files)
        if kind is DataFormat.AUDIO:
            return task in SPEECH_TASKS and bool(read_transcripts(source.path, files))
        if kind is DataFormat.TABLE:
            return task is Task.FILL_MASK or open_table(source.path, source.columns, task=task).label is not None
        if task in (*SPEECH_TASKS, Task.QUESTION_ANSWERING):
            return False
        if files[0].suffix.lower() == ".npz":
            with zipfile.ZipFile(files[0]) as archive:
                return f"{LABEL_ARRAY}.npy" in archive.namelist()
        return any(file.stem == LABEL_ARRAY for file in files)
    except (NpError, OSError, zipfile.BadZipFile):
        return False


@cache
def image_formats() -> tuple[str, ...]:
    from PIL import Image  # a folder of usual images is listed without it

    Image.init()
    return tuple(name for name in Image.ID if name not in _UNREAD_FORMATS)


def _is_image(path: Path) -> bool:
    """Whether a file is an image, by its suffix or, if that says nothing, by its content."""
    suffix = path.suffix.lower()
    if suffix in _IMAGE_SUFFIXES or suffix in _ANNOTATION_SUFFIXES:
        return suffix in _IMAGE_SUFFIXES
    from PIL import Image

    if Image.registered_extensions().get(suffix) in image_formats():
        return True
    if not path.is_file():
        return False
    with_signature = [name for name in image_formats() if Image.OPEN[name][1]]
    try:
        with Image.open(path, formats=with_signature):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError, NotImplementedError):
        return False


def visible_files(folder: Path) -> list[Path]:
    """Follows links to folders, but not one that leads back up."""
    files: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        above = {each.resolve() for each in (here, *here.parents)} if folders else set()
        folders[:] = [name for name in folders if _is_visible(name) and (here / name).resolve() not in above]
        files.extend(here / name for name in names if _is_visible(name))
    return sorted(files, key=lambda file: ([normalize("NFC", part) for part in file.parts], file.parts))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")
