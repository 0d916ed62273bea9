"""A split of a hub data set, or of a folder in that layout, as one of np's own formats.

The datasets library streams the rows that are asked for, once, into the hub's cache. Until then nothing heavy is
imported.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from np_cli.data.descriptions import Columns, DataSource
from np_cli.data.formats import CLASSES_FILE, visible_files
from np_cli.data.label_files import MASK_COLUMNS, TRANSCRIPT_COLUMNS
from np_cli.data.tables import LABEL_NAMES, find_column
from np_cli.errors import InputError, did_you_mean, first_line

VERSION = 1  # of what is written, so that a later np fetches again what it would write differently
MOST_ROWS = 100_000  # without a slice
_SLICED = re.compile(r"\s*([\w.-]+)\s*(?:\[\s*(-?\d+%?)?\s*:\s*(-?\d+%?)?\s*\])?\s*")


@dataclass(frozen=True)
class HubSplit:
    path: str  # a hub id, or an absolute folder
    split: str | None  # a name, perhaps with a slice: `train[:512]`
    subset: str | None = None
    revision: str | None = None


def fetched(split: HubSplit, source: DataSource) -> DataSource:
    """`source` with the path of the copy, which is made unless it exists."""
    from huggingface_hub import constants

    is_folder = Path(split.path).is_dir()
    if is_folder and split.revision:
        raise InputError("`revision` applies only to a data set on the hub.", "Remove it.")
    stats = ((file, file.stat()) for file in (visible_files(Path(split.path)) if is_folder else ()))
    state = [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats]
    key = hashlib.sha256(repr((VERSION, split, source.columns.label, state)).encode()).hexdigest()[:16]
    home = Path(constants.HF_ASSETS_CACHE).expanduser() / "np" / key
    if not home.exists():
        home.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=home.parent) as scratch:
            (partial := Path(scratch, key)).mkdir()
            _fetch(split, source.columns, partial / quote(f"{Path(split.path).name} {split.split}", safe=" []"))
            with suppress(OSError):  # another process was first
                partial.rename(home)
    path = next(home.iterdir())
    return replace(source, path=path, columns=replace(source.columns, label=None) if path.is_dir() else source.columns)


def _fetch(split: HubSplit, columns: Columns, destination: Path) -> None:
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    import datasets
    import pyarrow.parquet

    datasets.disable_progress_bars()
    try:
        rows = _open(split)._resolve_features()
        tables = rows.with_format("arrow").iter(batch_size=64)
        if any(isinstance(feature, datasets.Image | datasets.Audio) for feature in rows.features.values()):
            _write_files((row for table in tables for row in table.to_pylist()), rows.features, columns, destination)
            return
        schema = rows.features.arrow_schema  # which keeps the names of a ClassLabel column
        with pyarrow.parquet.ParquetWriter(f"{destination}.parquet", schema) as file:
            for table in tables:
                file.write_table(table.cast(schema))
    except InputError:
        raise
    except Exception as error:  # the library, its file systems and its HTTP client share no narrower base
        fix = "Check its files." if Path(split.path).is_dir() else "Check the id, `revision` and the network."
        fix += " Or give a file or folder of your own in its place, without `split`."
        raise InputError(f"Cannot read the data set '{split.path}': {first_line(error)}", fix) from error


def _open(split: HubSplit) -> Any:
    """The rows, as an IterableDataset."""
    import datasets

    subsets = datasets.get_dataset_config_names(split.path, revision=split.revision)
    default = datasets.get_dataset_default_config_name(split.path, revision=split.revision)
    if (split.subset or default) not in subsets:
        problem = f"'{split.path}' has the subsets {', '.join(subsets[:20])}."
        raise InputError(problem, f"Name one, as in `subset: {subsets[0]}` or `--subset {subsets[0]}`.")
    splits = datasets.load_dataset(split.path, split.subset, revision=split.revision, streaming=True)
    asked = _SLICED.fullmatch(split.split or "")
    if split.split and not asked:
        fix = f"Write a name, then any slice in whole rows or percent, as in `split: {next(iter(splits))}[:10%]`."
        raise InputError(f"np cannot read the split `{split.split}`.", fix)
    if not asked or asked[1] not in splits:
        problem = f"'{split.path}' has the splits {', '.join(splits)}, and `split` names none of them."
        guess = did_you_mean(asked[1], splits) if asked else ""
        raise InputError(
            problem, f"{guess}Name one, with or without a slice, as in `split: {next(iter(splits))}[:512]`."
        )
    name, *ends = asked.groups()
    rows = splits[name]
    if ends[1] is None or any(end and not end.isdecimal() for end in ends):
        count = _count(rows, name)
        if count is None or (count > MOST_ROWS and ends == [None, None]):
            raise InputError(f"The split has over {MOST_ROWS:,} rows.", f"Take a slice: `split: {name}[:512]`.")
    else:
        count = int(ends[1])
    taken = range(count)[_row(ends[0], count) : _row(ends[1], count)]
    rows = rows.skip(taken.start).take(len(taken)) if taken else None
    if rows is None or not any(map(len, rows.take(1).with_format("arrow").iter(batch_size=1))):
        raise InputError(f"The slice `{split.split}` holds no rows.", f"Widen it, as in `split: {name}[:512]`.")
    return rows


def _row(bound: str | None, count: int) -> int | None:
    if bound is None:
        return None
    return round(int(bound[:-1]) * count / 100) if bound.endswith("%") else int(bound)


def _count(rows: Any, name: str) -> int | None:
    """As the data set's card states it. Otherwise the rows are counted, up to the limit."""
    if (stated := (rows.info.splits or {}).get(name)) and stated.num_examples:
        return int(stated.num_examples)
    count = sum(map(len, rows.take(MOST_ROWS + 1).with_format("arrow").iter(batch_size=1024)))
    return count if count <= MOST_ROWS else None


def _write_files(rows: Iterator[dict[str, Any]], features: Mapping[str, Any], columns: Columns, folder: Path) -> None:
    """Sounds beside their transcripts, images beside their class maps, or images in a folder for each class."""
    import datasets

    media = [name for name, feature in features.items() if isinstance(feature, datasets.Image | datasets.Audio)]
    is_sound = isinstance(features[media[0]], datasets.Audio)
    usual = TRANSCRIPT_COLUMNS if is_sound else (*MASK_COLUMNS, *LABEL_NAMES)
    label = find_column(folder.name, list(features), columns.label, usual)
    sample, names = (
        next((name for name in media if name != label), media[0]),
        getattr(features.get(label or ""), "names", ()),
    )
    names = _folder_names(names)
    folder.mkdir()
    if names and not is_sound:
        (folder / CLASSES_FILE).write_text("".join(f"{name}\n" for name in names), encoding="utf-8")
    for number, row in enumerate(rows):
        value, stem = row.get(label or ""), f"{number:06}"
        suffix = Path(row[sample].get("path") or "").suffix or (".wav" if is_sound else ".png")  # decoders ignore it
        files = {stem + suffix: _contents(row[sample])}
        if is_sound:
            files |= {f"{stem}.txt": str(value).encode()} if value else {}
        elif label in media:
            files = {f"images/{stem}{suffix}": files[stem + suffix], f"masks/{stem}.png": _contents(row[label])}
        elif isinstance(value, int | str) and value != -1:
            files = {
                f"{names[int(value)] if names else _folder_names([str(value)])[0]}/{stem}{suffix}": files[stem + suffix]
            }
        for name, contents in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(contents)


def _folder_names(labels: Sequence[str]) -> list[str]:
    """Classes whose names would share a folder get their numbers too."""
    names = [re.sub(r"^[.\s]+|[/\\\x00-\x1f]", "_", label)[:60].strip() or "_" for label in labels]
    uses = Counter(name.casefold() for name in names)
    return [name if uses[name.casefold()] == 1 else f"{name} ({at})" for at, name in enumerate(names)]


def _contents(cell: Mapping[str, Any]) -> bytes:
    """A cell holds its file, or else names one in the same repository or folder."""
    import fsspec

    if cell.get("bytes") is not None:
        return bytes(cell["bytes"])
    if set(re.findall(r"(\w+)://", cell["path"])) - {"hf", "zip"}:
        raise InputError(f"A sample lies outside the data set: {cell['path']}", "Download the files into a folder.")
    with fsspec.open(cell["path"]) as file:
        return bytes(file.read())
