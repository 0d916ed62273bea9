"""Finding the files that label a folder's samples: transcripts, class maps and relevance. Nothing heavy is imported."""

from collections.abc import Sequence
from pathlib import Path

from np_cli.data.delimited import open_text
from np_cli.data.rows import open_rows
from np_cli.data.tables import find_column
from np_cli.errors import InputError

CORPUS_FILE, QUERIES_FILE = "corpus.jsonl", "queries.jsonl"
_MASK_FOLDERS = ("masks", "annotations", "labels")
MASK_COLUMNS = ("annotation", "mask")
_METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
TRANSCRIPT_COLUMNS = ("transcription", "transcript", "text", "sentence")


def retrieval_files(folder: Path) -> list[Path]:
    """In BEIR's layout: the corpus, the queries, and the relevance if there is any. Empty for any other folder."""
    texts = [folder / CORPUS_FILE, folder / QUERIES_FILE]
    if not all(file.is_file() for file in texts):
        return []
    splits = sorted(file for file in folder.glob("qrels/[!.]*") if file.suffix in (".tsv", ".jsonl"))
    usual = [file for name in ("test", "dev") for file in splits if file.stem == name]
    if len(splits) > 1 and not usual:
        raise InputError("np cannot tell which relevance file to read.", "Call it test.tsv.", str(folder / "qrels"))
    return [*texts, *(usual or splits)[:1]]


def masks_folder(folder: Path) -> Path | None:
    """The folder of class maps beside `images`."""
    found = (folder / name for name in _MASK_FOLDERS if (folder / "images").is_dir())
    return next((each for each in found if any(each.rglob("*.png"))), None)


def mask_file(masks: Path, image: Path) -> Path:
    return (masks / image.relative_to(masks.with_name("images"))).with_suffix(".png")


def transcript_files(folder: Path, sounds: Sequence[Path]) -> list[Path]:
    """A .txt of each sound's name, LibriSpeech's .trans.txt, or the metadata file of an audio folder."""
    if not folder.is_dir():
        return []
    folders = dict.fromkeys((folder, *(sound.parent for sound in sounds)))
    listings = [file for each in folders for file in sorted(each.glob("[!.]*.trans.txt"))]
    listings += [each / name for each in folders for name in _METADATA_FILES]
    return [file for file in (*listings, *(sound.with_suffix(".txt") for sound in sounds)) if file.is_file()]


def read_transcripts(folder: Path, sounds: Sequence[Path]) -> dict[Path, str]:
    """The transcript of each sound that has one."""
    by_stem: dict[Path, str] = {}
    for file in transcript_files(folder, sounds):
        if file.name in _METADATA_FILES:
            by_stem |= _listed_transcripts(file)
            continue
        with open_text(file) as lines:
            if file.name.endswith(".trans.txt"):
                entries = (line.strip().partition(" ") for line in lines if line.strip())
                by_stem |= {file.with_name(stem): text for stem, _, text in entries}
            else:
                by_stem[file.with_suffix("")] = lines.read()
    return {sound: by_stem[stem] for sound in sounds if (stem := sound.with_suffix("")) in by_stem}


def _listed_transcripts(file: Path) -> dict[Path, str]:
    """Empty if the file lists something else about the sounds, such as their classes."""
    names, rows = open_rows(file, ("file_name", *TRANSCRIPT_COLUMNS))
    sound, text = (find_column(str(file), names, None, usual) for usual in (["file_name"], TRANSCRIPT_COLUMNS))
    if sound is None or text is None:
        return {}
    listed = ((values.get(sound), values.get(text)) for _, values in rows())
    return {(file.parent / str(name)).with_suffix(""): str(words) for name, words in listed if name and words}
